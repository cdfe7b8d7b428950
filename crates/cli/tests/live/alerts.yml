# For `promtool test rules`. Machine a's port dies at five minutes; b is one of its peers; c is healthy.
rule_files: [braid.yml]
evaluation_interval: 30s
tests:
  - interval: 1m
    input_series:
      - {series: 'braid_nic_peers{host="a",device="x"}', values: 2x30}
      - {series: 'braid_nic_peers{host="b",device="x"}', values: 2x30}
      - {series: 'braid_nic_peers{host="c",device="x"}', values: 2x30}
      - {series: 'braid_nic_faulty_peers{host="a",device="x"}', values: 0x4 2x25}
      - {series: 'braid_nic_faulty_peers{host="b",device="x"}', values: 0x4 1x25}
      - {series: 'braid_nic_faulty_peers{host="c",device="x"}', values: 0 1 0x28}
      - {series: 'braid_nic_blocked_peers{host="a",device="x"}', values: 0x4 2x25}
      - {series: 'braid_nic_blocked_peers{host="c",device="x"}', values: 0x30}
      - {series: 'braid_nic_lanes_slow{host="c",device="x"}', values: 3x30}
      - {series: 'braid_nic_failovers{host="b",device="x"}', values: 0x4 4+4x25}
      - {series: 'braid_nic_failovers{host="c",device="x"}', values: 0 64x29}
      - {series: 'braid_longest_wait_seconds{host="b"}', values: 0x4 0+60x25}
      - {series: 'braid_longest_wait_seconds{host="c"}', values: 0 60 120 0x27}
    promql_expr_test:
      - {expr: 'ALERTS{alertstate="firing"}', eval_time: 4m, exp_samples: []}
      - expr: 'count by (alertname, host) (ALERTS{alertstate="firing"})'
        eval_time: 20m
        exp_samples:
          - {labels: '{alertname="BraidPortFaulty",host="a"}', value: 1}
          - {labels: '{alertname="BraidJobBlocked",host="a"}', value: 1}
          - {labels: '{alertname="BraidLinkDegraded",host="a"}', value: 1}
          - {labels: '{alertname="BraidLinkDegraded",host="b"}', value: 1}
          - {labels: '{alertname="BraidLanesKeepFailing",host="b"}', value: 1}
          - {labels: '{alertname="BraidJobStandsStill",host="b"}', value: 1}

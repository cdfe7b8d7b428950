# Prometheus alert rules for braid. They need only the rollups of `braid metrics`.
groups:
  - name: braid
    rules:
      # A bad port has trouble with most of its peers, and each of those with one.
      - alert: BraidPortFaulty
        expr: braid_nic_faulty_peers >= 2 and braid_nic_faulty_peers > braid_nic_peers / 2
        for: 1m
        labels:
          severity: critical
        annotations:
          summary: "Drain {{ $labels.device }} of {{ $labels.host }}: it has faults with most of its peers."
      - alert: BraidJobBlocked
        expr: braid_nic_blocked_peers > 0
        for: 30s
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.device }} of {{ $labels.host }} cannot reach a peer. Run braid why there."
      - alert: BraidLinkDegraded
        expr: braid_nic_faulty_peers > 0
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.device }} of {{ $labels.host }} lacks lanes to a peer. Run braid top there."
      - alert: BraidLanesKeepFailing
        expr: changes(braid_nic_failovers[30m]) >= 5
        labels:
          severity: warning
        annotations:
          summary: "Lanes of {{ $labels.device }} of {{ $labels.host }} keep failing. Look for a link that flaps."
      # A rank may wait for minutes while another writes a checkpoint.
      - alert: BraidJobStandsStill
        expr: braid_longest_wait_seconds > 300
        labels:
          severity: warning
        annotations:
          summary: "A rank on {{ $labels.host }} has waited five minutes for a peer. Run braid why there."

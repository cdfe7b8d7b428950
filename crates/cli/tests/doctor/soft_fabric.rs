//! Eight ranks with a NIC each, as RoCE on the soft fabric.

use braid_soft_fabric::shared::qp_number;
use braid_soft_fabric::{Config, Fault, LinkLayer, Placement, Rate, rewritten_udp_port};

use crate::{Report, Soft, assert_says, blamed, flows};

fn eight_nics() -> Soft {
    Soft::new(&Config {
        devices: 8,
        link_layer: LinkLayer::Roce,
        placement: Placement::Hash { seed: 1 },
        .."100,100,100,100".parse().unwrap()
    })
}

#[track_caller]
fn examine(soft: &Soft) -> Report {
    let report = Report::of(&mut soft.doctor("--ranks 8"));
    assert_eq!(soft.fabric.counters().violations, 0);
    report
}

#[test]
fn flows_that_only_collide_are_no_finding() {
    let report = examine(&eight_nics());
    report.expect([]);
    assert_eq!(report.0["probe"]["pairs_probed"], 56);
}

#[test]
fn a_bad_port_is_named() {
    let soft = eight_nics();
    soft.fabric.set_port_silent(5, true);
    let report = examine(&soft);
    let [finding] = report.expect(["dead-port"]);
    assert_eq!(blamed(finding), [(5, "soft5")]);
    assert_eq!(flows(finding)[0]["failure"], "error 12, retries exhausted");
}

#[test]
fn a_dead_path_is_named_and_no_port_is_blamed() {
    let soft = eight_nics();
    soft.fabric.set_fault(2, Fault::Silent);
    let report = examine(&soft);
    let [finding] = report.expect(["dead-path"]);
    assert_eq!(blamed(finding), []);
    for flow in flows(finding) {
        assert!(flow["flow_label"].as_u64() > Some(0), "{flow}");
        assert!(
            flow["from"]["port"].as_u64() >= Some(0xc000) && flow["to"]["port"] == 4791,
            "{flow}"
        );
    }
}

#[test]
fn a_slow_path_and_one_with_a_small_mtu_are_named_together() {
    let soft = eight_nics();
    soft.fabric.set_rate(1, Rate::megabytes_per_second(5.0));
    soft.fabric.set_largest_packet(3, Some(1024));
    let report = examine(&soft);
    let [dropping, slow] = report.expect(["dead-path", "slow-path"]);
    assert_says(dropping, "drops full-sized packets");
    for flow in flows(slow) {
        assert!(
            flow["bytes_per_second"].as_u64() < Some(6_000_000),
            "{flow}"
        );
    }
}

#[test]
fn a_driver_that_ignores_flow_labels_is_asked_for_its_udp_ports() {
    let soft = eight_nics();
    (0..8).for_each(|device| {
        soft.fabric
            .set_vendor(device, braid_soft_fabric::Vendor::Broadcom)
    });
    soft.fabric.set_port_silent(5, true);
    let report = examine(&soft);
    let [finding] = report.expect(["dead-port"]);
    let numbers = (0..16).flat_map(|process| (0..64).map(move |nth| qp_number(process, nth)));
    let ports: Vec<_> = numbers.map(rewritten_udp_port).map(u64::from).collect();
    for flow in flows(finding) {
        let port = flow["from"]["port"].as_u64().unwrap();
        assert!(
            flow["flow_label"].is_null() && ports.contains(&port),
            "{flow}"
        );
    }
}

#[test]
fn each_nic_has_its_standbys_named_or_the_reason_for_none() {
    let soft = eight_nics();
    let first_nic = |name, value| {
        let report = Report::of(soft.doctor("").env(name, value));
        report.0["ranks"][0]["devices"][0].clone()
    };
    let standby = |writes| serde_json::json!([{"name": "soft2", "may_write_to_gpu": writes}]);
    assert_eq!(
        first_nic("NCCL_IB_HCA", "=soft0,soft2")["standbys"],
        standby(false)
    );
    assert_eq!(
        first_nic("NCCL_PROTO", "^LL128")["standbys"][1],
        standby(true)[0]
    );
    let why = |name, value| first_nic(name, value)["why_no_standby"].to_string();
    assert!(why("NCCL_IB_HCA", "=soft0").contains("no other NIC"));
    assert!(why("NCCL_BRAID_STANDBY", "0").contains("NCCL_BRAID_STANDBY"));
}

//! Four machines over TCP, which meet on a network other than the one under test.

use std::process::{Child, Stdio};

use braid_faults::{Cable, Cluster, Network};

use crate::{Report, assert_says, blamed, doctor, flows};

const RANKS: usize = 4;

fn cluster() -> Option<Cluster> {
    if let Some(obstacle) = Network::obstacle() {
        braid_skip::lacking(obstacle);
        return None;
    }
    Some(Cluster::new(RANKS).unwrap())
}

fn examine(cluster: &Cluster) -> Report {
    let start = |rank: usize| {
        let mut command = doctor(&format!("--json --root {}", Cluster::root()));
        command
            .env("RANK", rank.to_string())
            .env("WORLD_SIZE", RANKS.to_string());
        cluster.enter(rank, &mut command).unwrap();
        command.stdout(Stdio::piped()).spawn().unwrap()
    };
    let ranks: Vec<Child> = (0..RANKS).map(start).collect();
    let outputs: Vec<_> = ranks
        .into_iter()
        .map(|rank| rank.wait_with_output().unwrap())
        .collect();
    for follower in &outputs[1..] {
        assert_eq!(
            (follower.status, follower.stdout.len()),
            (outputs[0].status, 0)
        );
    }
    Report::from_output(&outputs[0])
}

#[test]
fn a_link_is_named_when_slowed_then_cut_and_none_when_healthy() {
    let Some(cluster) = cluster() else { return };
    let report = examine(&cluster);
    report.expect([]);
    assert_eq!(report.0["probe"]["pairs_probed"], 12);

    for (cable, kind) in [
        (Cable::Slow(2.0), "slow-port"),
        (Cable::Cut, "dead-port"),
        (Cable::Unplugged, "port-down"),
    ] {
        cluster.set_cable(2, cable).unwrap();
        let report = examine(&cluster);
        let [finding] = report.expect([kind]);
        assert_eq!(blamed(finding), [(2, "wire")]);
        if cable != Cable::Unplugged {
            for flow in flows(finding) {
                assert!(
                    [&flow["from"], &flow["to"]]
                        .iter()
                        .any(|end| end["address"] == "192.0.2.3"),
                    "{flow}"
                );
            }
        }
    }
}

#[test]
fn a_dead_path_is_named_by_the_source_ports_that_take_it() {
    let Some(cluster) = cluster() else { return };
    cluster.kill_a_path().unwrap();
    let report = examine(&cluster);
    let [finding] = report.expect(["dead-path"]);
    assert_says(finding, "traceroute --sport");
    for flow in flows(finding) {
        assert_eq!(flow["from"]["port"].as_u64().unwrap() & 6, 2, "{flow}");
    }
}

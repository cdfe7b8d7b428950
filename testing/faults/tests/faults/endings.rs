//! What must end a connection on the soft fabric, in one clear line, and what must not.

use std::time::Instant;

use braid_faults::{ENDLESS, End};
use braid_soft_fabric::Fault;
use braid_soft_fabric::shared::Mapping;
use rstest::rstest;

use crate::scene::Policy::{self, *};
use crate::scene::{Plan, pause};

fn impatient(policy: Policy) -> Plan {
    Plan::verbs(policy)
        .set("NCCL_BRAID_OUTAGE_TIMEOUT", 1)
        .set("NCCL_IB_TIMEOUT", 14)
}

#[track_caller]
fn assert_names_both_ends(line: &str) {
    assert!(line.matches("/soft0").count() >= 2, "{line}");
}

#[rstest]
fn an_outage_ends_after_its_timeout(#[values(Defaults, Adaptive, Cast, Even)] policy: Policy) {
    let scene = impatient(policy).start();
    scene.flow();
    let start = Instant::now();
    scene.set_all_paths(Fault::Silent);
    let line = scene.remote_error(End::Sender, "NCCL_BRAID_OUTAGE_TIMEOUT");
    assert!(start.elapsed().as_secs() >= 1);
    assert!(line.contains("no lane has worked"), "{line}");
    assert_names_both_ends(&line);
    scene.remote_error(End::Receiver, "the peer's end has failed");
}

#[test]
fn a_path_that_never_worked_fails_the_set_up() {
    let scene = Plan::verbs(Defaults).spawn();
    scene.set_all_paths(Fault::Silent);
    scene.connect();
    let line = scene.remote_error(End::Sender, "no lane ever has");
    assert!(line.contains("NCCL_IB_GID_INDEX"), "{line}");
    assert_names_both_ends(&line);
    scene.remote_error(End::Receiver, "peer");
}

#[rstest]
fn a_killed_peer_is_a_remote_error(
    #[values(Defaults, Cast, Even)] policy: Policy,
    #[values([End::Sender, End::Receiver], [End::Receiver, End::Sender])] ends: [End; 2],
    #[values(true, false)] busy: bool,
) {
    let [victim, survivor] = ends;
    let scene = Plan::verbs(policy).start();
    scene.flow();
    if !busy {
        scene.drain();
    }
    scene.rank(victim).kill();
    scene.rank(survivor).allow(ENDLESS).unwrap();
    assert_names_both_ends(&scene.remote_error(survivor, "gone without a goodbye"));
}

/// The fence that a fault starts meanwhile goes unanswered for longer than the outage timeout.
#[rstest]
#[case(Defaults, End::Receiver, true)]
#[case(Adaptive, End::Sender, false)]
#[case(Adaptive, End::Receiver, false)]
#[case(Cast, End::Sender, true)]
#[case(Even, End::Receiver, true)]
fn a_stopped_peer_is_no_error(#[case] policy: Policy, #[case] end: End, #[case] fault: bool) {
    let scene = impatient(policy).start();
    scene.flow();
    scene.rank(end).set_stopped(true);
    if fault {
        scene.fabric().set_fault(0, Fault::Silent);
    }
    pause(2000);
    scene.rank(end).set_stopped(false);
    scene.finish();
}

#[rstest]
fn a_remote_access_error_is_fatal(#[values(Adaptive, Cast, Even)] policy: Policy) {
    let scene = Plan::verbs(policy).start();
    scene.flow();
    // No call of the plugin's leads here, so the payload loses its rights behind its back.
    const LOCAL_WRITE: u32 = 1;
    let fabric = Mapping::open(scene.fabric().file()).unwrap();
    let regions = fabric.live_processes().flat_map(|rank| rank.live_mrs());
    for payload in regions.filter(|region| region.length.get() >= 4 << 20) {
        payload.access.set(LOCAL_WRITE);
    }
    let line = scene.remote_error(End::Sender, "another lane would fail alike");
    assert!(line.contains("access"), "{line}");
    scene.remote_error(End::Receiver, "fail");
}

#[rstest]
fn without_failover_a_dead_path_is_fatal(#[values(Adaptive, Cast, Even)] policy: Policy) {
    let plan = Plan::verbs(policy).set("NCCL_BRAID_FAILOVER", 0);
    let scene = plan.set("NCCL_IB_TIMEOUT", 14).start();
    scene.flow();
    scene.fabric().set_fault(2, Fault::Silent);
    // Whichever end runs out of retries first says why, and tells the other.
    let lines = [End::Sender, End::Receiver].map(|end| scene.remote_error(end, "failed"));
    let explains = |line: &String| line.contains("lane 2") && line.contains("NCCL_BRAID_FAILOVER");
    assert!(lines.iter().any(explains), "{lines:?}");
}

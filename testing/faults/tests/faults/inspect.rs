//! What the resiliency and repost calls say as a fault runs its course.

use braid_faults::{End, IN_FLIGHT, Resiliency};
use braid_host::abi::Status;
use braid_host::abi::inspect::member_state::*;
use braid_soft_fabric::Fault;
use rstest::rstest;

use crate::scene::Policy::{self, *};
use crate::scene::{PATHS, Plan, Scene, pause, until};

fn read(scene: &Scene, end: End) -> Resiliency {
    scene.rank(end).status().unwrap().resiliency.unwrap()
}

fn until_state(scene: &Scene, state: i32) -> Resiliency {
    let mut seen = Resiliency::default();
    until("a member's state", || {
        seen = read(scene, End::Sender);
        seen.members[0].0 == state
    });
    seen
}

#[rstest]
fn they_follow_a_fence_and_a_recovery(#[values(Adaptive, Cast, Even)] policy: Policy) {
    let scene = Plan::verbs(policy).start();
    let healthy = Resiliency {
        members: vec![(OK, 0)],
        ..Resiliency::default()
    };
    assert_eq!(read(&scene, End::Sender), healthy);
    assert_eq!(read(&scene, End::Receiver), healthy);

    // A stopped receiver holds the fence open. Between two answers it polls, so its credits leave.
    scene.receiver.allow(IN_FLIGHT).unwrap();
    for _ in 0..3 {
        scene.status(End::Receiver);
        pause(10);
    }
    scene.receiver.set_stopped(true);
    (1..PATHS).for_each(|path| scene.fabric().set_fault(path, Fault::Silent));
    scene.sender.allow(IN_FLIGHT).unwrap();
    until("pieces to wait for a fence", || {
        let fencing = until_state(&scene, ERROR);
        assert!(fencing.in_progress && fencing.reposts == 0, "{fencing:?}");
        fencing.outstanding_requests > 0
    });
    scene.receiver.set_stopped(false);
    scene.until_finished(IN_FLIGHT);

    let recovering = until_state(&scene, RECOVERING);
    assert!(
        !recovering.in_progress && recovering.reposts > 0,
        "{recovering:?}"
    );
    assert_eq!(recovering.outstanding_recovery, 1);

    scene.set_all_paths(Fault::None);
    let recovered = until_state(&scene, RECOVERED);
    assert!(recovered.members[0].1 > 0, "{recovered:?}");
    assert_eq!(recovered.outstanding_recovery, 0);
    assert_eq!(read(&scene, End::Receiver).reposts, 0);

    scene.receiver.kill();
    scene.sender.allow(IN_FLIGHT + 1).unwrap();
    until_state(&scene, FAILED);
}

#[test]
fn they_are_refused_without_failover() {
    let scene = Plan::verbs(Cast).set("NCCL_BRAID_FAILOVER", 0).start();
    for end in [End::Sender, End::Receiver] {
        assert_eq!(read(&scene, end).results, [Status::INVALID_ARGUMENT.0; 2]);
    }
}

#[rstest]
fn either_member_of_a_fused_device_can_be_lost(
    #[values(Adaptive, Cast, Even)] policy: Policy,
    #[values(0, 1)] member: usize,
) {
    let mut plan = Plan::verbs(policy).fabric(|fabric| fabric.devices = 2);
    plan.work.members = 2;
    let scene = plan.start();
    let state = || read(&scene, End::Sender).members[member].0;
    scene.flow();
    scene.fabric().set_port_up(member, false);
    scene.until_lanes("half the lanes to be fenced", |lanes| {
        let fenced = lanes.iter().filter(|lane| !lane.up && lane.fences > 0);
        2 * fenced.count() == lanes.len() && state() == RECOVERING
    });
    scene.flow();
    scene.fabric().set_port_up(member, true);
    scene.until_lanes("the member", |_| state() == RECOVERED);
    scene.finish();
}

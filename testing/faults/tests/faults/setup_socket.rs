//! Lanes on the soft fabric, and the set-up socket between namespaces where it can be cut.

use std::time::Instant;

use braid_faults::{End, IN_FLIGHT, Treatment};
use braid_soft_fabric::Fault;
use rstest::rstest;

use crate::scene::Policy::{self, *};
use crate::scene::{PATHS, Plan, Scene, pause, until};

fn cut(scene: &Scene) {
    scene.network().treat_all(Treatment::Drop).unwrap();
    for end in [End::Sender, End::Receiver] {
        scene.network().abort_streams(end).unwrap();
        assert_eq!(scene.network().open_streams(end).unwrap(), 0);
    }
}

fn mend(scene: &Scene) {
    scene.network().treat_all(Treatment::Forward).unwrap();
    let streams = || scene.network().open_streams(End::Sender).unwrap();
    scene.until_lanes("a new set-up socket", |_| streams() > 0);
}

#[rstest]
fn losing_it_alone_is_no_error(#[values(Defaults, Cast, Even)] policy: Policy) {
    let plan = Plan::verbs(policy).set("NCCL_BRAID_OUTAGE_TIMEOUT", 1);
    let Some(scene) = plan.set("NCCL_IB_TIMEOUT", 14).start_apart() else {
        return;
    };
    scene.flow();
    cut(&scene);
    scene.flow();
    scene.drain();
    pause(1200);
    scene.flow();
    mend(&scene);
    scene.finish();
}

#[rstest]
fn a_fence_travels_on_a_lane_without_it(
    #[values(Adaptive, Cast, Even)] policy: Policy,
    #[values(Fault::Silent, Fault::LoseAcks)] fault: Fault,
) {
    let Some(scene) = Plan::verbs(policy).start_apart() else {
        return;
    };
    scene.flow();
    // Neither end is told, so both go on writing to it.
    scene.network().set_link_up(End::Receiver, false).unwrap();
    scene.fabric().set_fault(0, fault);
    scene.until_lanes("the fence", |lanes| lanes[0].fences > 0);
    scene.flow();
    scene.fabric().set_fault(0, Fault::None);
    scene.network().set_link_up(End::Receiver, true).unwrap();
    scene.until_lanes("the lane", |lanes| lanes[0].up);
    scene.finish();
}

#[rstest]
fn a_lane_wakes_an_idle_receiver_without_it(#[values(Adaptive, Cast, Even)] policy: Policy) {
    let Some(scene) = Plan::verbs(policy).start_apart() else {
        return;
    };
    scene.receiver.set_testing(false).unwrap();
    scene.receiver.allow(IN_FLIGHT).unwrap();
    cut(&scene);
    (1..PATHS).for_each(|path| scene.fabric().set_fault(path, Fault::LoseAcks));
    scene.sender.allow(IN_FLIGHT).unwrap();
    until("the sends", || {
        scene.status(End::Sender).finished == IN_FLIGHT
    });
    scene.receiver.set_testing(true).unwrap();
    scene.finish();
}

#[rstest]
fn it_goes_down_and_returns_with_the_only_port(
    #[values(Defaults, Adaptive, Cast, Even)] policy: Policy,
) {
    let Some(scene) = Plan::verbs(policy).start_apart() else {
        return;
    };
    scene.flow();
    cut(&scene);
    scene.fabric().set_port_up(0, false);
    scene.until_lanes("a suspicion", |lanes| lanes.iter().any(|lane| !lane.up));
    scene.fabric().set_port_up(0, true);
    mend(&scene);
    scene.flow();
    scene.until_lanes("every lane", |lanes| {
        lanes.iter().all(|lane| lane.up || lane.spare)
    });
    scene.finish();
}

/// Nobody is told, and the kernel would take ten seconds to give the socket up.
#[test]
fn it_moves_at_once_when_it_dies_with_the_only_lane() {
    let Some(scene) = Plan::verbs(Defaults).start_apart() else {
        return;
    };
    let streams = || {
        let list = "ss --no-header --tcp --numeric state established";
        let list = scene.network().run(End::Sender, list).unwrap();
        Vec::from_iter(
            list.lines()
                .map(|it| it.split_whitespace().skip(2).collect::<String>()),
        )
    };
    let (old, start) = (streams(), Instant::now());
    for path in 0..PATHS - 1 {
        scene.network().treat(path, Treatment::Drop).unwrap();
        scene.fabric().set_fault(path, Fault::Silent);
    }
    scene.allow(1);
    scene.until_finished(1);
    until("the old stream to go", || !streams().contains(&old[0]));
    assert!(start.elapsed().as_secs() < 9);
    scene.finish();
}

#[rstest]
fn all_connections_to_a_peer_share_it(#[values(Plan::verbs, Plan::tcp)] plan: fn(Policy) -> Plan) {
    let mut plan = plan(Defaults);
    (plan.work.connections, plan.work.size) = (50, 64);
    let lanes = if plan.fabric.is_some() { 0 } else { 50 };
    let Some(scene) = plan.start_apart() else {
        return;
    };
    scene.allow(1);
    scene.until_finished(1);
    assert_eq!(scene.lanes().len(), 50);
    // A busy machine can make the socket look stalled, so that both ends dial.
    let streams = || scene.network().open_streams(End::Sender).unwrap();
    until("one socket", || {
        (lanes + 1..=lanes + 3).contains(&streams())
    });
    scene.finish();
}

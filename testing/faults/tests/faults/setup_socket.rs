//! Lanes on the soft fabric, and the set-up socket between namespaces where it can be cut.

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
fn losing_it_alone_is_no_error(#[values(Adaptive, Cast, Even)] policy: Policy) {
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
fn it_goes_down_and_returns_with_the_only_port(#[values(Adaptive, Cast, Even)] policy: Policy) {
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
    scene.until_lanes("every lane", |lanes| lanes.iter().all(|lane| lane.up));
    scene.finish();
}

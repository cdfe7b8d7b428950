//! A path fails on the soft fabric, and the others take over.

use braid_faults::{End, IN_FLIGHT};
use braid_soft_fabric::Fault;
use rstest::rstest;

use crate::scene::Policy::{self, *};
use crate::scene::{PATHS, Plan, pause, until};

#[rstest]
fn any_one_path_can_fail(
    #[values(Adaptive, Cast, Even)] policy: Policy,
    #[values(Fault::Silent, Fault::LoseAcks)] fault: Fault,
    #[values(0, 1, 2, 3)] path: usize,
) {
    let scene = Plan::verbs(policy).start();
    scene.flow();
    scene.fabric().set_fault(path, fault);
    scene.until_lanes("the fence", |lanes| {
        lanes[path].fences > 0 && !lanes[path].up
    });
    scene.flow();
    let words = format!("lane {path} was fenced");
    assert_eq!(scene.warnings(End::Sender, &words).len(), 1);
    scene.finish();
}

#[rstest]
fn what_arrived_without_an_acknowledgement_is_not_sent_again(
    #[values(Adaptive, Cast, Even)] policy: Policy,
) {
    let scene = Plan::verbs(policy).start();
    let next = scene.warm_up() + 1;
    scene.receiver.allow(next + IN_FLIGHT).unwrap();
    scene.status(End::Receiver);
    scene.set_all_paths(Fault::LoseAcks);
    scene.sender.allow(next).unwrap();
    until("the message", || {
        scene.status(End::Receiver).finished == next
    });
    // The lane that carried it may be any, so each in turn is the one that works.
    for path in 0..PATHS {
        scene.fabric().set_fault(path, Fault::None);
        pause(100);
    }
    scene.until_finished(next);
    let lanes = scene.lanes();
    assert!(lanes.iter().any(|lane| lane.fences > 0), "{lanes:?}");
    assert!(lanes.iter().all(|lane| lane.resent_bytes == 0), "{lanes:?}");
    scene.finish();
}

/// All but one path swallow what the receiver posts. It then makes no further call, and the
/// sender has nothing in flight that could show the loss.
#[rstest]
fn lost_credits_are_sent_again(
    #[values(Adaptive, Cast, Even)] policy: Policy,
    #[values(0, 3)] survivor: usize,
) {
    let scene = Plan::verbs(policy).start();
    for path in (0..PATHS).filter(|&path| path != survivor) {
        scene.fabric().set_fault(path, Fault::Silent);
    }
    scene.receiver.set_testing(false).unwrap();
    scene.receiver.allow(IN_FLIGHT).unwrap();
    assert_eq!(scene.status(End::Receiver).posted, IN_FLIGHT);
    pause(100);
    scene.sender.allow(IN_FLIGHT).unwrap();
    until("the sends", || {
        scene.status(End::Sender).finished == IN_FLIGHT
    });
    scene.receiver.set_testing(true).unwrap();
    scene.finish();
}

#[rstest]
fn a_write_that_is_cut_short_goes_again(#[values(Adaptive, Cast, Even)] policy: Policy) {
    let scene = Plan::verbs(policy).start();
    scene.flow();
    scene.fabric().cut_next_write(1, 1000);
    scene.until_lanes("the re-send", |lanes| lanes[1].resent_bytes > 1000);
    scene.finish();
}

/// The path returns just as its lane is given up, with requests still on their way.
#[rstest]
fn a_path_returns_during_its_fence(
    #[values(Adaptive, Cast, Even)] policy: Policy,
    #[values(Fault::Silent, Fault::LoseAcks)] fault: Fault,
) {
    let scene = Plan::verbs(policy).set("NCCL_IB_TIMEOUT", 14).start();

    scene.flow();
    scene.fabric().set_fault(2, fault);
    scene.until_lanes("the suspicion", |lanes| !lanes[2].up);
    scene.fabric().set_fault(2, Fault::None);
    scene.until_lanes("the fence", |lanes| lanes[2].fences > 0);
    scene.finish();
}

#[rstest]
fn more_paths_fail_during_a_fence(#[values(Adaptive, Cast, Even)] policy: Policy) {
    let scene = Plan::verbs(policy).start();

    scene.flow();
    for (path, fault) in [(0, Fault::Silent), (1, Fault::LoseAcks), (3, Fault::Silent)] {
        scene.fabric().set_fault(path, fault);
        scene.until_lanes("the suspicion", |lanes| !lanes[path].up);
    }
    scene.until_lanes("the fences", |lanes| {
        [0, 1, 3].iter().all(|&lane| lanes[lane].fences > 0)
    });
    scene.finish();
}

#[rstest]
fn an_idle_receiver_answers_a_fence(
    #[values(Adaptive, Cast, Even)] policy: Policy,
    #[values(Fault::Silent, Fault::LoseAcks)] fault: Fault,
) {
    let scene = Plan::verbs(policy).start();
    scene.receiver.set_testing(false).unwrap();
    scene.receiver.allow(IN_FLIGHT).unwrap();
    scene.status(End::Receiver);
    pause(20);
    (1..PATHS).for_each(|path| scene.fabric().set_fault(path, fault));
    scene.sender.allow(IN_FLIGHT).unwrap();
    until("the sends", || {
        scene.status(End::Sender).finished == IN_FLIGHT
    });
    assert!(scene.lanes().iter().any(|lane| lane.fences > 0));
    scene.receiver.set_testing(true).unwrap();
    scene.finish();
}

#[rstest]
fn a_send_finishes_unacknowledged_after_its_receiver_has_closed(
    #[values(Adaptive, Cast, Even)] policy: Policy,
    #[values(false, true)] exits: bool,
) {
    let scene = Plan::verbs(policy).start();
    let next = scene.warm_up() + 1;
    scene.receiver.allow(next).unwrap();
    scene.receiver.close_when_done().unwrap();
    scene.status(End::Receiver);
    scene.set_all_paths(Fault::LoseAcks);
    scene.sender.allow(next).unwrap();
    until("the close", || scene.status(End::Receiver).finished == next);
    if exits {
        scene.receiver.kill();
    }
    until("the send", || scene.status(End::Sender).finished == next);
}

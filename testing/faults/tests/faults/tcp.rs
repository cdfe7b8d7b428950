//! The kernel's TCP, between namespaces.

use braid_faults::{End, Network, Treatment};
use rstest::rstest;

use crate::scene::Policy::{self, *};
use crate::scene::{Plan, Scene, pause};

/// Each path then has exactly one lane, and path 0 the set-up socket too.
fn start(plan: Plan) -> Option<Scene> {
    let scene = plan.set("NCCL_BRAID_REHASH", 0).start_apart()?;
    scene.flow();
    Some(scene)
}

#[track_caller]
fn assert_names_both_ends(line: &str) {
    let device = format!("/{}", Network::INTERFACE);
    assert!(line.matches(&device).count() >= 2, "{line}");
}

#[rstest]
fn a_broken_lane_is_replaced_on_another_path(
    #[values(Adaptive, Cast, Even)] policy: Policy,
    #[values(Treatment::Drop, Treatment::Reset)] treatment: Treatment,
    #[values(0, 1)] path: usize,
) {
    let Some(scene) = start(Plan::tcp(policy)) else {
        return;
    };
    scene.network().treat(path, treatment).unwrap();
    scene.until_lanes("the fence", |lanes| {
        lanes.iter().any(|lane| lane.fences > 0)
    });
    scene.flow();
    // A new lane is confirmed on the set-up socket, which takes seconds to find itself silent.
    if (path, treatment) != (0, Treatment::Drop) {
        scene.until_lanes("every lane", |lanes| lanes.iter().all(|lane| lane.up));
    }
    scene.finish();
}

#[rstest]
#[case(Adaptive)]
#[case(Cast)]
#[case(Even)]
fn paths_that_return_carry_bytes_again(#[case] policy: Policy) {
    let Some(scene) = start(Plan::tcp(policy)) else {
        return;
    };
    let network = scene.network();
    network.treat_all(Treatment::Drop).unwrap();
    scene.until_lanes("a suspicion", |lanes| lanes.iter().any(|lane| !lane.up));
    network.treat_all(Treatment::Forward).unwrap();
    let before = scene.lanes();
    scene.until_lanes("bytes on every lane", |lanes| {
        (lanes.iter().zip(&before)).all(|(now, then)| now.up && now.bytes > then.bytes + (1 << 20))
    });
    scene.finish();
}

#[rstest]
fn every_stream_can_be_reset_at_once(
    #[values(Adaptive, Cast, Even)] policy: Policy,
    #[values(End::Sender, End::Receiver)] end: End,
) {
    let Some(scene) = start(Plan::tcp(policy)) else {
        return;
    };
    scene.network().abort_streams(end).unwrap();
    scene.until_lanes("new lanes", |lanes| {
        lanes.iter().all(|lane| lane.up && lane.fences > 0)
    });
    scene.finish();
}

#[rstest]
#[case(Adaptive, End::Sender)]
#[case(Cast, End::Receiver)]
#[case(Even, End::Sender)]
fn a_link_goes_down_and_returns(#[case] policy: Policy, #[case] end: End) {
    let Some(scene) = start(Plan::tcp(policy)) else {
        return;
    };
    scene.network().set_link_up(end, false).unwrap();
    pause(1000);
    scene.network().set_link_up(end, true).unwrap();
    scene.finish();
}

#[rstest]
fn workers_let_go_of_a_broken_lane(
    #[values(Adaptive, Even)] policy: Policy,
    #[values(Treatment::Drop, Treatment::Reset)] treatment: Treatment,
) {
    let plan = Plan::tcp(policy).set("NCCL_SOCKET_NTHREADS", 2);
    let Some(scene) = start(plan.set("NCCL_NSOCKS_PERTHREAD", 2)) else {
        return;
    };
    scene.network().treat(1, treatment).unwrap();
    scene.until_lanes("a new lane", |lanes| {
        lanes.iter().any(|lane| lane.fences > 0) && lanes.iter().all(|lane| lane.up)
    });
    scene.finish();
}

#[test]
fn capped_flows_get_spare_lanes_which_fail_over_like_any() {
    let Some(scene) = Plan::tcp(Defaults).start_across(&[5.0; 16]) else {
        return;
    };
    assert_eq!(scene.lanes().len(), 1);
    scene.flow();
    scene.until_lanes("bytes on spare lanes", |lanes| {
        lanes.iter().skip(4).any(|lane| lane.bytes > 0)
    });
    scene.network().abort_streams(End::Receiver).unwrap();
    scene.until_lanes("new lanes", |lanes| {
        lanes.iter().all(|lane| lane.up || lane.spare)
            && lanes[4..].iter().any(|lane| lane.fences > 0)
    });
    assert!(scene.status(End::Receiver).lanes.len() >= 8);
    scene.finish();
}

/// With the cable out, each machine has vanished for the other.
#[test]
fn a_vanished_machine_is_reported_on_both_sides() {
    let Some(scene) = start(Plan::tcp(Adaptive).set("NCCL_BRAID_OUTAGE_TIMEOUT", 1)) else {
        return;
    };
    scene.network().treat_all(Treatment::Drop).unwrap();
    for end in [End::Sender, End::Receiver] {
        assert_names_both_ends(&scene.remote_error(end, "machine cannot be reached"));
    }
}

#[rstest]
fn a_killed_peer_is_a_remote_error(
    #[values(Defaults, Cast, Even)] policy: Policy,
    #[values([End::Sender, End::Receiver], [End::Receiver, End::Sender])] ends: [End; 2],
) {
    let [victim, survivor] = ends;
    let Some(scene) = start(Plan::tcp(policy)) else {
        return;
    };
    scene.rank(victim).kill();
    assert_names_both_ends(&scene.remote_error(survivor, "gone without a goodbye"));
}

/// A small buffer makes the stopped receiver's window close.
#[rstest]
fn a_stopped_peer_is_no_error(#[values(End::Sender, End::Receiver)] end: End) {
    let plan = Plan::tcp(Defaults).set("NCCL_BRAID_OUTAGE_TIMEOUT", 1);
    let Some(scene) = start(plan.set("NCCL_SOCKET_RCVBUF", 65536)) else {
        return;
    };
    scene.rank(end).set_stopped(true);
    pause(3000);
    scene.rank(end).set_stopped(false);
    scene.finish();
}

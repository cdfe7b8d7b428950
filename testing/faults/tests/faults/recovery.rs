//! Lanes are replaced on the soft fabric.

use std::collections::BTreeSet;
use std::time::Instant;

use braid_faults::End;
use braid_soft_fabric::{Fault, Gid, LinkLayer, Placement, Rate};
use rstest::rstest;

use crate::scene::Policy::{self, *};
use crate::scene::{Plan, Scene, pause};

fn until_it_carries(scene: &Scene, path: usize) {
    let bytes = || scene.fabric().counters().paths[path].bytes;
    let enough = bytes() + (2 << 20);
    scene.until_lanes("the path's share", |_| bytes() > enough);
}

#[rstest]
fn a_dead_path_that_returns_carries_bytes_again(#[values(Adaptive, Cast, Even)] policy: Policy) {
    let scene = Plan::verbs(policy).start();
    scene.flow();
    let objects = || {
        let counters = scene.fabric().counters();
        (counters.live_qps, counters.live_cqs, counters.live_mrs)
    };
    let before = objects();
    scene.fabric().set_fault(1, Fault::Silent);
    scene.until_lanes("the fence", |lanes| lanes[1].fences > 0);
    pause(300);
    scene.fabric().set_fault(1, Fault::None);
    until_it_carries(&scene, 1);
    scene.until_lanes("the old lanes to be freed", |_| objects() == before);
    scene.finish();
}

#[rstest]
fn a_connection_starts_without_a_dead_path_and_takes_it_later(
    #[values(Adaptive, Cast, Even)] policy: Policy,
) {
    let scene = Plan::verbs(policy).spawn();
    scene.fabric().set_fault(0, Fault::Silent);
    let scene = scene.connected();
    scene.flow();
    assert_eq!(scene.warnings(End::Sender, "starting without").len(), 1);
    scene.fabric().set_fault(0, Fault::None);
    until_it_carries(&scene, 0);
    scene.finish();
}

#[rstest]
fn an_only_lane_is_replaced(
    #[values(Adaptive, Cast, Even)] policy: Policy,
    #[values(Fault::Silent, Fault::LoseAcks)] fault: Fault,
) {
    let scene = Plan::verbs(policy).set("NCCL_BRAID_LANES", 1).start();
    scene.flow();
    scene.fabric().set_fault(0, fault);
    scene.until_lanes("the fence", |lanes| lanes[0].fences > 0);
    scene.fabric().set_fault(0, Fault::None);
    scene.finish();
}

#[rstest]
fn a_flapping_path_is_held_down_and_warned_of_once(#[values(Adaptive, Cast, Even)] policy: Policy) {
    let scene = Plan::verbs(policy).start();
    scene.flow();
    let mut absence = None;
    for _ in 0..5 {
        let (start, fences) = (Instant::now(), scene.lanes()[3].fences);
        scene.fabric().set_fault(3, Fault::Silent);
        scene.until_lanes("the fence", |lanes| lanes[3].fences > fences);
        scene.fabric().set_fault(3, Fault::None);
        scene.until_lanes("the lane", |lanes| lanes[3].up);
        absence = Some(start.elapsed());
    }
    // A busy machine can only lengthen this.
    assert!(absence.unwrap().as_millis() >= 800, "{absence:?}");
    assert_eq!(scene.warnings(End::Sender, "lane 3 was fenced").len(), 1);
    scene.finish();
}

#[rstest]
#[case::in_another_slot(7, "::ffff:192.0.2.1")]
#[case::with_another_address(3, "::ffff:192.0.2.77")]
#[case::with_both_changed(7, "::ffff:192.0.2.77")]
fn the_only_port_returns_with_another_gid_table(
    #[case] slot: u8,
    #[case] address: &str,
    #[values(Adaptive, Cast, Even)] policy: Policy,
    #[values(true, false)] busy: bool,
) {
    let roce = Plan::verbs(policy).fabric(|fabric| fabric.link_layer = LinkLayer::Roce);
    let scene = roce.start();
    let fabric = scene.fabric();
    scene.flow();
    if !busy {
        scene.drain();
    }
    let moved = Gid {
        address: address.parse().unwrap(),
        ..fabric.gid(0, 3).unwrap()
    };
    fabric.set_port_up(0, false);
    (0..4).for_each(|index| fabric.set_gid(0, index, None));
    pause(400);
    fabric.set_gid(0, slot.into(), Some(moved));
    fabric.set_port_up(0, true);
    scene.flow();
    scene.until_lanes("every lane", |lanes| {
        lanes.iter().all(|lane| lane.up && lane.fences > 0)
    });
    let pairs = fabric.queue_pairs();
    let mut lanes = pairs.iter().filter(|pair| pair.path.is_some());
    assert!(lanes.all(|pair| pair.gid_index == Some(slot)), "{pairs:?}");
    assert_eq!(scene.warnings(End::Sender, "went down").len(), 1);
    scene.finish();
}

/// Two paths, of which the first lane's is made slow unless all lanes share it.
fn hashed_unevenly(rehash: u8) -> Scene {
    let plan = |seed| {
        let mut plan = Plan::verbs(Adaptive).fabric(|fabric| {
            fabric.paths.truncate(2);
            fabric.link_layer = LinkLayer::Roce;
            fabric.placement = Placement::Hash { seed };
        });
        (plan.work.varied, plan.work.size) = (false, 128 << 10);
        plan.set("NCCL_BRAID_REHASH", rehash)
    };
    let is_spread = |scene: &Scene| {
        let paths = scene.fabric().counters().paths;
        paths.iter().all(|path| path.live_pairs > 0)
    };
    let scene = (0..20).map(|seed| plan(seed).start()).find(is_spread);
    let scene = scene.expect("a seed that uses both paths");
    for (path, rate) in [(0, 2.0), (1, 20.0)] {
        let rate = Rate::megabytes_per_second(rate);
        scene.fabric().set_rate(path, rate);
    }
    scene
}

fn flow_labels(scene: &Scene) -> BTreeSet<u32> {
    let pairs = scene.fabric().queue_pairs();
    pairs.iter().map(|pair| pair.flow_label).collect()
}

const REHASHED: &str = "stays slow";

#[test]
fn a_slow_hashed_lane_gets_a_new_flow_label() {
    let scene = hashed_unevenly(1);
    let first = flow_labels(&scene);
    scene.flow();
    scene.until_lanes("a replacement", |_| {
        scene.log(End::Sender).contains(REHASHED) && !flow_labels(&scene).is_subset(&first)
    });
    scene.finish();
}

#[test]
fn without_rehash_a_slow_lane_stays() {
    let scene = hashed_unevenly(0);
    (0..4).for_each(|_| scene.flow());
    assert!(!scene.log(End::Sender).contains(REHASHED));
    scene.finish();
}

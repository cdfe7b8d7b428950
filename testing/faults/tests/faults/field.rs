//! Networks and limits as users have met them: an MTU black hole, routing by source, few ports or
//! descriptors, and a firewall that refuses.

use std::time::Instant;

use braid_faults::{ENDLESS, End, Treatment};
use rstest::rstest;

use crate::scene::Policy::{self, *};
use crate::scene::{PATHS, Plan, Scene, pause, until};

const ENDS: [End; 2] = [End::Sender, End::Receiver];

fn large(mut plan: Plan) -> Plan {
    (plan.work.size, plan.work.varied) = (1 << 20, true);
    plan
}

/// Drops large packets from the start, or from the middle of the stream.
fn outlive_a_black_hole(scene: Scene, is_early: bool, narrow: impl Fn(&Scene)) {
    if is_early {
        narrow(&scene);
    }
    let scene = scene.connected();
    scene.flow();
    narrow(&scene);
    scene.flow();
    assert_eq!(scene.warnings(End::Sender, "check the MTU").len(), 1);
    scene.finish();
}

#[rstest]
fn streams_shrink_to_get_through_a_black_hole(
    #[values(Defaults, Even)] policy: Policy,
    #[values(true, false)] is_early: bool,
) {
    if let Some(scene) = large(Plan::tcp(policy)).spawn_across(&[100.0; PATHS]) {
        outlive_a_black_hole(scene, is_early, |it| {
            it.network().drop_large_packets().unwrap()
        });
    }
}

#[rstest]
fn queue_pairs_shrink_to_get_through_a_black_hole(
    #[values(Defaults, Even)] policy: Policy,
    #[values(true, false)] is_early: bool,
) {
    outlive_a_black_hole(large(Plan::verbs(policy)).spawn(), is_early, |scene| {
        (0..PATHS).for_each(|path| scene.fabric().set_largest_packet(path, Some(1500)))
    });
}

#[test]
fn a_black_hole_for_small_packets_too_is_an_error() {
    let plan = Plan::verbs(Defaults).set("NCCL_BRAID_OUTAGE_TIMEOUT", 2);
    let scene = plan.set("NCCL_IB_TIMEOUT", 14).start();
    scene.flow();
    (0..PATHS).for_each(|path| scene.fabric().set_largest_packet(path, Some(512)));
    let line = scene.remote_error(End::Sender, "NCCL_BRAID_OUTAGE_TIMEOUT");
    assert!(line.contains("MTU"), "{line}");
}

/// Only a stream from the chosen interface's address leaves by it. The other leads nowhere.
#[rstest]
fn streams_leave_by_the_chosen_interface(
    #[values(Plan::tcp, Plan::verbs)] plan: fn(Policy) -> Plan,
) {
    let Some(scene) = plan(Defaults).spawn_across(&[40.0; PATHS]) else {
        return;
    };
    let rules = "ip link add name decoy up type veth peer name nowhere
                 ip link set dev nowhere up
                 ip address add 192.0.2.10/24 dev decoy
                 ip route replace default via 192.0.2.1 dev decoy
                 ip route add default via 192.0.2.1 dev wire table 7
                 ip rule add from 192.0.2.2 table 7";
    scene.network().run(End::Sender, rules).unwrap();
    let scene = scene.connected();
    scene.flow();
    scene.network().abort_streams(End::Sender).unwrap();
    scene.finish();
}

fn small(connections: usize) -> Plan {
    let mut plan = Plan::tcp(Defaults);
    (plan.work.connections, plan.work.size) = (connections, 32 << 10);
    plan
}

fn with_100_ports(connections: usize) -> Option<Scene> {
    let scene = small(connections).spawn_across(&[400.0; PATHS])?;
    let script = "echo 40000 40099 >/proc/sys/net/ipv4/ip_local_port_range";
    for end in ENDS {
        scene.network().run(end, script).unwrap();
    }
    Some(scene)
}

fn lanes_up(scene: &Scene) -> usize {
    scene.lanes().iter().filter(|lane| lane.up).count()
}

/// Busy connections take extra lanes, which later ones then need.
fn extra_lanes_make_way(scene: Scene, first: usize, later: usize) {
    let scene = scene.connected();
    scene.allow(ENDLESS);
    until("extra lanes", || lanes_up(&scene) > first + 8);
    scene.connect_more(later);
    scene.flow();
    until("one lane each", || lanes_up(&scene) == first + later);
    scene.flow();
    assert_eq!(scene.warnings(End::Sender, ""), [""; 0]);
}

#[test]
fn few_ports_mean_fewer_lanes() {
    if let Some(scene) = with_100_ports(32) {
        extra_lanes_make_way(scene, 32, 60);
    }
}

#[rstest]
fn few_descriptors_mean_fewer_lanes(
    #[values([256, 256], [256, 4096], [4096, 256])] limits: [u64; 2],
) {
    extra_lanes_make_way(small(32).descriptors(limits).spawn(), 32, 200);
}

#[test]
fn few_queue_pairs_mean_fewer_lanes() {
    let mut plan = Plan::verbs(Defaults).fabric(|fabric| fabric.limits.max_qp = 128);
    (plan.work.connections, plan.work.size) = (16, 32 << 10);
    // Both ends are on the one device.
    extra_lanes_make_way(plan.spawn(), 16, 46);
}

#[track_caller]
fn assert_fails_with(scene: &Scene, end: End, words: &str) {
    scene.connect();
    assert!(scene.rank(end).status().unwrap().failure.is_some());
    assert_ne!(scene.warnings(end, words).len(), 0);
}

#[test]
fn a_real_lack_of_ports_names_the_range() {
    if let Some(scene) = with_100_ports(120) {
        assert_fails_with(&scene, End::Sender, "ip_local_port_range has 100 ports");
    }
}

#[rstest]
#[case([100, 4096], End::Sender)]
#[case([4096, 100], End::Receiver)]
#[case([4096, 100], End::Sender)]
fn a_real_lack_of_descriptors_names_the_limit(#[case] limits: [u64; 2], #[case] end: End) {
    let scene = small(120).descriptors(limits).spawn();
    assert_fails_with(&scene, end, "100 descriptors, so raise `ulimit -n`");
}

#[rstest]
fn a_firewall_that_refuses_for_a_second_is_an_outage(
    #[values(Defaults, Cast)] policy: Policy,
    #[values(true, false)] is_early: bool,
) {
    let Some(scene) = Plan::tcp(policy).spawn_across(&[40.0; PATHS]) else {
        return;
    };
    if !is_early {
        scene.connect();
        scene.flow();
    }
    scene.network().treat_all(Treatment::Refuse).unwrap();
    if is_early {
        scene.connect();
    }
    pause(1000);
    scene.network().treat_all(Treatment::Forward).unwrap();
    scene.finish();
}

#[test]
fn a_refusal_that_lasts_three_seconds_is_an_error() {
    let Some(scene) = Plan::tcp(Defaults).start_apart() else {
        return;
    };
    scene.flow();
    let start = Instant::now();
    scene.network().treat_all(Treatment::Refuse).unwrap();
    for end in ENDS {
        scene.remote_error(end, "gone without a goodbye");
    }
    assert!(start.elapsed().as_secs() >= 3);
}

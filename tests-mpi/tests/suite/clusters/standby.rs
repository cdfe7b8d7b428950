//! Standby NICs, in cases that real NCCL does not bring about.

use std::collections::BTreeSet;
use std::process::Command;

use braid_tests_mpi::{Ground::*, *};
use rstest::rstest;

use super::*;

/// Those on which this rank has lanes that have carried payload.
fn devices_in_use(rank: &Rank) -> Vec<usize> {
    let pairs = queue_pairs(rank).into_iter();
    let used = pairs.filter(|it| it.bytes_sent > 64 * KIB as u64);
    Vec::from_iter(BTreeSet::from_iter(used.map(|it| it.device)))
}

#[rstest]
fn every_policy_moves_and_goes_back(
    #[values(Policy::Adaptive, Policy::Cast, Policy::EvenSplit)] policy: Policy,
) {
    on_ranks(
        2,
        SoftRoce,
        Env::default().devices(3).policy(policy),
        |rank| {
            let link = rank.link();
            exercise(&link);
            rank.arrange(|fabric| fabric.set_port_up(0, false));
            exercise_until(rank, &link, "both standbys", || {
                devices_in_use(rank) == [1, 2]
            });
            rank.expect_warning(&["soft0 went down", "standing in for it"]);
            rank.arrange(|fabric| fabric.set_port_up(0, true));
            exercise_until(rank, &link, "the return", || devices_in_use(rank) == [0]);
            rank.barrier();
        },
    );
}

#[test]
fn a_fused_device_uses_its_other_port_before_a_standby() {
    on_ranks(2, SoftRoce, Env::default().devices(3), |rank| {
        let link = rank.link_on(rank.plugin().fuse(&[0, 1]).unwrap());
        exercise(&link);
        for (lost, left) in [(0, 1), (1, 2)] {
            rank.arrange(|fabric| fabric.set_port_up(lost, false));
            exercise_until(rank, &link, "the move", || devices_in_use(rank) == [left]);
        }
        rank.barrier();
        rank.take_warnings();
    });
}

#[test]
fn a_standby_that_cannot_register_is_dropped_while_it_is_in_use() {
    on_ranks(2, SoftRoce, Env::default().devices(3), |rank| {
        let link = rank.link();
        rank.arrange(|fabric| fabric.set_port_up(0, false));
        exercise_until(rank, &link, "both standbys", || {
            devices_in_use(rank) == [1, 2]
        });
        // Room for it on the device, and on one standby.
        rank.arrange(|fabric| fabric.set_locked_memory_limit(Some(40 * MIB as u64)));
        let region = link.register(16 * MIB);
        until("one standby", || {
            link.batch(&region, 0, 8, 2 * MIB);
            rank.share(SENDER, devices_in_use(rank).len() == 1)
        });
        rank.barrier();
        rank.take_warnings();
    });
}

#[rstest]
fn set_up_outlives_its_interface(
    #[values(SoftRoce, Tcp)] ground: Ground,
    #[values(true, false)] is_listening: bool,
) {
    let furnish = "for rail in rail0 rail1; do ip link add $rail up type veth peer name to-$rail; \
        ip link set to-$rail up; done; ip address add 192.0.2.1/24 dev rail0; \
        ip address add 198.51.100.1/24 dev rail1; \
        until [ $(ip -brief link | grep -c ' UP ') = 4 ]; do sleep 0.01; done";
    let env = Env::default()
        .namespace(furnish)
        .set("NCCL_SOCKET_IFNAME", "rail");
    on_ranks(2, ground, env, |rank| {
        let plugin = rank.plugin();
        let _listener = is_listening.then(|| plugin.listen(0).unwrap());
        rank.barrier();
        if rank.index == SENDER {
            let mut ip = Command::new("ip");
            ip.args(["address", "flush", "dev", "rail0"]);
            assert!(ip.status().unwrap().success());
        }
        rank.barrier();
        exercise(&rank.link());
        rank.barrier();
        rank.take_warnings();
    });
}

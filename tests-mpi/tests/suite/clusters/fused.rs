//! Devices made of several ports or interfaces.

use std::net::Ipv4Addr;
use std::process::Command;

use braid_host::Code;
use braid_soft_fabric::{Fabric, Gid, LinkLayer};
use braid_tests_mpi::nccl::Communicator;
use braid_tests_mpi::{Ground::*, *};
use rstest::rstest;

use super::*;
use crate::conformance::tables::properties;

/// The devices on which this rank's queue pairs have sent anything.
fn devices_used(rank: &Rank) -> Vec<usize> {
    let used = queue_pairs(rank).into_iter();
    let mut used: Vec<_> = used
        .filter(|pair| pair.bytes_sent > 0)
        .map(|pair| pair.device)
        .collect();
    used.sort();
    used.dedup();
    used
}

#[rstest]
#[case::alike(&[0, 1], &[2, 3])]
#[case::one_to_two(&[0], &[2, 3])]
#[case::three_to_one(&[0, 1, 2], &[3])]
#[case::three_to_four(&[1, 2, 3], &[0, 1, 2, 3])]
fn lanes_span_the_members_of_both_ends(
    #[case] senders: &[i32],
    #[case] receivers: &[i32],
    #[values(SoftInfiniBand, SoftRoce)] ground: Ground,
) {
    let env = Env::default().devices(4).policy(Policy::EvenSplit);
    on_ranks(2, ground, env, |rank| {
        let own = if rank.index == SENDER {
            senders
        } else {
            receivers
        };
        let link = rank.link_on(rank.plugin().fuse(own).unwrap());
        exercise(&link);
        let lanes = link.lane_stats().unwrap();
        assert_eq!(lanes.len(), 4 * senders.len().max(receivers.len()));
        assert!(lanes.iter().all(|lane| lane.bytes > 0), "{lanes:?}");
        let pairs = queue_pairs(rank);
        for &member in own {
            let on_it = pairs.iter().filter(|pair| pair.device == member as usize);
            assert!(on_it.count() >= 4, "member {member} in {pairs:?}");
        }
        assert!(pairs.iter().all(|pair| own.contains(&(pair.device as i32))));
        rank.barrier();
    });
}

#[rstest]
fn any_member_can_be_lost_and_regained(#[values(0, 1, 2, 3)] lost: usize) {
    on_ranks(2, SoftRoce, Env::default().devices(4), |rank| {
        let first = 2 * rank.index as i32;
        let link = rank.link_on(rank.plugin().fuse(&[first, first + 1]).unwrap());
        exercise_until(rank, &link, "every lane", || lanes_up(&link) == 8);
        let region = link.register(8 * MIB);
        rank.arrange(|fabric| {
            let slow = "100".parse().unwrap();
            (0..4).for_each(|path| fabric.set_rate(path, slow));
        });
        let transfers = link.start_batch(&region, 0, 8, MIB);
        if link.sends() {
            rank.fabric().set_port_up(lost, false);
        }
        link.finish_all(transfers);
        exercise_until(rank, &link, "half the lanes to go", || lanes_up(&link) == 4);
        rank.arrange(|fabric| fabric.set_port_up(lost, true));
        exercise_until(rank, &link, "the lanes to return", || lanes_up(&link) == 8);
        rank.barrier();
        rank.take_warnings();
    });
}

#[rstest]
fn tcp_interfaces_fuse_and_either_can_be_lost(#[values(0, 1)] lost: usize) {
    const ADDRESSES: [&str; 2] = ["192.0.2.1/24", "198.51.100.1/24"];
    let furnish = format!(
        "ip link add rail0 type veth peer name rail1; ip link set rail0 up; ip link set rail1 up; \
         ip address add {} dev rail0; ip address add {} dev rail1",
        ADDRESSES[0], ADDRESSES[1]
    );
    let env = Env::default()
        .namespace(&furnish)
        .set("NCCL_SOCKET_IFNAME", "rail");
    on_ranks(2, Tcp, env, |rank| {
        until("the carrier", || {
            let links = Command::new("ip")
                .args(["-brief", "link"])
                .output()
                .unwrap();
            String::from_utf8_lossy(&links.stdout)
                .matches(" UP ")
                .count()
                == 2
        });
        assert_eq!(rank.plugin().devices(), Ok(2));
        let link = rank.link_on(rank.plugin().fuse(&[0, 1]).unwrap());
        exercise_until(rank, &link, "every lane", || lanes_up(&link) == 8);
        let change = |verb| {
            let (address, rail) = (ADDRESSES[lost], format!("rail{lost}"));
            let mut ip = Command::new("ip");
            ip.args(["address", verb, address, "dev", &rail]);
            assert!(!link.sends() || ip.status().unwrap().success());
        };
        change("del");
        exercise_until(rank, &link, "half the lanes to go", || lanes_up(&link) == 4);
        change("add");
        exercise_until(rank, &link, "the lanes to return", || lanes_up(&link) == 8);
        rank.barrier();
        rank.take_warnings();
    });
}

#[test]
fn a_fused_device_describes_its_members() {
    on_ranks(1, SoftInfiniBand, Env::default().devices(3), |_| {
        for version in 9..=12 {
            let host = Communicator::new(version, None);
            assert_eq!(host.plugin.fuse(&[2, 1]), Ok(3));
            let seen = properties(&host, 3);
            assert_eq!(
                (seen.members.count, &seen.members.devices[..2]),
                (2, &[1, 2][..])
            );
            assert_eq!(seen.speed, 200_000);
            assert_eq!(host.plugin.properties(3).unwrap().name, "soft1+soft2");
        }
    });
}

#[test]
fn merge_nics_0_refuses_quietly() {
    let env = Env::default().devices(2).set("NCCL_IB_MERGE_NICS", 0);
    on_ranks(1, SoftInfiniBand, env, |rank| {
        let plugin = rank.plugin();
        assert_eq!(
            plugin.fuse(&[0, 1]).unwrap_err().code(),
            Some(Code::InvalidUsage)
        );
        assert_eq!((plugin.fuse(&[1]), plugin.devices()), (Ok(1), Ok(2)));
    });
}

#[test]
fn useless_lists_of_members_are_refused() {
    on_ranks(1, SoftInfiniBand, Env::default().devices(5), |rank| {
        let lists: [(&[i32], _); 4] = [
            (&[], "devices to fuse"),
            (&[0, 5], "no device 5"),
            (&[0, -1], "no device -1"),
            (&[0, 1, 2, 3, 4], "not 5"),
        ];
        for (members, why) in lists {
            assert!(rank.plugin().fuse(members).is_err());
            rank.expect_warning(&[why]);
        }
        assert_eq!(rank.plugin().devices(), Ok(5));
    });
}

#[test]
fn infiniband_and_roce_are_never_fused_or_paired() {
    on_ranks(2, SoftInfiniBand, Env::default().devices(2), |rank| {
        rank.arrange(|fabric| fabric.set_link_layer(1, LinkLayer::Roce));
        let words = ["soft0", "InfiniBand", "soft1", "RoCE", "NCCL_IB_HCA"];
        let plugin = rank.plugin();
        rank.take_warnings();
        assert!(plugin.fuse(&[0, 1]).is_err());
        rank.expect_warning(&words);
        expect_refusal(rank, rank.index as i32, &words);
        (0..2).for_each(|device| exercise(&rank.link_on(device)));
    });
}

#[rstest]
fn numbers_hold_while_any_communicator_lives(#[values(10, 11, 12)] version: u8) {
    on_ranks(2, SoftRoce, Env::default().devices(3).lanes(8), |rank| {
        let first = Communicator::new(version, Some(8));
        assert_eq!(first.plugin.fuse(&[0, 1]), Ok(3));
        let second = Communicator::new(version, Some(12));
        assert_eq!(second.plugin.devices(), Ok(4));
        assert_eq!(second.plugin.fuse(&[1, 2]), Ok(4));
        assert_eq!(second.plugin.fuse(&[1, 0]), Ok(3));
        let classes = |host: &Communicator| {
            let before = queue_pairs(rank);
            let link = rank.try_link(host.plugin, 3).unwrap();
            exercise(&link);
            let mut pairs = queue_pairs(rank);
            pairs.retain(|pair| before.iter().all(|old| old.number != pair.number));
            (
                pairs
                    .iter()
                    .map(|pair| pair.traffic_class)
                    .collect::<Vec<_>>(),
                link,
            )
        };
        let of_first = classes(&first);
        first.finalize();
        let of_second = classes(&second);
        assert_eq!((of_first.0, of_second.0), (vec![8; 8], vec![12; 8]));
        assert_eq!(second.plugin.devices(), Ok(5));
        rank.barrier();
    });
}

/// The plugin cannot tell a host that has reloaded it from one that has not.
#[rstest]
fn after_the_last_finalize_a_host_may_start_afresh_or_go_on(#[values(9, 10, 11, 12)] version: u8) {
    on_ranks(1, SoftInfiniBand, Env::default().devices(3), |_| {
        let old = Communicator::new(version, None);
        assert_eq!(
            (old.plugin.fuse(&[0, 1]), old.plugin.fuse(&[1, 2])),
            (Ok(3), Ok(4))
        );
        old.finalize();

        let plugin = Communicator::new(version, None).plugin;
        assert_eq!(plugin.devices(), Ok(3), "taken for ports after a reload");
        assert_eq!(plugin.properties(4).unwrap().name, "soft1+soft2");
        plugin.pair(4, PATIENCE).unwrap();

        assert_eq!((plugin.fuse(&[1, 2]), plugin.devices()), (Ok(3), Ok(4)));
        assert_eq!(plugin.properties(3).unwrap().name, "soft1+soft2");
    });
}

const RAILS: [[u8; 3]; 2] = [[192, 0, 2], [198, 51, 100]];

/// Puts each RoCE device on one of two subnets.
fn cable(fabric: &Fabric, rails: &[usize]) {
    for (device, &rail) in rails.iter().enumerate() {
        let [a, b, c] = RAILS[rail];
        let address = Ipv4Addr::new(a, b, c, device as u8 + 1).to_ipv6_mapped();
        for index in [2, 3] {
            let gid = fabric.gid(device, index).map(|gid| Gid { address, ..gid });
            fabric.set_gid(device, index, gid);
        }
    }
}

#[test]
fn members_pair_by_subnet_however_they_are_cabled() {
    on_ranks(2, SoftRoce, Env::default().devices(4).lanes(8), |rank| {
        let rails = [0, 1, 1, 0];
        rank.arrange(|fabric| cable(fabric, &rails));
        let first = 2 * rank.index as i32;
        let link = rank.link_on(rank.plugin().fuse(&[first, first + 1]).unwrap());
        exercise(&link);
        let all = rank.fabric().queue_pairs();
        assert_eq!(all.len(), 16);
        for pair in &all {
            let peer = all.iter().find(|peer| Some(peer.number) == pair.peer);
            assert_eq!(rails[pair.device], rails[peer.unwrap().device]);
        }
        rank.barrier();
    });
}

#[test]
fn subnets_with_no_route_are_named_at_set_up() {
    on_ranks(2, SoftRoce, Env::default().devices(2), |rank| {
        rank.arrange(|fabric| {
            cable(fabric, &[0, 1]);
            fabric.fail_next_connects(u32::MAX, libc::ENETUNREACH);
        });
        expect_refusal(rank, rank.index as i32, &["192.0.2.1", "198.51.100.2"]);
    });
}

#[rstest]
fn subnet_aware_routing_takes_a_device_on_the_peers_subnet(#[values(0, 1)] aware: usize) {
    let env = Env::default()
        .devices(3)
        .set("NCCL_IB_SUBNET_AWARE_ROUTING", aware);
    on_ranks(2, SoftRoce, env, |rank| {
        rank.arrange(|fabric| cable(fabric, &[0, 1, 0]));
        rank.set("NCCL_IB_HCA", ["soft0", "soft1,soft2"][rank.index]);
        let link = rank.link_on(0);
        exercise(&link);
        assert_eq!(devices_used(rank), [[0, 1 + aware][rank.index]]);
        rank.barrier();
    });
}

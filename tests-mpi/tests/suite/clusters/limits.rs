//! Devices and switches with tight limits.

use std::time::{Duration, Instant};

use braid_host::{Buffer, Code};
use braid_soft_fabric::{Fault, Limits, Rate};
use braid_tests_mpi::{Ground::*, *};
use rstest::rstest;

use super::*;

#[rstest]
#[case::reported(65_435, 32_768, 128)]
#[case::few_completions(256, 32_768, 16)]
#[case::short_queues(65_435, 16, 128)]
fn queues_are_sized_from_the_devices_limits(
    #[case] max_cqe: u32,
    #[case] max_qp_wr: u32,
    #[case] lanes: i32,
) {
    on_ranks(2, SoftInfiniBand, Env::default().lanes(128), |rank| {
        rank.arrange(|fabric| {
            fabric.set_limits(Limits {
                max_cqe,
                max_qp_wr,
                ..Limits::default()
            })
        });
        let link = rank.link();
        assert_eq!(link.lane_count(), Ok(lanes));
        exercise(&link);
        link.batch(&link.register(MIB), 0, 256, 4096);
    });
}

#[test]
fn later_connections_get_fewer_lanes_rather_than_none() {
    on_ranks(2, SoftInfiniBand, Env::default().lanes(128), |rank| {
        rank.arrange(|fabric| {
            fabric.set_limits(Limits {
                max_qp: 4096,
                ..Limits::default()
            })
        });
        let links = rank.links(64);
        let lanes: Vec<_> = links
            .iter()
            .map(|link| link.lane_count().unwrap())
            .collect();
        assert!(
            lanes.contains(&128) && lanes.iter().sum::<i32>() <= 4096,
            "{lanes:?}"
        );
        for link in &links {
            link.one(&link.register(64 * KIB), 64 * KIB);
        }
    });
}

#[rstest]
fn one_queue_pair_for_each_connection_and_no_inline_data_suffice(
    #[values(Policy::Adaptive, Policy::CastSplit)] policy: Policy,
) {
    on_ranks(2, SoftRoce, Env::default().policy(policy), |rank| {
        rank.arrange(|fabric| {
            fabric.set_limits(Limits {
                max_qp: 3,
                max_inline_data: 0,
                ..Limits::default()
            })
        });
        for link in &rank.links(3) {
            assert_eq!(link.lane_count(), Ok(1));
            exercise(link);
            link.batch(&link.register(MIB), 0, 256, 8);
        }
    });
}

#[test]
fn both_ends_hear_that_queue_pairs_have_run_out() {
    on_ranks(2, SoftInfiniBand, Env::default().devices(2), |rank| {
        rank.arrange(|fabric| {
            fabric.set_limits(Limits {
                max_qp: 2,
                ..Limits::default()
            })
        });
        // Only the receiver's device is full.
        let held = (rank.index == RECEIVER).then(|| rank.plugin().pair(0, PATIENCE).unwrap());
        expect_refusal(rank, rank.index as i32, &["queue pair", "soft0"]);
        drop(held);
        until("the queue pairs to go", || queue_pairs(rank).is_empty());
        exercise(&rank.link_on(rank.index as i32));
    });
}

#[test]
fn the_locked_memory_limit_is_named_and_partial_work_undone() {
    const LIMIT: usize = 8 * MIB;
    on_ranks(1, SoftInfiniBand, Env::default().devices(2), |rank| {
        let mut limit = libc::rlimit {
            rlim_cur: 0,
            rlim_max: 0,
        };
        // SAFETY: the pointer is to a live `rlimit`.
        unsafe {
            assert_eq!(libc::getrlimit(libc::RLIMIT_MEMLOCK, &mut limit), 0);
            limit.rlim_cur = limit.rlim_max.min(LIMIT as u64);
            assert_eq!(libc::setrlimit(libc::RLIMIT_MEMLOCK, &limit), 0);
        }
        let (plugin, fabric) = (rank.plugin(), rank.fabric());
        fabric.set_locked_memory_limit(Some(LIMIT as u64));
        let (sender, _receiver) = plugin
            .pair(plugin.fuse(&[0, 1]).unwrap(), PATIENCE)
            .unwrap();
        let before = fabric.memory_regions();
        // The second fits on one member but not on both.
        for size in [16 * MIB, 5 * MIB] {
            let refusal = sender.register(&Buffer::new(size)).err().unwrap();
            assert_eq!(refusal.code(), Some(Code::System));
            rank.expect_warning(&[&size.to_string(), &limit.rlim_cur.to_string(), "ulimit -l"]);
            assert_eq!(fabric.memory_regions(), before);
        }
        sender.register(&Buffer::new(3 * MIB)).unwrap();
    });
}

#[rstest]
fn the_smaller_mtu_is_used_with_one_warning(#[values(RECEIVER, SENDER)] smaller: usize) {
    on_ranks(2, SoftRoce, Env::default().devices(2), |rank| {
        rank.arrange(|fabric| fabric.set_mtu(smaller, 1024));
        let links = [0, 1].map(|_| rank.link_on(rank.index as i32));
        links.iter().for_each(exercise);
        assert!(queue_pairs(rank).iter().all(|pair| pair.mtu == 1024));
        rank.expect_warning(&["MTU", "1024", "4096"]);
    });
}

/// A lane holds only some milliseconds of it, so little is lost with one.
#[test]
fn a_path_dies_under_a_huge_message() {
    let size = scaled(1024 * MIB, 64 * MIB);
    on_ranks(2, SoftInfiniBand, Env::default(), |rank| {
        let rate = Rate::megabytes_per_second(240.0);
        rank.arrange(|fabric| (0..4).for_each(|path| fabric.set_rate(path, rate)));
        let link = rank.link();
        let region = link.register(size);
        let mut transfer = link.start(&region, 0..size);
        if link.sends() {
            let mut test_until = |what, condition: &dyn Fn() -> bool| {
                until(what, || {
                    link.test(&mut transfer.request).unwrap() || condition()
                })
            };
            test_until("a third", &|| {
                link.total(|lane| lane.bytes) > size as u64 / 3
            });
            let died = Instant::now();
            rank.fabric().set_fault(1, Fault::Silent);
            let resent = || link.total(|lane| lane.resent_bytes);
            test_until("the resend", &|| resent() > 0);
            println!("{} bytes moved after {:?}", resent(), died.elapsed());
            assert!((1..size as u64 / 8).contains(&resent()), "{}", resent());
        }
        link.finish(transfer);
        rank.barrier();
        rank.take_warnings();
    });
}

#[test]
fn a_switch_that_drops_large_packets_gets_small_ones() {
    on_ranks(2, SoftRoce, Env::default(), |rank| {
        rank.arrange(|fabric| (0..4).for_each(|path| fabric.set_largest_packet(path, Some(1500))));
        exercise(&rank.link());
        if rank.index == SENDER {
            rank.expect_warning(&["full-sized packets", "MTU", "4096"]);
        }
    });
}

#[rstest]
fn a_request_whose_slot_was_reused_is_recognised_as_stale(
    #[values(SoftInfiniBand, Tcp)] ground: Ground,
) {
    on_ranks(2, ground, Env::default(), |rank| {
        let host = nccl::Communicator::new(12, None);
        let link = rank.try_link(host.plugin, 0).unwrap();
        let region = link.register(MIB);
        let old = link.start(&region, 0..MIB);
        let stale = old.request.raw();
        link.finish(old);
        let new = link.start(&region, 0..MIB);
        // SAFETY: braid's requests are numbers, which it checks.
        let status = unsafe { (host.table.test)(stale, &mut 0, &mut 0) };
        assert_eq!(Code::of(status), Some(Code::InvalidArgument));
        rank.expect_warning(&["request"]);
        link.finish(new);
    });
}

/// A lane fails and flushes late, more than once, while every request slot is used again.
#[test]
fn late_completions_do_not_touch_reused_slots_or_lanes() {
    let env = Env::default().policy(Policy::EvenSplit);
    on_ranks(2, SoftInfiniBand, env, |rank| {
        let link = rank.link();
        let region = link.register(MIB);
        let fences = || link.total(|lane| lane.fences.into());
        for fault in [Fault::LoseAcks, Fault::Silent, Fault::LoseAcks] {
            let before = fences();
            rank.arrange(|fabric| {
                fabric.set_flush_delay(Duration::from_millis(50));
                fabric.set_fault(0, fault);
            });
            exercise_until(rank, &link, "a fence", || fences() > before);
            (0..3).for_each(|_| link.batch(&region, 0, 256, 4096));
            rank.arrange(|fabric| fabric.set_fault(0, Fault::None));
            exercise_until(rank, &link, "a new lane", || lanes_up(&link) == 4);
            link.batch(&region, 0, 256, 4096);
        }
        rank.barrier();
        rank.take_warnings();
    });
}

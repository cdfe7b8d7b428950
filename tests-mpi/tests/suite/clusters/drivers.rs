//! Drivers that differ from mlx5.

use std::collections::BTreeSet;

use braid_soft_fabric::Vendor;
use braid_tests_mpi::{Ground::*, *};
use rstest::rstest;

use super::*;

fn fences(link: &MpiLink) -> u64 {
    link.total(|lane| lane.fences.into())
}

/// It gives one while it flushes a queue pair that has failed, beside others that are busy.
#[test]
fn a_negative_poll_of_ionic_costs_nothing() {
    on_ranks(2, SoftRoce, four_lanes(), |rank| {
        rank.arrange(|fabric| fabric.set_vendor(0, Vendor::Pensando));
        let link = rank.link();
        for _ in 0..8 {
            rank.arrange(|fabric| fabric.fail_next_polls(0, 1));
            exercise(&link);
        }
        assert_eq!(fences(&link), 0);
    });
}

#[rstest]
fn a_negative_poll_costs_the_lanes_and_not_the_connection(#[values(SENDER, RECEIVER)] at: usize) {
    on_ranks(2, SoftRoce, four_lanes().devices(2), |rank| {
        let link = rank.link_on(rank.index as i32);
        exercise(&link);
        rank.arrange(|fabric| fabric.fail_next_polls(at, 1));
        until("the fences", || rank.share(SENDER, fences(&link) >= 4));
        exercise_until(rank, &link, "new lanes", || lanes_up(&link) == 4);
        rank.barrier();
        let warnings = rank.take_warnings();
        let explains = |line: &String| {
            line.contains(
                ["cannot be polled", "the receiver found it dead"][usize::from(at == RECEIVER)],
            )
        };
        assert!(
            !link.sends() || warnings.iter().any(explains),
            "{warnings:?}"
        );
    });
}

/// With its predecessor's number it would take the same path.
#[test]
fn where_the_flow_label_is_ignored_a_replacement_has_a_new_number() {
    on_ranks(2, SoftRoce, four_lanes(), |rank| {
        rank.arrange(|fabric| fabric.set_vendor(0, Vendor::Broadcom));
        let (link, mut seen) = (rank.link(), BTreeSet::new());
        for replaced in 0..4 {
            if replaced > 0 && link.sends() {
                link.kill_lane(1).unwrap();
            }
            exercise_until(rank, &link, "the replacement", || {
                fences(&link) == replaced && lanes_up(&link) == 4
            });
            let joined = queue_pairs(rank).into_iter().filter(|it| it.peer.is_some());
            seen.extend(joined.map(|pair| pair.number));
            assert_eq!(seen.len() as u64, 4 + replaced);
            rank.barrier();
        }
        rank.take_warnings();
    });
}

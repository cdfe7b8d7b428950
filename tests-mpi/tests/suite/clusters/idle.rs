//! Connections that the host has not called for seconds.

use std::fs;
use std::thread::sleep;
use std::time::Duration;

use braid_tests_mpi::{Ground::*, *};
use rstest::rstest;

use super::*;

/// How often the monitor has gone to sleep.
fn naps() -> u64 {
    let tasks = fs::read_dir("/proc/self/task").unwrap().flatten();
    let mut all = tasks.flat_map(|task| fs::read_to_string(task.path().join("status")));
    let status = all
        .find(|it| it.starts_with("Name:\tbraid monitor"))
        .unwrap();
    let mut lines = status.lines();
    let count = lines.find_map(|line| line.strip_prefix("voluntary_ctxt_switches:"));
    count.unwrap().trim().parse().unwrap()
}

fn doze(rank: &Rank) {
    until("the monitor to sleep through half a second", || {
        let before = naps();
        sleep(Duration::from_millis(500));
        naps() == before
    });
    rank.barrier();
}

#[rstest]
fn they_cost_nothing_and_fail_over_as_before(#[values(SoftInfiniBand, Tcp)] ground: Ground) {
    on_ranks(2, ground, four_lanes(), |rank| {
        let link = rank.link();
        exercise(&link);
        doze(rank);
        if link.sends() {
            link.kill_lane(0).unwrap();
            // Neither host calls meanwhile.
            until("the lane's replacement", || {
                link.total(|lane| lane.fences.into()) == 1 && lanes_up(&link) == 4
            });
        }
        rank.barrier();
        exercise(&link);
        rank.take_warnings();
    });
}

#[test]
fn a_receiver_takes_the_last_messages_of_a_process_that_exits() {
    on_ranks(2, Tcp, Env::default(), |rank| {
        let link = rank.link();
        let region = link.register(8 * 64);
        doze(rank);
        rank.leave_mpi();
        if link.sends() {
            link.batch(&region, 0, 8, 64);
            rank.exit_through_handlers();
        }
        until("the monitor to read them", || {
            link.total(|lane| lane.pieces) == 8
        });
        link.batch(&region, 0, 8, 64);
        rank.exit_through_handlers();
    });
}

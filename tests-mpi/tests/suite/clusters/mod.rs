//! Clusters as they are found: fused and unequal devices, site settings, tight limits, odd peers.

mod drivers;
mod firmware;
mod fused;
mod idle;
mod limits;
mod peers;
mod process;
mod relay;
mod scale;
mod settings;
mod standby;

use std::fs;

use braid_soft_fabric::QueuePair;
use braid_tests_mpi::*;

/// For a case that needs them from the start, and not only once it is busy.
fn four_lanes() -> Env {
    Env::default().lanes(4)
}

/// This rank's.
fn queue_pairs(rank: &Rank) -> Vec<QueuePair> {
    let mut all = rank.fabric().queue_pairs();
    all.retain(|pair| pair.pid == std::process::id());
    all
}

/// Checked messages, small and large.
fn exercise(link: &MpiLink) {
    let region = link.register(2 * MIB);
    for size in [0, 8, 9000, 256 * KIB] {
        link.batch(&region, 0, 8, size);
    }
}

/// Keeps checked traffic flowing until the sender's condition holds.
#[track_caller]
fn exercise_until(rank: &Rank, link: &MpiLink, what: &str, mut condition: impl FnMut() -> bool) {
    until(what, || {
        exercise(link);
        rank.share(SENDER, link.sends() && condition())
    });
}

fn lanes_up(link: &MpiLink) -> usize {
    let lanes = link.lane_stats().unwrap();
    lanes.iter().filter(|lane| lane.up == 1).count()
}

/// Set-up must fail at both ends, each with a warning that holds all of `words`, though the
/// receiver's may instead point to the sender's.
#[track_caller]
fn expect_refusal(rank: &Rank, device: i32, words: &[&str]) {
    assert!(rank.try_link(rank.plugin(), device).is_err(), "connected");
    let warnings = rank.take_warnings();
    let explains = |line: &String| {
        words.iter().all(|word| line.contains(word))
            || rank.index == RECEIVER && line.contains("its log says why")
    };
    assert!(warnings.iter().any(explains), "{words:?} in {warnings:?}");
}

fn descriptors() -> usize {
    fs::read_dir("/proc/self/fd").unwrap().count()
}

fn threads() -> Vec<String> {
    let tasks = fs::read_dir("/proc/self/task").unwrap().flatten();
    let names = tasks.flat_map(|task| fs::read_to_string(task.path().join("comm")));
    names.map(|name| name.trim().into()).collect()
}

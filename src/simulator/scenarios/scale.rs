//! Many connections on one NIC whose firmware takes its time.

use super::*;
use crate::simulator::firmware::{DESTROY, JOIN, MAKE, SLOTS};

const COMMAND_TIME: Nanos = MILLISECOND / 2;

fn crowd(connections: usize, rate: f64, size: u32, seed: u64) -> Load {
    let mut load = Load::new(&[rate; 4], size);
    (load.connections, load.seed) = (connections, seed);
    (load.fabric.hashed, load.fabric.command_time) = (true, COMMAND_TIME);
    load
}

#[test]
fn a_connection_that_turns_busy_soon_has_the_sum_of_uneven_paths() {
    let mut report = Report::default();
    for (rates, size) in UNEVEN.into_iter().zip(SIZES) {
        for scale in [0.125, 1.0, 20.0] {
            let mut load = Load::new(&rates.map(|rate| scale * rate), size);
            (load.fabric.command_time, load.fabric.burst) = (COMMAND_TIME, 8192);
            let mut flood = load.open::<QueuePairs>();
            let window = 10 * MILLISECOND;
            let is_there = |_: &u64| flood.rate(window) >= 0.9 * capacity(&load);
            let took = (1..100).find(is_there).unwrap_or(100) * window / MILLISECOND;
            let line = format!("{scale} × {rates:?} MB/s: at 90% of the sum within {took} ms");
            report.line(took <= 100, line);
        }
    }
    report.finish();
}

#[test]
fn busy_connections_soon_move_again_when_paths_die() {
    let mut report = Report::default();
    for dead in 1..=3 {
        let stall = |seed| {
            let mut flood = crowd(32, 240.0, 32 << 10, seed).start::<QueuePairs>();
            flood.rate(50 * MILLISECOND);
            (0..dead).for_each(|path| flood.change_path(path, |it| it.fault = Fault::Silent));
            flood.rate(200 * MILLISECOND);
            flood.longest_stall() / MILLISECOND
        };
        let worst = (0..10).map(stall).max().unwrap_or(0);
        let line = format!("{dead} of 4 paths die under 32 connections: longest stall {worst} ms");
        report.line(worst <= 150, line);
    }
    report.finish();
}

/// Each sends a small message every few milliseconds, and so has one lane.
fn lose_a_spine_under(connections: usize) {
    let mut load = crowd(connections, FAST / 4.0, 64, 1);
    load.in_flight = 1;
    (load.rhythm.burst, load.rhythm.gap) = (1, 40 * MILLISECOND);
    let mut flood = load.open::<QueuePairs>();
    flood.rate(100 * MILLISECOND);
    let world = flood.simulation.world.clone();
    let lanes = world.borrow().wires.len();
    let lost = world
        .borrow()
        .wires
        .iter()
        .filter(|it| it.path == 0)
        .count();
    assert_eq!(lanes, connections);

    flood.forget_stalls();
    flood.change_path(0, |path| path.fault = Fault::Silent);
    let firmware = lost as u64 * (MAKE + JOIN + DESTROY) * COMMAND_TIME / SLOTS as u64;
    flood.rate(firmware + 200 * MILLISECOND);
    // A connection may have been between two messages.
    let stall = flood.longest_stall() - load.rhythm.gap;
    println!(
        "{lost} of {connections} connections lose their lane: longest stall {} ms, firmware {} ms, {} lanes built",
        stall / MILLISECOND,
        firmware / MILLISECOND,
        world.borrow().wires.len() - lanes
    );
    assert!(stall <= firmware + 100 * MILLISECOND);
}

#[test]
fn the_firmware_alone_bounds_the_stall_of_1000_connections() {
    lose_a_spine_under(1000);
}

#[test]
#[ignore = "takes a minute; the same story with 1,000 connections always runs"]
fn the_firmware_alone_bounds_the_stall_of_8000_connections() {
    lose_a_spine_under(8000);
}

#[test]
fn a_pause_fences_no_connection_that_has_one_lane() {
    let mut load = crowd(100, 240.0, 64, 1);
    load.in_flight = 1;
    (load.rhythm.burst, load.rhythm.gap) = (1, 40 * MILLISECOND);
    let mut flood = load.open::<QueuePairs>();
    flood.rate(100 * MILLISECOND);
    let (now, pause) = (flood.simulation.now(), 500 * MILLISECOND);
    (0..4).for_each(|path| flood.change_path(path, |it| it.pause(&[SENDER, RECEIVER], now, pause)));
    flood.rate(3 * SECOND);
    let world = flood.simulation.world.clone();
    let (built, fences) = (world.borrow().wires.len() - 100, flood.fences());
    let wires = &world.borrow().wires;
    let left = wires
        .iter()
        .filter(|it| !it.ends[SENDER].closed && it.ends[SENDER].acknowledged > 0);
    let left = left.count();
    println!("100 connections paused: {built} scouts, {fences} fenced, {left} lanes left");
    assert!(fences == 0 && built <= 300 && left == 100);
}

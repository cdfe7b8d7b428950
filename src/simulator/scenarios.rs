//! What the `adaptive` policy and failover must achieve. Each test prints its figures.

use super::dice::Dice;
use super::flood::{Flood, Load};
use super::network::{Fault, Path};
use super::station::Model;
use super::tcp::Streams;
use super::verbs::QueuePairs;
use super::world::{Place, Polling, RECEIVER, SENDER};
use crate::clock::{MICROSECOND, MILLISECOND, Nanos, SECOND};
use crate::connection::RebuildBudget;

const EVEN: &[(&str, &str)] = &[("NCCL_BRAID_POLICY", "even")];
const CAST: &[(&str, &str)] = &[("NCCL_BRAID_POLICY", "cast")];
const CAST_SPLIT: &[(&str, &str)] = &[CAST[0], ("NCCL_IB_SPLIT_DATA_ON_QPS", "1")];

const UNEVEN: [[f64; 4]; 2] = [[240.0, 240.0, 240.0, 60.0], [300.0, 30.0, 150.0, 90.0]];
const SIZES: [u32; 2] = [128 << 10, 512 << 10];

/// 400 Gb/s, in MB/s.
const FAST: f64 = 50_000.0;

/// Prints a figure and notes a miss, so that one miss does not hide the other figures.
#[derive(Default)]
struct Report {
    misses: Vec<String>,
}

impl Report {
    fn line(&mut self, holds: bool, line: String) {
        println!("{line}{}", if holds { "" } else { "  MISSED" });
        self.misses.extend((!holds).then_some(line));
    }

    fn finish(self) {
        assert!(self.misses.is_empty(), "{} missed", self.misses.len());
    }
}

fn capacity(load: &Load) -> f64 {
    let sum = load.fabric.paths.iter().map(|path| path.rate).sum();
    load.fabric
        .funnel
        .as_ref()
        .map_or(sum, |funnel| funnel.rate)
}

/// The time in which the fabric could carry this many messages.
fn time_of(load: &Load, messages: usize) -> Nanos {
    (messages as f64 * f64::from(load.size) * 1e3 / capacity(load)) as Nanos
}

/// Per cent of the capacity, after a warm-up.
fn steady_share<M: Model>(load: &Load) -> f64 {
    let mut flood = load.start::<M>();
    flood.rate(time_of(load, 100 * load.connections));
    100.0 * flood.rate(time_of(load, 1000 + 100 * load.connections)) / capacity(load)
}

/// Figures that are both at the fabric's limit differ by what is in flight at the window's ends.
fn is_no_less(ours: f64, theirs: f64) -> bool {
    ours > theirs - 0.5
}

fn uneven_loads() -> impl Iterator<Item = (String, Load)> {
    let cases = UNEVEN
        .into_iter()
        .flat_map(|rates| SIZES.map(|size| (rates, size)));
    cases.flat_map(|(rates, size)| {
        let sum: f64 = rates.iter().sum();
        [("MB/s", 1.0), ("at 400 Gb/s", FAST / sum)].map(|(scale, factor)| {
            let load = Load::new(&rates.map(|rate| rate * factor), size);
            (format!("{rates:?} {scale}, {} KiB", size >> 10), load)
        })
    })
}

fn compare_with_cast<M: Model>(report: &mut Report, name: &str, load: &Load) {
    let [ours, tokens, split] =
        [&[][..], CAST, CAST_SPLIT].map(|s| steady_share::<M>(&load.with(s)));
    report.line(
        ours >= 90.0 && is_no_less(ours, tokens.max(split)),
        format!("{name}: {ours:.1}% of the sum; cast {tokens:.1}%, splitting {split:.1}%"),
    );
}

#[test]
fn uneven_paths_give_their_sum() {
    let mut report = Report::default();
    for (name, load) in uneven_loads() {
        compare_with_cast::<QueuePairs>(&mut report, &format!("uneven {name}"), &load);
        if capacity(&load) < FAST / 2.0 {
            compare_with_cast::<Streams>(&mut report, &format!("uneven, TCP, {name}"), &load);
        }
    }
    report.finish();
}

/// Each host looks away half of the time, for up to the time of two messages.
#[test]
fn uneven_paths_give_their_sum_to_hosts_that_poll_irregularly() {
    let mut report = Report::default();
    for (name, mut load) in uneven_loads() {
        load.polling = Polling {
            absence: time_of(&load, 2),
            ..Polling::STEADY
        };
        compare_with_cast::<QueuePairs>(&mut report, &format!("irregular {name}"), &load);
    }
    report.finish();
}

fn range(values: impl Iterator<Item = f64>) -> (f64, f64) {
    values.fold((f64::MAX, 0.0), |(low, high), x| (low.min(x), high.max(x)))
}

#[test]
fn competing_connections_share_fairly_and_steadily() {
    let mut report = Report::default();
    for (name, mut load) in uneven_loads() {
        load.connections = 16;
        let mut flood = load.start::<QueuePairs>();
        flood.rate(time_of(&load, 1600));
        let windows = [(); 5].map(|()| flood.lane_rates(time_of(&load, 1600)));
        let fair = capacity(&load) / 16.0;
        let connections = || windows.iter().flatten();
        let (least, most) = range(connections().map(|lanes| lanes.iter().sum::<f64>() / fair));
        let total = connections().flatten().sum::<f64>() / 5.0 * 100.0 / capacity(&load);
        // How far any lane's part of its connection's fair share moves between windows.
        let swings = (0..16 * 4).map(|index| {
            let (low, high) = range(windows.iter().map(|rates| rates[index / 4][index % 4]));
            100.0 * (high - low) / fair
        });
        let (_, swing) = range(swings);
        let cast = steady_share::<QueuePairs>(&load.with(CAST_SPLIT));
        report.line(
            total >= 90.0 && is_no_less(total, cast) && least > 0.85 && most < 1.15 && swing < 10.0,
            format!(
                "16 connections, {name}: {total:.1}% of the sum (cast {cast:.1}%), each {least:.2} \
                 to {most:.2} of a fair share, lanes swing by {swing:.1} points"
            ),
        );
    }
    report.finish();
}

#[test]
fn equal_paths_lose_nothing_to_even() {
    let mut report = Report::default();
    for rate in [240.0, FAST / 4.0] {
        for size in [64, 4 << 10, 32 << 10, 128 << 10, 512 << 10, 4 << 20] {
            let load = Load::new(&[rate; 4], size);
            let [ours, even] = [&[][..], EVEN].map(|settings| {
                let mut flood = load.with(settings).start::<QueuePairs>();
                let duration = time_of(&load, 400).max(2 * MILLISECOND);
                flood.rate(duration / 4);
                flood.rate(duration)
            });
            let ratio = 100.0 * ours / even;
            let line = format!("equal paths of {rate} MB/s, {size} bytes: {ratio:.1}% of even");
            report.line(ratio >= 98.0, line);
        }
    }
    report.finish();
}

#[test]
fn a_path_that_slows_and_recovers_is_followed_within_50_ms() {
    let mut report = Report::default();
    for size in SIZES {
        let mut flood = Load::new(&[240.0; 4], size).start::<QueuePairs>();
        flood.rate(100 * MILLISECOND);
        let mut worst = [f64::MAX; 2];
        for round in 0..8 {
            for (worst, rate) in worst.iter_mut().zip([60.0, 240.0]) {
                flood.change_path(round % 4, |path| path.rate = rate);
                flood.rate(30 * MILLISECOND);
                for window in [20, 50, 53] {
                    *worst = worst.min(100.0 * flood.rate(window * MILLISECOND) / (720.0 + rate));
                }
            }
        }
        let [slowed, recovered] = worst;
        report.line(
            slowed >= 90.0 && recovered >= 90.0 && flood.fences() == 0,
            format!(
                "from 30 ms after a change, {} KiB: at least {slowed:.1}% of the new sum when a \
                 path slows, {recovered:.1}% when it recovers",
                size >> 10
            ),
        );
    }
    report.finish();
}

#[test]
fn lanes_that_hash_onto_one_path_spread_out() {
    let mut report = Report::default();
    for size in SIZES {
        let mut load = Load::new(&[240.0; 4], size);
        (load.fabric.hashed, load.fabric.burst) = (true, 64 << 10);
        let (mut mean, mut rebuilds) = (0.0, 0);
        for seed in 0..20 {
            load.seed = seed;
            let mut flood = load.start::<QueuePairs>();
            mean += 100.0 * flood.rate(3 * SECOND) / capacity(&load) / 20.0;
            rebuilds += flood.rebuilds();
        }
        let line = format!(
            "hashed lanes, {} KiB: {mean:.1}% of the sum, {rebuilds} lanes rebuilt in 20 runs",
            size >> 10
        );
        report.line(mean >= 85.0, line);
    }
    report.finish();
}

#[test]
fn replacement_stops_when_it_does_not_help() {
    let mut report = Report::default();
    for rates in [
        &[60.0][..],
        &[60.0; 2],
        &[60.0; 3],
        &[60.0, 60.0, 60.0, 15.0],
    ] {
        let mut load = Load::new(rates, 512 << 10);
        load.fabric.hashed = true;
        let mut flood = load.start::<QueuePairs>();
        flood.rate(10 * SECOND);
        let early = flood.rebuilds();
        let share = 100.0 * flood.rate(20 * SECOND) / capacity(&load);
        let late = flood.rebuilds() - early;
        report.line(
            late == 0 && share >= 85.0,
            format!(
                "4 lanes hashed onto {rates:?}: {early} rebuilt in 10 s, then {late} in 20 s at \
                 {share:.1}% of the sum"
            ),
        );
    }
    report.finish();
}

/// Runs `adaptive` and `even` through `story`, which returns their MB/s.
fn compare_with_even(
    name: &str,
    load: &Load,
    story: impl Fn(&mut Flood<QueuePairs>) -> f64,
) -> (usize, u32) {
    let [(ours, rebuilds, fences), (even, ..)] = [&[][..], EVEN].map(|settings| {
        let mut flood = load.with(settings).start();
        let share = 100.0 * story(&mut flood) / capacity(load);
        (share, flood.rebuilds(), flood.fences())
    });
    println!(
        "{name}: {ours:.1}% of capacity, even {even:.1}%; {rebuilds} lanes rebuilt, {fences} fenced"
    );
    assert!(is_no_less(ours, even));
    (rebuilds, fences)
}

#[test]
fn incast_starts_no_storm() {
    let mut load = Load::new(&[12_500.0; 8], 512 << 10);
    load.fabric.funnel = Some(Path::new(12_500.0, 0));
    (load.connections, load.fabric.hashed, load.fabric.burst) = (64, true, 64 << 10);
    let (rebuilds, fences) = compare_with_even("64-to-1 incast", &load, |flood| {
        flood.rate(100 * MILLISECOND);
        flood.rate(SECOND)
    });
    assert!(rebuilds <= 8 && fences == 0);
}

/// Every 4 ms one path is paused, for 0.1 to 10 ms.
#[test]
fn flow_control_pauses_start_no_storm() {
    for (connections, hashed) in [(1, false), (8, true)] {
        let mut load = Load::new(&[1250.0; 4], 512 << 10);
        (load.connections, load.fabric.hashed, load.fabric.burst) = (connections, hashed, 64 << 10);
        let name = format!("pauses under {connections} connections");
        let (rebuilds, fences) = compare_with_even(&name, &load, |flood| {
            let mut dice = Dice::new(7);
            let rates = (0..500).map(|_| {
                let (now, pause) = (
                    flood.simulation.now(),
                    dice.spread(100 * MICROSECOND, 10 * MILLISECOND),
                );
                flood.change_path(dice.below(4), |path| path.pause(now, pause));
                flood.rate(4 * MILLISECOND)
            });
            rates.sum::<f64>() / 500.0
        });
        assert!(rebuilds <= 4 * connections && fences == 0);
    }
}

fn lose_a_spine(connections: usize) {
    let mut load = Load::new(&[6.25 * connections as f64; 8], 512 << 10);
    (load.connections, load.fabric.hashed, load.fabric.burst) = (connections, true, 64 << 10);
    let (rebuilds, _) = compare_with_even(
        &format!("1 of 8 spines lost under {connections} connections"),
        &load,
        |flood| {
            flood.rate(300 * MILLISECOND);
            flood.change_path(0, |path| path.fault = Fault::Silent);
            flood.rate(SECOND)
        },
    );
    assert!(rebuilds as u64 <= RebuildBudget::BURST + RebuildBudget::PER_SECOND * 3 / 2);
}

#[test]
fn the_loss_of_a_spine_starts_no_storm() {
    lose_a_spine(100);
}

#[test]
#[ignore = "takes 15 s; the same story with 100 connections always runs"]
fn the_loss_of_a_spine_starts_no_storm_among_1000_connections() {
    lose_a_spine(1000);
}

fn silence_each_path<M: Model>(report: &mut Report, name: &str, limits: [Nanos; 2]) {
    let faults = [
        Fault::Silent,
        Fault::LosesAcknowledgements,
        Fault::LosesTowards(SENDER),
        Fault::LosesTowards(RECEIVER),
    ];
    let (mut stall, mut comeback) = (0, 0);
    for (index, fault) in (0..8).zip(faults.into_iter().flat_map(|fault| [fault; 2])) {
        let mut load = Load::new(&[240.0; 4], SIZES[index / 2 % 2]);
        load.fabric.burst = 128 << 10;
        if M::COPIES {
            load.fabric.retry_time = 200 * MILLISECOND;
        }
        // The first carries the credits.
        let (mut flood, path) = (load.start::<M>(), index % 2);
        flood.rate((50 + 7 * index as Nanos) * MILLISECOND);
        flood.change_path(path, |path| path.fault = fault);
        flood.rate((600 + 370 * index as Nanos) * MILLISECOND);
        flood.change_path(path, |path| path.fault = Fault::None);
        let window = 50 * MILLISECOND;
        let windows = (1..200).find(|_| flood.lane_rates(window)[0][path] >= 0.9 * 240.0);
        comeback = comeback.max(windows.unwrap_or(200) * window);
        stall = stall.max(flood.longest_stall());
    }
    report.line(
        stall <= limits[0] && comeback <= limits[1],
        format!(
            "a dead path, {name}: longest stall {} ms, back to its share after at most {} ms",
            stall / MILLISECOND,
            comeback / MILLISECOND
        ),
    );
}

#[test]
fn a_dead_path_stalls_briefly_and_comes_back() {
    let mut report = Report::default();
    silence_each_path::<QueuePairs>(&mut report, "verbs", [100 * MILLISECOND, 2 * SECOND]);
    silence_each_path::<Streams>(&mut report, "TCP", [500 * MILLISECOND, 5 * SECOND]);
    report.finish();
}

#[test]
fn a_port_event_shortens_the_stall() {
    let mut report = Report::default();
    for (path, size) in [(0, SIZES[0]), (0, SIZES[1]), (1, SIZES[0]), (1, SIZES[1])] {
        let mut flood = Load::new(&[240.0; 4], size).start::<QueuePairs>();
        flood.rate(100 * MILLISECOND);
        flood.change_path(path, |path| path.fault = Fault::Silent);
        for side in [SENDER, RECEIVER] {
            let (connection, mut world) = (0, flood.simulation.world.borrow_mut());
            world.node(Place { connection, side }).port_changes += 1;
            world.stir_monitor(Place { connection, side });
        }
        flood.rate(200 * MILLISECOND);
        let stall = flood.longest_stall() as f64 / 1e6;
        let line = format!(
            "a port event on path {path}, {} KiB: longest stall {stall:.1} ms",
            size >> 10
        );
        report.line(stall <= 20.0, line);
    }
    report.finish();
}

#[test]
fn the_only_port_comes_back_after_an_outage() {
    let mut report = Report::default();
    for seconds in [5, 30, 120] {
        let mut flood = Load::new(&[240.0], 512 << 10).start::<QueuePairs>();
        for (fault, duration) in [(Fault::None, 1), (Fault::Silent, seconds), (Fault::None, 3)] {
            flood.change_path(0, |path| path.fault = fault);
            flood
                .simulation
                .world
                .borrow_mut()
                .set_socket_cut(0, fault != Fault::None);
            flood.rate(duration * SECOND);
        }
        let share = flood.rate(SECOND) / 2.4;
        let line = format!("3 s after an outage of {seconds} s: {share:.1}% of the path");
        report.line(share >= 90.0, line);
    }
    report.finish();
}

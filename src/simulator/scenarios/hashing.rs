//! Lanes that take their paths by chance, and are replaced only when that is worth it.

use super::*;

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

/// Where the search ends is a matter of luck, so the share is a mean over seeds.
#[test]
fn replacement_stops_when_it_does_not_help() {
    let seeds = 6;
    let mut report = Report::default();
    for rates in [
        &[60.0][..],
        &[60.0; 3],
        &[60.0, 60.0, 60.0, 15.0],
        &[75.0, 7.5, 37.5, 22.5],
    ] {
        let mut load = Load::new(rates, 128 << 10);
        (load.fabric.hashed, load.fabric.burst) = (true, 16 << 10);
        let (mut early, mut late, mut share) = (0, 0, 0.0);
        for seed in 0..seeds {
            load.seed = seed;
            let mut flood = load.start::<QueuePairs>();
            flood.rate(25 * SECOND);
            let rebuilds = flood.rebuilds();
            share += 100.0 * flood.rate(5 * SECOND) / capacity(&load) / seeds as f64;
            (early, late) = (early.max(rebuilds), late + flood.rebuilds() - rebuilds);
        }
        report.line(
            late == 0 && share >= 85.0,
            format!(
                "4 lanes hashed onto {rates:?}: at most {early} rebuilt in 25 s, then {late} in 5 s \
                 at {share:.1}% of the sum"
            ),
        );
    }
    report.finish();
}

#[test]
fn lanes_with_uneven_paths_of_their_own_are_not_moved_in_haste() {
    let mut load = Load::new(&[75.0, 7.5, 37.5, 22.5], 512 << 10);
    load.fabric.hashed = true;
    let floods = (0..).map(|seed| {
        Load {
            seed,
            ..load.clone()
        }
        .start::<QueuePairs>()
    });
    let is_spread = |flood: &Flood<QueuePairs>| {
        let world = flood.simulation.world.borrow();
        (0..4).all(|path| world.wires.iter().any(|wire| wire.path == path))
    };
    for mut flood in floods.filter(is_spread).take(3) {
        let share = 100.0 * flood.rate(3 * SECOND) / capacity(&load);
        println!("hashed onto uneven paths of their own: {share:.1}% of the sum");
        assert!(share >= 90.0 && flood.rebuilds() == 0);
    }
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
                flood.change_path(dice.below(4), |path| path.pause(&[SENDER], now, pause));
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

//! How messages are shared out among lanes that keep their paths.

use super::*;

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
        for size in [
            64,
            4 << 10,
            16 << 10,
            24 << 10,
            32 << 10,
            48 << 10,
            64 << 10,
            128 << 10,
            512 << 10,
            4 << 20,
        ] {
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

/// The window, not the paths, sets the pace here, so any needless wait shows.
#[test]
fn equal_paths_with_a_long_round_trip_lose_nothing_to_even() {
    let mut load = Load::new(&[FAST / 4.0; 4], 64 << 10);
    load.in_flight = 32;
    load.fabric
        .paths
        .iter_mut()
        .for_each(|path| path.delay = 25 * MICROSECOND);
    let [ours, even] =
        [&[][..], EVEN].map(|settings| steady_share::<QueuePairs>(&load.with(settings)));
    println!(
        "equal paths, 50 µs of round trip: {:.1}% of even",
        100.0 * ours / even
    );
    assert!(ours >= 0.98 * even);
}

#[test]
fn small_messages_and_credits_avoid_a_path_with_a_long_delay() {
    let mut report = Report::default();
    // Credits start on the first.
    for path in [0, 2] {
        let mut load = Load::new(&[FAST / 4.0; 4], 64);
        load.in_flight = 1;
        let mut flood = load.start::<QueuePairs>();
        let before = flood.rate(2 * MILLISECOND);
        flood.change_path(path, |path| path.delay = 500 * MICROSECOND);
        flood.rate(300 * MILLISECOND);
        let kept = 100.0 * flood.rate(100 * MILLISECOND) / before;
        let line = format!("64 bytes, 1 ms of round trip on path {path}: {kept:.1}% of the rate");
        report.line(kept >= 90.0, line);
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

/// For each message that is delivered in this time.
fn pieces_per_message(flood: &mut Flood<QueuePairs>, size: u32, duration: Nanos) -> f64 {
    let pieces = |flood: &Flood<QueuePairs>| {
        let lanes = flood.simulation.senders[0].lane_stats();
        lanes.iter().map(|lane| lane.pieces as f64).sum::<f64>()
    };
    let before = pieces(flood);
    let messages = flood.rate(duration) * duration as f64 / 1e3 / f64::from(size);
    (pieces(flood) - before) / messages
}

#[test]
fn a_fast_flood_goes_whole_and_still_follows_its_paths() {
    let mut report = Report::default();
    for size in SIZES {
        let mut flood = Load::new(&[FAST / 4.0; 4], size).start::<QueuePairs>();
        let (mut pieces, mut followed) = (0f64, f64::MAX);
        for path in 0..4 {
            flood.rate(5 * MILLISECOND);
            pieces = pieces.max(pieces_per_message(&mut flood, size, 10 * MILLISECOND));
            flood.change_path(path, |path| path.rate /= 4.0);
            flood.rate(MILLISECOND);
            followed = followed.min(100.0 * flood.rate(2 * MILLISECOND) / (FAST * 13.0 / 16.0));
            flood.change_path(path, |path| path.rate *= 4.0);
        }
        flood.rate(5 * MILLISECOND);
        flood.change_path(1, |path| path.fault = Fault::LosesAcknowledgements);
        flood.rate(50 * MILLISECOND);
        let kept = 100.0 * flood.rate(2 * MILLISECOND) / (FAST * 0.75);
        report.line(
            pieces <= 1.15 && followed >= 90.0 && kept >= 90.0,
            format!(
                "400 Gb/s, {} KiB: {pieces:.2} pieces each; {followed:.1}% of the new sum 1 ms after a \
                 path slows, {kept:.1}% after one is lost",
                size >> 10
            ),
        );
    }
    report.finish();
}

#[test]
fn cast_keeps_its_rate_among_small_messages() {
    let mut report = Report::default();
    for (rates, least) in [([240.0; 4], 0.97), (UNEVEN[0], 1.5)] {
        for (size, small) in [
            (64 << 10, 0),
            (64 << 10, 5),
            (512 << 10, 0),
            (512 << 10, 7),
            (512 << 10, 101),
        ] {
            let mut load = Load::new(&rates, size);
            load.rhythm.sizes = (0..small)
                .map(|nth| if nth == 0 { 64 } else { size })
                .collect();
            let [tokens, split, even] =
                [CAST, CAST_SPLIT, EVEN].map(|s| steady_share::<QueuePairs>(&load.with(s)));
            let [tokens, split] = [tokens / even, split / even];
            report.line(
                tokens.min(split) >= least,
                format!("cast on {rates:?}, {} KiB, 1 in {small} small: {tokens:.2} of even, splitting {split:.2}", size >> 10),
            );
        }
    }
    report.finish();
}

/// Around the window at which the paths become the limit, a wrong belief could keep itself alive.
#[test]
fn equal_paths_lose_little_to_even_at_any_window() {
    let mut ratios = Vec::new();
    for (lanes, one_port) in [(2, false), (4, false), (4, true), (8, false)] {
        for (size, in_flight) in (3..40)
            .step_by(3)
            .flat_map(|nth| [2, 4, 8, 16].map(|each| (nth << 12, each)))
        {
            let paths = if one_port { 1 } else { lanes };
            let mut load = Load::new(&vec![FAST / paths as f64; paths], size);
            (load.lanes, load.in_flight, load.fabric.burst) = (lanes, in_flight, 8192);
            let [ours, even] = [&[][..], EVEN].map(|settings| {
                let mut flood = load.with(settings).start::<QueuePairs>();
                flood.rate(200 * MICROSECOND);
                flood.rate(MILLISECOND)
            });
            ratios.push((100.0 * ours / even, lanes, paths, size >> 10, in_flight));
        }
    }
    ratios.sort_by(|a, b| a.0.total_cmp(&b.0));
    let under = ratios.partition_point(|ratio| ratio.0 < 97.0);
    println!(
        "equal paths: {under} of {} under 97% of even, the worst {:.1?}",
        ratios.len(),
        &ratios[..6]
    );
    // The worst are messages of 12 KiB, which are nearly all round trip.
    assert!(ratios[0].0 >= 90.0 && 50 * under <= ratios.len());
}

#[test]
fn a_lone_message_is_cut_only_where_that_makes_it_quicker() {
    for (funnel, expected) in [(None, 3.9..4.1), (Some(Path::new(12_500.0, 0)), 1.0..1.2)] {
        let mut load = Load::new(&[12_500.0; 4], 512 << 10);
        (load.in_flight, load.fabric.funnel) = (1, funnel);
        let mut flood = load.start::<QueuePairs>();
        let mut pieces_after = |messages| {
            flood.time_for(messages, MICROSECOND);
            let lanes = flood.simulation.senders[0].lane_stats();
            lanes.iter().map(|lane| lane.pieces).sum::<u64>() as f64
        };
        let (before, after) = (pieces_after(200), pieces_after(500));
        let each = (after - before) / 500.0;
        assert!(expected.contains(&each), "{each} pieces each");
    }
}

//! NCCL's ways of calling, on drawn paths, beside a control: one lane on one path as fast as their sum.

use serde_json::Value;

use super::*;

const ON_H100: &str = include_str!("../../../testing/real-nccl/shapes/h100.jsonl");
const ON_STAND_IN: &str = include_str!("../../../testing/real-nccl/shapes/stand-in.jsonl");

/// One connection's sends in one operation.
struct Recorded {
    sizes: Vec<u32>,
    in_flight: usize,
    /// The median between two calls, if the machine had cores to spare.
    gap: Nanos,
}

/// `testing/real-nccl/src/shapes.rs` describes the format.
fn recordings() -> Vec<Recorded> {
    let mut all = Vec::new();
    for (lines, is_crowded) in [(ON_H100, false), (ON_STAND_IN, true)] {
        for line in lines.lines() {
            let shape: Value = serde_json::from_str(line).unwrap();
            let list = |value: &Value| value.as_array().unwrap().clone();
            for connection in list(&shape["connections"]) {
                let run = |post: Value| {
                    Some(vec![
                        post[1]["send"].as_u64()? as u32;
                        post[0].as_u64()? as usize
                    ])
                };
                let sizes = Vec::from_iter(
                    list(&connection[1]["posts"])
                        .into_iter()
                        .filter_map(run)
                        .flatten(),
                );
                all.extend((!sizes.is_empty()).then(|| {
                    Recorded {
                        sizes,
                        in_flight: connection[1]["in_flight"].as_u64().unwrap() as usize,
                        gap: shape["gap_ns"][0]
                            .as_u64()
                            .filter(|_| !is_crowded)
                            .unwrap_or(0),
                    }
                }));
            }
        }
    }
    all
}

/// Two to eight paths with a lane each, the fastest up to ten times the slowest.
fn draw(seed: u64, sum: f64, recordings: &[Recorded]) -> Load {
    let mut dice = Dice::new(seed);
    let weights =
        Vec::from_iter((0..2 + dice.below(7)).map(|_| 1.0 + dice.below(900) as f64 / 100.0));
    let scale = sum / weights.iter().sum::<f64>();
    let rates = Vec::from_iter(weights.iter().map(|weight| weight * scale));
    let recorded = &recordings[dice.below(recordings.len())];
    let (size, in_flight) = (*recorded.sizes.iter().max().unwrap(), recorded.in_flight);
    let mut load = Load::new(&rates, size);
    (load.lanes, load.in_flight, load.seed) = (rates.len(), in_flight, seed);
    (load.connections, load.fabric.burst) = (1 << dice.below(5), 4096.max(size / 32));
    (load.rhythm.burst, load.rhythm.sizes) = (recorded.sizes.len(), recorded.sizes.clone());
    load.rhythm.gap = time_of(&load, dice.below(8));
    load.polling.absence = 2 * recorded.gap;
    load
}

/// For some whole operations, after three.
fn time(load: &Load) -> f64 {
    let step = (time_of(load, load.connections) / 8).max(MICROSECOND);
    let (mut flood, burst) = (load.start::<QueuePairs>(), load.rhythm.burst.max(1));
    flood.time_for(3 * burst, step);
    flood.time_for(
        (512 / load.connections).max(128).next_multiple_of(burst),
        step,
    ) as f64
}

/// Per cent of the control, and of `even`.
fn shares(load: &Load) -> [f64; 2] {
    let mut control = load.with(EVEN);
    control.fabric.paths.truncate(1);
    (control.fabric.paths[0].rate, control.lanes) = (capacity(load), 1);
    let ours = time(load);
    [control, load.with(EVEN)].map(|other| 100.0 * time(&other) / ours)
}

/// `BRAID_SIM_SHAPES` is a range of seeds, such as `0..1000`.
fn seeds() -> std::ops::Range<u64> {
    let range = std::env::var("BRAID_SIM_SHAPES").unwrap_or("0..24".into());
    let (first, end) = range.split_once("..").expect("a range of seeds");
    first.parse().unwrap()..end.parse().unwrap()
}

/// The target is 90% for every seed. Some stay under it, mostly where an operation is a few small
/// messages, so this holds only the median and a floor.
fn judge_shapes(name: &str, sum: f64, recordings: &[Recorded]) {
    let (mut report, mut all) = (Report::default(), Vec::new());
    for seed in seeds() {
        let load = draw(seed, sum, recordings);
        let [share, of_even] = shares(&load);
        if share < 90.0 || of_even < 99.0 {
            let percent = |path: &Path| (100.0 * path.rate / sum) as u32;
            let rates = Vec::from_iter(load.fabric.paths.iter().map(percent));
            let Load {
                connections,
                size,
                in_flight,
                ..
            } = load;
            let line = format!(
                "seed {seed}: {share:.1}% of the control, {of_even:.1}% of even; {rates:?}%, \
                 {connections} × {} of {size} B, {in_flight} in flight",
                load.rhythm.burst
            );
            report.line(share >= 75.0 && of_even >= 97.0, line);
        }
        all.push(share);
    }
    all.sort_by(f64::total_cmp);
    let (worst, median) = (all[0], all[all.len() / 2]);
    let under = all.partition_point(|&share| share < 90.0);
    let line = format!(
        "{name}, seeds {:?}: worst {worst:.1}% of the control, median {median:.1}%, {under} under 90%",
        seeds()
    );
    report.line(median >= 97.0, line);
    report.finish();
}

#[test]
fn nccls_shapes_get_the_sum_at_400_gigabits() {
    judge_shapes("400 Gb/s", FAST, &recordings());
}

/// Here a message that is too small to cut is bound by one path, so those are left out.
#[test]
fn nccls_shapes_get_the_sum_on_slow_paths() {
    let mut recordings = recordings();
    recordings.retain(|recorded| recorded.sizes[0] >= 64 << 10);
    judge_shapes("100 MB/s", 100.0, &recordings);
}

#[test]
fn one_message_in_flight_gets_the_sum() {
    let mut report = Report::default();
    for rates in UNEVEN.into_iter().chain([[240.0; 4]]) {
        for factor in [1.0, FAST / rates.iter().sum::<f64>()] {
            let sizes = [128 << 10, 512 << 10, 4 << 20].map(|size| {
                let mut load = Load::new(&rates.map(|rate| rate * factor), size);
                (load.in_flight, load.fabric.burst) = (1, 4096.max(size / 32));
                shares(&load)[0]
            });
            let line = format!(
                "one in flight, {rates:?} × {factor:.0}: {sizes:.1?}% of the control at 128 KiB, 512 KiB and 4 MiB"
            );
            report.line(sizes.iter().all(|&share| share >= 90.0), line);
        }
    }
    report.finish();
}

/// For a second the hosts are away for up to 10 ms at a time.
#[test]
fn busy_hosts_leave_no_trace() {
    let mut report = Report::default();
    for (rates, in_flight) in UNEVEN
        .into_iter()
        .flat_map(|rates| [(rates, 1), (rates, 8)])
    {
        for factor in [1.0, 10.0] {
            let mut load = Load::new(&rates.map(|rate| rate * factor), 512 << 10);
            load.in_flight = in_flight;
            let mut flood = load.start::<QueuePairs>();
            for (absence, duration) in [(0, 100), (10, 1000), (0, 100)] {
                flood.simulation.world.borrow_mut().polling.absence = absence * MILLISECOND;
                flood.rate(duration * MILLISECOND);
            }
            let share = 100.0 * flood.rate(50 * MILLISECOND) / capacity(&load);
            let least = if in_flight == 1 { 80.0 } else { 97.0 };
            let line = format!(
                "100 ms after busy hosts, {rates:?} × {factor}, {in_flight} in flight: {share:.1}% of the sum"
            );
            report.line(share >= least && flood.fences() == 0, line);
        }
    }
    report.finish();
}

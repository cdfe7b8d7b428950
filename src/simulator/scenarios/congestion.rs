//! Slow is not dead: no lane that delivers is fenced, and nothing stalls for longer than under `even`.

use super::*;

/// `trouble` lasts for a second, and is called again at its end with `false`.
fn weather<M: Model>(report: &mut Report, name: &str, trouble: impl Fn(&mut Flood<M>, bool)) {
    for (rate, connections) in [(60.0, 1), (60.0, 16), (1250.0, 4)] {
        let mut load = Load::new(&[rate; 4], 512 << 10);
        (load.connections, load.fabric.burst) = (connections, (rate * 50.0) as u32 / 128 * 128);
        let [(stall, fences), (even, _)] = [&[][..], LIKE_NCCL].map(|settings| {
            let mut flood = load.with(settings).start::<M>();
            flood.rate(time_of(&load, 40 * connections));
            for is_on in [true, false] {
                trouble(&mut flood, is_on);
                flood.rate(SECOND);
            }
            (flood.longest_stall() / MILLISECOND, flood.fences())
        });
        report.line(
            fences == 0 && 10 * stall <= 11 * even,
            format!("{name}, {connections} on 4 × {rate} MB/s: {fences} fenced, longest stall {stall} ms, even {even} ms"),
        );
    }
}

const LIKE_NCCL: &[(&str, &str)] = &[EVEN[0], ("NCCL_BRAID_FAILOVER", "0")];

fn slow_down<M: Model>(flood: &mut Flood<M>, paths: std::ops::Range<usize>, is_on: bool) {
    let factor = if is_on { 1.0 / 40.0 } else { 40.0 };
    paths.for_each(|path| flood.change_path(path, |path| path.rate *= factor));
}

fn pause_all<M: Model>(flood: &mut Flood<M>, is_on: bool) {
    let now = flood.simulation.now();
    for path in (0..4).filter(|_| is_on) {
        flood.change_path(path, |path| {
            path.pause(&[SENDER, RECEIVER], now, 500 * MILLISECOND)
        });
    }
}

/// One lane has been waiting for a while when the pause begins.
fn pause_one_first<M: Model>(flood: &mut Flood<M>, is_on: bool) {
    let now = flood.simulation.now();
    if is_on {
        flood.change_path(1, |path| {
            path.pause(&[SENDER, RECEIVER], now, 15 * MILLISECOND)
        });
        flood.rate(15 * MILLISECOND);
        pause_all(flood, is_on);
    }
}

fn all_weathers<M: Model>() {
    let report = &mut Report::default();
    weather::<M>(report, "the credits' path at a fortieth", |flood, is_on| {
        slow_down(flood, 0..1, is_on)
    });
    weather::<M>(report, "another path at a fortieth", |flood, is_on| {
        slow_down(flood, 2..3, is_on)
    });
    weather::<M>(report, "all paths at a fortieth", |flood, is_on| {
        slow_down(flood, 0..4, is_on)
    });
    weather::<M>(report, "all paths paused for 500 ms", pause_all);
    weather::<M>(report, "the same, one a little sooner", pause_one_first);
    weather::<M>(
        report,
        "one lane throttled to a fortieth",
        |flood, is_on| {
            let share = flood.simulation.world.borrow().fabric.paths[1].rate
                / flood.simulation.senders.len() as f64;
            flood.throttle(1, is_on.then_some(share / 40.0));
        },
    );
    std::mem::take(report).finish();
}

#[test]
fn queue_pairs_that_deliver_are_not_fenced() {
    all_weathers::<QueuePairs>();
}

#[test]
fn streams_that_deliver_are_not_fenced() {
    all_weathers::<Streams>();
}

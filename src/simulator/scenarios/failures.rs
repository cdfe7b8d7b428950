//! How long a dead path holds a connection up.

use super::*;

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
        if M::IS_STREAM {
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
            world.port_event(Place { connection, side });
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

#[test]
fn a_dead_path_under_a_huge_message_is_left_as_soon() {
    let mut report = Report::default();
    for rate in [240.0, FAST / 4.0] {
        let mut load = Load::new(&[rate; 4], 1 << 30);
        (load.in_flight, load.fabric.burst) = (1, (rate * 50.0) as u32 / 128 * 128);
        let mut flood = load.start::<QueuePairs>();
        flood.rate(time_of(&load, 1) / 3);
        flood.change_path(1, |path| path.fault = Fault::Silent);
        let has_moved = |_: &u64| {
            flood.rate(MILLISECOND);
            flood.simulation.senders[0].lane_stats()[1].resent_bytes > 0
        };
        let took = (1..5000).find(has_moved).unwrap_or(5000);
        report.line(
            took <= 100,
            format!("1 GiB on 4 × {rate} MB/s: a dead path's bytes moved after {took} ms"),
        );
    }
    report.finish();
}

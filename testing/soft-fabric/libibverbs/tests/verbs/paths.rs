//! Rates, delays, sharing and placement.

use std::ptr::null_mut;
use std::time::{Duration, Instant};

use crate::rig::*;

#[test]
fn rate_and_delay_hold_and_can_change() {
    on_fabric(
        paths("100").with_delay(Duration::from_millis(10)),
        0,
        |fabric| {
            let device = Device::open(0);
            let ((a, _b), (c, _d)) = (device.pair(), device.pair());
            let memory = device.zeroes(1_000_000);
            let both_take = || {
                let start = Instant::now();
                [a, c]
                    .iter()
                    .for_each(|end| end.post(memory.aim(IBV_WR_RDMA_WRITE), &[memory.all]));
                assert_eq!((a.wait().status, c.wait().status), (0, 0));
                start.elapsed().as_millis()
            };
            assert!(both_take() >= 20 + 2 * 10);
            fabric.set_rate(0, Rate::megabytes_per_second(25.0));
            assert!(both_take() >= 80 + 2 * 10);
        },
    );
}

#[test]
fn a_small_write_does_not_wait_behind_a_large_one() {
    on_fabric(paths("0.1"), 0, |_| {
        let device = Device::open(0);
        let ((large, _b), (small, _d)) = (device.pair(), device.pair());
        // More than the test's patience at this rate.
        let memory = device.zeroes(10_000_000);
        large.post(memory.aim(IBV_WR_RDMA_WRITE), &[memory.all]);
        assert_eq!(
            small.run(memory.aim(IBV_WR_RDMA_WRITE), &[memory.part(0, 64)]),
            0
        );
        assert!(large.poll().is_none());
    });
}

#[test]
fn a_throttled_queue_pair_leaves_its_path_to_the_others() {
    on_fabric(paths("100"), 0, |fabric| {
        let device = Device::open(0);
        let ((throttled, _b), (free, _d)) = (device.pair(), device.pair());
        // More than the test's patience at this rate.
        let memory = device.zeroes(1_000_000);
        fabric.throttle(
            throttled.info(fabric).number,
            Rate::megabytes_per_second(0.001),
        );
        throttled.post(memory.aim(IBV_WR_RDMA_WRITE), &[memory.all]);
        assert_eq!(free.run(memory.aim(IBV_WR_RDMA_WRITE), &[memory.all]), 0);
        pause();
        assert!(throttled.info(fabric).bytes_sent < 100_000);
    });
}

#[test]
fn a_paused_port_holds_back_even_an_empty_write_and_loses_nothing() {
    on_fabric(paths("100"), 0, |fabric| {
        let device = Device::open(0);
        let ((a, _b), memory) = (device.pair(), device.zeroes(64));
        let start = Instant::now();
        fabric.pause_port(0, Duration::from_millis(100));
        assert_eq!(a.run(memory.aim(IBV_WR_RDMA_WRITE), &[]), 0);
        assert!(start.elapsed().as_millis() >= 100);
    });
}

#[test]
fn a_path_is_full_duplex() {
    on_fabric(paths("0.0001"), 0, |fabric| {
        let device = Device::open(0);
        let ((a, b), memory) = (device.pair(), device.zeroes(4096));
        // This books one direction for longer than the test's patience.
        a.post(memory.aim(IBV_WR_RDMA_WRITE), &[memory.all]);
        fabric.set_rate(0, Rate::megabytes_per_second(100.0));
        assert_eq!(b.run(memory.aim(IBV_WR_RDMA_WRITE), &[memory.all]), 0);
        assert!(a.poll().is_none());
    });
}

#[test]
fn the_fabric_moves_while_nobody_polls() {
    on_fabric(
        paths("200").with_delay(Duration::from_millis(1)),
        0,
        |fabric| {
            let device = Device::open(0);
            let ((a, _b), memory) = (device.pair(), device.zeroes(1_000_000));
            for round in 1..=3 {
                pause();
                a.post(memory.aim(IBV_WR_RDMA_WRITE), &[memory.all]);
                until(|| (fabric.counters().paths[0].messages == round).then_some(()));
            }
        },
    );
}

#[test]
fn pairs_spread_and_a_replacement_takes_the_free_path() {
    on_fabric(paths("1,1,1,1"), 0, |fabric| {
        let device = Device::open(0);
        let path_of = |(a, b): (End, End)| {
            assert_eq!(a.info(fabric).path, b.info(fabric).path);
            a.info(fabric).path.unwrap()
        };
        let lanes = [(); 4].map(|()| (device.end(), device.end()));
        lanes.iter().for_each(|&(a, b)| b.connect_with(a, |_| {}));
        lanes
            .iter()
            .rev()
            .for_each(|&(a, b)| a.connect_with(b, |_| {}));
        assert_eq!(lanes.map(path_of), [0, 1, 2, 3]);
        lanes[2].0.enter(IBV_QPS_ERR);
        assert_eq!(path_of(device.pair()), 2);
        assert_eq!(ibv_destroy_qp(lanes[3].1.qp), 0);
        assert_eq!([device.pair(), device.pair()].map(path_of), [3, 0]);
    });
}

#[test]
fn connections_that_are_made_at_once_each_get_every_path() {
    on_fabric(paths("1,1"), 0, |fabric| {
        let device = Device::open(0);
        let queues = [device.cq(1), device.cq(1)];
        let placed = [0, 1, 0, 1].map(|connection| {
            let end = device.end_with(queues[connection], null_mut(), CAP);
            end.connect_with(device.end(), |_| {});
            end.info(fabric).path.unwrap()
        });
        assert_eq!(placed, [0, 1, 1, 0]);
    });
}

#[test]
fn hashing_follows_the_flow_label_and_repeats() {
    let placement = Placement::Hash { seed: 1 };
    on_fabric(
        Config {
            placement,
            ..roce("1,1,1,1")
        },
        0,
        |fabric| {
            let device = Device::open(0);
            let [a, b] = [(); 2].map(|()| device.end_with(device.cq(1), null_mut(), CAP));
            let place = |label| {
                [a, b].iter().for_each(|end| end.enter(IBV_QPS_RESET));
                a.connect_with(b, |attributes| attributes.ah_attr.grh.flow_label = label);
                b.connect_with(a, |_| {});
                assert_eq!(a.info(fabric).path, b.info(fabric).path);
                a.info(fabric).path.unwrap()
            };
            let placed: Vec<_> = (0..400).map(place).collect();
            assert_eq!(placed, (0..400).map(place).collect::<Vec<_>>());
            for path in 0..4 {
                assert!(placed.iter().filter(|&&found| found == path).count() > 70);
            }
        },
    );
}

//! Each fault that a test can inject.

use std::ptr::null_mut;
use std::time::{Duration, Instant};

use crate::rig::*;

#[test]
fn a_silent_path_uses_up_the_retries() {
    on_fabric(Config::default(), 0, |fabric| {
        let device = Device::open(0);
        let (a, _b) = device.pair_with(impatient);
        let (source, target) = (device.pattern(8), device.zeroes(8));
        fabric.set_fault(0, Fault::Silent);
        let start = Instant::now();
        (0..2).for_each(|_| a.post(target.aim(IBV_WR_RDMA_WRITE), &[source.all]));
        assert_eq!(
            [a.wait().status, a.wait().status],
            [IBV_WC_RETRY_EXC_ERR, IBV_WC_WR_FLUSH_ERR]
        );
        assert!(start.elapsed() >= Duration::from_nanos(4 * (4096 << 8)));
        assert!(target.holds_only(0));
        assert_eq!(fabric.counters().retransmissions, 4);
    });
}

#[test]
fn a_write_cut_short_resumes_when_the_path_heals() {
    on_fabric(Config::default(), 0, |fabric| {
        let device = Device::open(0);
        let (a, b) = device.pair();
        let (source, target) = (device.pattern(600_000), device.zeroes(600_000));
        fabric.cut_next_write(0, 300_001);
        assert_eq!(
            a.run(
                device.zeroes(300_001).aim(IBV_WR_RDMA_WRITE),
                &[source.part(0, 300_001)]
            ),
            0
        );
        b.receive(0, &[]);
        a.post(target.aim(IBV_WR_RDMA_WRITE_WITH_IMM), &[source.all]);
        pause();
        assert_eq!(
            target.bytes().iter().position(|&byte| byte == 0),
            Some(300_001)
        );
        assert!(a.poll().is_none() && b.poll().is_none());
        fabric.set_fault(0, Fault::None);
        assert_eq!((a.wait().status, b.wait().byte_len), (0, 600_000));
        assert!(target.bytes() == source.bytes());
    });
}

#[test]
fn with_lost_acknowledgements_data_lands_once() {
    on_fabric(Config::default(), 0, |fabric| {
        let device = Device::open(0);
        let (source, target) = (device.pattern(8), device.zeroes(8));
        for heals in [true, false] {
            let (a, b) = device.pair_with(|attributes| {
                if !heals {
                    impatient(attributes)
                }
            });
            (0..3).for_each(|wr_id| b.receive(wr_id, &[]));
            fabric.set_fault(0, Fault::LoseAcks);
            a.post(
                ibv_send_wr {
                    wr_id: 1,
                    ..target.aim(IBV_WR_RDMA_WRITE_WITH_IMM)
                },
                &[source.all],
            );
            assert_eq!((b.wait().wr_id, target.bytes()), (0, source.bytes()));
            target.fill(0);
            if heals {
                a.post(request(IBV_WR_SEND), &[]);
                assert_eq!(b.wait().wr_id, 1);
                assert!(a.poll().is_none());
                fabric.set_fault(0, Fault::None);
            }
            let done = a.wait();
            assert_eq!(
                (done.wr_id, done.status),
                (1, if heals { 0 } else { IBV_WC_RETRY_EXC_ERR })
            );
            assert!(target.holds_only(0) && b.poll().is_none());
        }
    });
}

#[test]
fn what_is_on_the_wire_lands_until_the_flush() {
    let config = Config {
        flush_delay: Duration::from_millis(400),
        ..Config::default()
    };
    on_fabric(config.with_delay(Duration::from_millis(250)), 0, |fabric| {
        let device = Device::open(0);
        let source = device.pattern(8);
        for lands in [true, false] {
            let ((a, _b), target) = (device.pair(), device.zeroes(8));
            a.post(target.aim(IBV_WR_RDMA_WRITE), &[source.all]);
            a.enter(IBV_QPS_ERR);
            assert_eq!(
                (a.wait().status, target.holds_only(0)),
                (IBV_WC_WR_FLUSH_ERR, !lands)
            );
            fabric.set_delay(0, 2 * PATIENCE);
            fabric.set_flush_delay(Duration::ZERO);
        }
    });
}

#[test]
fn a_port_goes_down_and_comes_back() {
    on_fabric(
        Config {
            devices: 2,
            ..Config::default()
        },
        0,
        |fabric| {
            let (near, far) = (Device::open(0), Device::open(1));
            let (a, local) = (near.end(), near.pair().0);
            a.join(far.end());
            fabric.set_port_up(1, false);
            assert_eq!(
                (far.event(), far.port().state),
                (IBV_EVENT_PORT_ERR, IBV_PORT_DOWN)
            );
            assert!(!is_readable(read(near.context).async_fd, Duration::ZERO));
            a.post(request(IBV_WR_RDMA_WRITE), &[]);
            assert_eq!(local.run(request(IBV_WR_RDMA_WRITE), &[]), 0);
            assert!(a.poll().is_none());
            fabric.set_port_up(1, true);
            assert_eq!(
                (far.event(), far.port().state, a.wait().status),
                (IBV_EVENT_PORT_ACTIVE, IBV_PORT_ACTIVE, 0)
            );
        },
    );
}

#[test]
fn a_gid_that_moves_needs_a_new_queue_pair() {
    on_fabric(roce("unlimited"), 0, |fabric| {
        let device = Device::open(0);
        let (old, _b) = device.pair_with(impatient);
        let address = device.address();
        fabric.set_gid(0, 6, fabric.gid(0, 3));
        fabric.set_gid(0, 3, None);
        assert_eq!([device.event(), device.event()], [IBV_EVENT_GID_CHANGE; 2]);
        assert_eq!(
            old.run(request(IBV_WR_RDMA_WRITE), &[]),
            IBV_WC_RETRY_EXC_ERR
        );
        let (new, _b) = device.pair_with(|attributes| {
            attributes.ah_attr.grh = ibv_global_route {
                sgid_index: 6,
                ..address.grh
            };
        });
        assert_eq!(new.run(request(IBV_WR_RDMA_WRITE), &[]), 0);
    });
}

#[test]
fn small_limits_are_reported_and_kept() {
    let limits = Limits {
        max_qp: 1,
        max_qp_wr: 16,
        max_cqe: 8,
        max_srq: 0,
        max_inline_data: 0,
        ..Limits::default()
    };
    on_fabric(
        Config {
            limits,
            ..Config::default()
        },
        0,
        |_| {
            let device = Device::open(0);
            let mut reported = ibv_device_attr::default();
            assert_eq!(ibv_query_device(device.context, &mut reported), 0);
            assert_eq!(
                (
                    reported.max_qp,
                    reported.max_qp_wr,
                    reported.max_cqe,
                    reported.max_srq
                ),
                (1, 16, 8, 0)
            );
            assert_eq!(device.cq(9).is_null().then(errno), Some(libc::EINVAL));
            assert_eq!(device.srq(1).is_null().then(errno), Some(libc::EOPNOTSUPP));
            let cq = device.cq(8);
            let fits = ibv_qp_cap {
                max_inline_data: 0,
                ..CAP
            };
            let refusals = [
                CAP,
                ibv_qp_cap {
                    max_send_wr: 17,
                    ..fits
                },
                fits,
                fits,
            ]
            .map(|cap| {
                device
                    .end_with(cq, null_mut(), cap)
                    .qp
                    .is_null()
                    .then(errno)
            });
            assert_eq!(
                refusals,
                [
                    Some(libc::EINVAL),
                    Some(libc::EINVAL),
                    None,
                    Some(libc::ENOMEM)
                ]
            );
        },
    );
}

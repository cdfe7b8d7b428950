//! What a NIC refuses or punishes.

use std::ptr::null_mut;
use std::time::{Duration, Instant};

use libc::{EBUSY, EINVAL, ENOMEM};

use crate::rig::*;

#[test]
fn remote_keys_bounds_and_rights_are_checked() {
    on_fabric(Config::default(), 0, |_| {
        let device = Device::open(0);
        let (source, target) = (device.pattern(8), device.zeroes(8));
        let write = target.aim(IBV_WR_RDMA_WRITE);
        let (read_only, write_only) = (
            device.memory(&[0; 8], IBV_ACCESS_REMOTE_READ),
            device.memory(&[0; 8], 3),
        );
        let elsewhere = Device {
            pd: ibv_alloc_pd(device.context),
            ..device
        }
        .zeroes(8);
        let stale = device.zeroes(8);
        assert_eq!(ibv_dereg_mr(stale.mr), 0);
        let cases = [
            (
                ibv_send_wr {
                    rkey: target.all.lkey,
                    ..write
                },
                ALL_RIGHTS,
            ),
            (
                ibv_send_wr {
                    remote_addr: write.remote_addr + 1,
                    ..write
                },
                ALL_RIGHTS,
            ),
            (
                ibv_send_wr {
                    remote_addr: write.remote_addr - 1,
                    ..write
                },
                ALL_RIGHTS,
            ),
            (read_only.aim(IBV_WR_RDMA_WRITE), ALL_RIGHTS),
            (write_only.aim(IBV_WR_RDMA_READ), ALL_RIGHTS),
            (elsewhere.aim(IBV_WR_RDMA_WRITE), ALL_RIGHTS),
            (stale.aim(IBV_WR_RDMA_WRITE), ALL_RIGHTS),
            (write, IBV_ACCESS_REMOTE_READ),
        ];
        for (case, (request, granted)) in cases.into_iter().enumerate() {
            let (a, b) = device.pair_with(|attributes| attributes.qp_access_flags = granted);
            assert_eq!(
                a.run(request, &[source.all]),
                IBV_WC_REM_ACCESS_ERR,
                "case {case}"
            );
            assert_eq!(device.event(), IBV_EVENT_QP_ACCESS_ERR);
            assert_eq!([a.query().qp_state, b.query().qp_state], [IBV_QPS_ERR; 2]);
        }
        assert!(
            [target, read_only, elsewhere, stale]
                .iter()
                .all(|memory| memory.holds_only(0))
        );
    });
}

#[test]
fn local_keys_bounds_and_rights_are_checked() {
    on_fabric(Config::default(), 0, |_| {
        let device = Device::open(0);
        let (constant, target) = (device.memory(&[1; 8], 0), device.zeroes(16));
        let cases = [
            (
                IBV_WR_RDMA_WRITE,
                ibv_sge {
                    lkey: constant.rkey,
                    ..constant.all
                },
            ),
            (IBV_WR_RDMA_WRITE, constant.part(1, 8)),
            (IBV_WR_RDMA_READ, constant.all),
        ];
        for (opcode, sge) in cases {
            assert_eq!(
                device.pair().0.run(target.aim(opcode), &[sge]),
                IBV_WC_LOC_PROT_ERR
            );
        }
        let unfit = [
            (
                target.part(0, 4),
                IBV_WC_REM_INV_REQ_ERR,
                IBV_WC_LOC_LEN_ERR,
            ),
            (constant.all, IBV_WC_REM_OP_ERR, IBV_WC_LOC_PROT_ERR),
        ];
        for (buffer, at_sender, at_receiver) in unfit {
            let (a, b) = device.pair();
            b.receive(0, &[buffer]);
            assert_eq!(
                (
                    a.run(request(IBV_WR_SEND), &[constant.all]),
                    b.wait().status
                ),
                (at_sender, at_receiver)
            );
        }
        assert!(target.holds_only(0) && constant.holds_only(1));
    });
}

#[test]
fn registrations_need_real_memory_and_consistent_rights() {
    on_fabric(Config::default(), 1, |_| {
        static CONSTANT: [u8; 8] = [1; 8];
        let device = Device::open(0);
        let refusal = |address: *const u8, length, access| {
            ibv_reg_mr_iova2(device.pd, address as _, length, 0, access)
                .is_null()
                .then(errno)
        };
        assert_eq!(refusal(CONSTANT.as_ptr(), 8, 0), None);
        assert_eq!(refusal(CONSTANT.as_ptr(), 0, 0), Some(EINVAL));
        assert_eq!(
            refusal(CONSTANT.as_ptr(), 8, IBV_ACCESS_REMOTE_WRITE),
            Some(EINVAL)
        );
        assert_eq!(refusal(std::ptr::null(), 8, 0), Some(libc::EFAULT));
    });
}

#[test]
fn an_empty_write_needs_no_key_but_an_empty_sge_is_misuse() {
    on_fabric(Config::default(), 2, |_| {
        let device = Device::open(0);
        let (a, b) = device.pair();
        let empty = device.zeroes(8).part(0, 0);
        assert_eq!(a.run(request(IBV_WR_RDMA_WRITE), &[]), IBV_WC_SUCCESS);
        assert_eq!(
            a.run(request(IBV_WR_RDMA_WRITE), &[empty]),
            IBV_WC_LOC_PROT_ERR
        );
        b.receive(0, &[empty]);
    });
}

#[test]
fn only_a_polled_completion_frees_send_slots() {
    on_fabric(Config::default(), 2, |_| {
        let (a, _b) = Device::open(0).pair();
        let silent = ibv_send_wr {
            send_flags: 0,
            ..request(IBV_WR_RDMA_WRITE)
        };
        for index in 0..16 {
            a.post(
                if index == 2 {
                    request(IBV_WR_RDMA_WRITE)
                } else {
                    silent
                },
                &[],
            );
        }
        assert_eq!(a.try_post(silent, &[]), ENOMEM);
        assert!(a.poll().is_some() && a.poll().is_none());

        let mut chain = [silent; 5];
        let (first, mut bad) = (chain.as_mut_ptr(), null_mut());
        // SAFETY: the chain is live, and linked within its bounds.
        let result = unsafe {
            (0..4).for_each(|index| (*first.add(index)).next = first.add(index + 1));
            a.ops().post_send.unwrap()(a.qp, first, &mut bad)
        };
        assert_eq!((result, bad), (ENOMEM, first.wrapping_add(3)));
    });
}

#[test]
fn posts_beyond_what_was_asked_for_are_refused() {
    on_fabric(Config::default(), 7, |_| {
        let device = Device::open(0);
        let memory = device.zeroes(65);
        let write = memory.aim(IBV_WR_RDMA_WRITE);
        assert_eq!(
            (
                device.end().try_post(write, &[]),
                device.end().try_receive(0, &[])
            ),
            (EINVAL, EINVAL)
        );
        let (a, b) = device.pair_with(|attributes| attributes.max_rd_atomic = 0);
        assert_eq!(
            (
                a.try_post(write, &[memory.all; 3]),
                b.try_receive(0, &[memory.all; 3])
            ),
            (EINVAL, EINVAL)
        );
        assert_eq!(
            a.try_post(
                ibv_send_wr {
                    send_flags: IBV_SEND_INLINE,
                    ..write
                },
                &[memory.all]
            ),
            ENOMEM
        );
        assert_eq!(
            a.try_post(memory.aim(IBV_WR_RDMA_READ), &[memory.all]),
            EINVAL
        );
        (0..16).for_each(|wr_id| b.receive(wr_id, &[]));
        assert_eq!(a.run(request(IBV_WR_SEND), &[]), 0);
        assert_eq!(b.try_receive(16, &[]), ENOMEM);
        b.wait();
        b.receive(16, &[]);
    });
}

#[test]
fn a_completion_queue_overrun_is_fatal() {
    on_fabric(Config::default(), 1, |_| {
        let device = Device::open(0);
        let a = device.end_with(device.cq(2), null_mut(), CAP);
        a.join(device.end());
        (0..3).for_each(|_| a.post(request(IBV_WR_RDMA_WRITE), &[]));
        assert_eq!(
            [device.event(), device.event()],
            [IBV_EVENT_CQ_ERR, IBV_EVENT_QP_FATAL]
        );
        assert_eq!((a.try_poll().0, a.query().qp_state), (-1, IBV_QPS_ERR));
    });
}

#[test]
fn a_missing_receive_is_retried_as_often_as_asked() {
    on_fabric(Config::default(), 0, |fabric| {
        let device = Device::open(0);
        let (a, _b) = device
            .pair_with(|attributes| (attributes.rnr_retry, attributes.min_rnr_timer) = (2, 18));
        let start = Instant::now();
        assert_eq!(a.run(request(IBV_WR_SEND), &[]), IBV_WC_RNR_RETRY_EXC_ERR);
        assert!(start.elapsed() >= Duration::from_micros(2 * 5120));
        assert_eq!(fabric.counters().receiver_not_ready, 3);

        let (a, b) = device.pair();
        a.post(request(IBV_WR_RDMA_WRITE_WITH_IMM), &[]);
        until(|| (fabric.counters().receiver_not_ready > 20).then_some(()));
        b.receive(0, &[]);
        assert_eq!((a.wait().status, b.wait().status), (0, 0));
    });
}

#[test]
fn transitions_need_exactly_their_attributes() {
    on_fabric(roce("unlimited"), 3 + 6 + 5 + 3 + 4, |_| {
        let device = Device::open(0);
        let end = device.end();
        let good = attributes(end.number(), device.address());
        assert_eq!(end.modify(IBV_QPS_RTR, good, TO_RTR), EINVAL);
        assert_eq!(end.modify(IBV_QPS_ERR, good, IBV_QP_STATE), EINVAL);
        for (state, mask) in [
            (IBV_QPS_INIT, TO_INIT),
            (IBV_QPS_RTR, TO_RTR),
            (IBV_QPS_RTS, TO_RTS),
        ] {
            for bit in (1..32)
                .map(|shift| 1 << shift)
                .filter(|bit| mask & bit != 0)
            {
                assert_eq!(end.modify(state, good, mask & !bit), EINVAL);
            }
            assert_eq!(end.modify(state, good, mask | IBV_QP_QKEY), EINVAL);
            if state == IBV_QPS_RTR {
                let mut bad = [good; 3];
                bad[0].ah_attr.is_global = 0;
                bad[1].ah_attr.grh.flow_label = 1 << 20;
                bad[2].ah_attr.grh.sgid_index = 9;
                assert_eq!(
                    bad.map(|bad| end.modify(state, bad, mask)),
                    [EINVAL, EINVAL, libc::ENODATA]
                );
            }
            assert_eq!(end.modify(state, good, mask), 0);
        }
    });
}

#[test]
fn ends_that_disagree_exchange_nothing() {
    on_fabric(Config::default(), 0, |_| {
        let cases: [fn(&mut ibv_qp_attr); 4] = [
            |wrong| wrong.sq_psn = 7,
            |wrong| wrong.ah_attr.dlid = 9,
            |wrong| wrong.pkey_index = 1,
            |wrong| wrong.dest_qp_num = 1,
        ];
        let device = Device::open(0);
        for adjust in cases {
            let (a, b) = (device.end(), device.end());
            a.connect_with(b, |attributes| {
                impatient(attributes);
                adjust(attributes);
            });
            b.connect_with(a, |_| {});
            assert_eq!(a.run(request(IBV_WR_RDMA_WRITE), &[]), IBV_WC_RETRY_EXC_ERR);
        }
    });
}

#[test]
fn gids_must_agree_in_type_and_family() {
    on_fabric(roce("unlimited"), 0, |_| {
        let device = Device::open(0);
        let (a, _b) = device.pair_with(|attributes| {
            impatient(attributes);
            attributes.ah_attr.grh.sgid_index = 1;
        });
        assert_eq!(a.run(request(IBV_WR_RDMA_WRITE), &[]), IBV_WC_RETRY_EXC_ERR);
        let (a, b) = (device.end(), device.end());
        a.connect_with(b, impatient);
        b.connect_with(a, |attributes| attributes.ah_attr.grh.dgid.raw[15] = 99);
        b.receive(0, &[]);
        // The request arrives, but its acknowledgement goes astray.
        assert_eq!(
            (a.run(request(IBV_WR_SEND), &[]), b.wait().status),
            (IBV_WC_RETRY_EXC_ERR, 0)
        );
    });
}

#[test]
fn different_mtus_fail_on_the_first_long_message() {
    on_fabric(Config::default(), 1, |_| {
        let device = Device::open(0);
        let (a, b, memory) = (device.end(), device.end(), device.zeroes(1025));
        a.connect_with(b, |_| {});
        b.connect_with(a, |attributes| attributes.path_mtu = IBV_MTU_1024);
        let write = |length| a.run(memory.aim(IBV_WR_RDMA_WRITE), &[memory.part(0, length)]);
        assert_eq!([write(1024), write(1025)], [0, IBV_WC_REM_INV_REQ_ERR]);
    });
}

#[test]
fn a_packet_to_an_unready_peer_waits_for_the_timer() {
    on_fabric(Config::default(), 0, |fabric| {
        let device = Device::open(0);
        let (a, b) = (device.end(), device.end());
        a.connect_with(b, |_| {});
        a.post(request(IBV_WR_RDMA_WRITE), &[]);
        b.connect_with(a, |_| {});
        assert_eq!(a.wait().status, 0);
        assert!(fabric.counters().retransmissions >= 1);
    });
}

#[test]
fn flushes_come_late_and_say_little() {
    let flush_delay = Duration::from_millis(20);
    on_fabric(
        Config {
            flush_delay,
            ..Config::default()
        },
        0,
        |_| {
            let (a, b) = Device::open(0).pair();
            a.receive(2, &[]);
            a.post(
                ibv_send_wr {
                    wr_id: 1,
                    send_flags: 0,
                    ..request(IBV_WR_SEND)
                },
                &[],
            );
            let start = Instant::now();
            a.enter(IBV_QPS_ERR);
            for (wr_id, opcode) in [(1, IBV_WC_SEND), (2, IBV_WC_RECV)] {
                let flushed = a.wait();
                assert!(start.elapsed() >= flush_delay);
                assert_eq!(
                    (flushed.wr_id, flushed.status, flushed.qp_num),
                    (wr_id, IBV_WC_WR_FLUSH_ERR, a.number())
                );
                assert_ne!(flushed.opcode, opcode);
            }
            assert_eq!(a.run(request(IBV_WR_RDMA_WRITE), &[]), IBV_WC_WR_FLUSH_ERR);

            // A reset forgets everything, unpolled completions included.
            b.receive(9, &[]);
            b.enter(IBV_QPS_ERR);
            std::thread::sleep(2 * flush_delay);
            [a, b].iter().for_each(|end| end.enter(IBV_QPS_RESET));
            a.join(b);
            b.receive(3, &[]);
            assert_eq!((a.run(request(IBV_WR_SEND), &[]), b.wait().wr_id), (0, 3));
        },
    );
}

#[test]
fn busy_objects_cannot_be_destroyed() {
    on_fabric(Config::default(), 5, |fabric| {
        let device = Device::open(0);
        let channel = ibv_create_comp_channel(device.context);
        let end = device.end_with(
            ibv_create_cq(device.context, 1, 0, channel, 0),
            device.srq(1),
            CAP,
        );
        let destroy = || {
            [
                ibv_destroy_srq(end.srq),
                ibv_destroy_cq(end.cq),
                ibv_destroy_comp_channel(channel),
                ibv_dealloc_pd(device.pd),
                ibv_close_device(device.context),
            ]
        };
        assert_eq!(destroy(), [EBUSY, EBUSY, EBUSY, EBUSY, -1]);
        assert_eq!((ibv_destroy_qp(end.qp), destroy()), (0, [0; 5]));
        assert_eq!(
            (fabric.counters().live_qps, fabric.counters().live_cqs),
            (0, 0)
        );
    });
}

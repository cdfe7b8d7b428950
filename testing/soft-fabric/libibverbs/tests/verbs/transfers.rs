//! Each verb, used correctly.

use std::ptr::null_mut;

use crate::rig::*;

#[test]
fn a_write_with_immediate_completes_within_the_post() {
    on_fabric(Config::default(), 0, |fabric| {
        let device = Device::open(0);
        let (a, b) = device.pair();
        let (source, target) = (device.pattern(1_000_001), device.zeroes(1_000_001));
        b.receive(5, &[]);
        let write = ibv_send_wr {
            wr_id: 4,
            imm_data: 77,
            ..target.aim(IBV_WR_RDMA_WRITE_WITH_IMM)
        };
        a.post(
            write,
            &[source.part(0, 300_001), source.part(300_001, 700_000)],
        );
        assert!(target.bytes() == source.bytes());
        let (sent, received) = (a.poll().unwrap(), b.poll().unwrap());
        assert_eq!(
            (sent.wr_id, sent.status, sent.opcode, sent.qp_num),
            (4, 0, IBV_WC_RDMA_WRITE, a.number())
        );
        assert_eq!(
            (received.wr_id, received.opcode, received.qp_num),
            (5, IBV_WC_RECV_RDMA_WITH_IMM, b.number())
        );
        assert_eq!(
            (received.imm_data, received.byte_len, received.wc_flags),
            (77, 1_000_001, IBV_WC_WITH_IMM)
        );

        let counters = fabric.counters();
        assert_eq!(
            (counters.paths[0].bytes, counters.paths[0].messages),
            (1_000_001, 1)
        );
        assert_eq!(
            (
                counters.work_requests,
                counters.doorbells,
                counters.completions
            ),
            (2, 2, 2)
        );
        assert_eq!(
            (counters.live_qps, counters.live_cqs, counters.live_mrs),
            (2, 2, 2)
        );
        assert_eq!(
            (a.info(fabric).bytes_sent, b.info(fabric).bytes_sent),
            (1_000_001, 0)
        );
    });
}

#[test]
fn sends_scatter_into_receives() {
    on_fabric(roce("500"), 0, |_| {
        let device = Device::open(0);
        let (a, b) = device.pair();
        let source = device.pattern(200_000);
        for (opcode, flags) in [(IBV_WR_SEND, 0), (IBV_WR_SEND_WITH_IMM, IBV_WC_WITH_IMM)] {
            let (head, tail) = (device.zeroes(10), device.zeroes(200_000));
            b.receive(1, &[head.all, tail.all]);
            assert_eq!(a.run(request(opcode), &[source.all]), IBV_WC_SUCCESS);
            let received = b.wait();
            assert_eq!(
                (received.opcode, received.byte_len, received.wc_flags),
                (IBV_WC_RECV, 200_000, flags)
            );
            assert!(
                [head.bytes(), tail.bytes()].concat() == [source.bytes(), vec![0; 10]].concat()
            );
        }
    });
}

#[test]
fn a_queue_pair_reads_from_itself_on_no_path() {
    on_fabric(paths("1"), 0, |fabric| {
        let device = Device::open(0);
        let end = device.end();
        end.connect_with(end, |_| {});
        fabric.set_fault(0, Fault::Silent);
        let (source, target) = (device.pattern(300_000), device.zeroes(300_000));
        end.post(source.aim(IBV_WR_RDMA_READ), &[target.all]);
        let done = end.poll().unwrap();
        assert_eq!(
            (done.status, done.opcode, done.byte_len),
            (0, IBV_WC_RDMA_READ, 300_000)
        );
        assert!(target.bytes() == source.bytes());
        assert_eq!(
            (end.info(fabric).path, fabric.counters().paths[0]),
            (None, PathCounters::default())
        );
    });
}

#[test]
fn atomics_return_the_old_value() {
    on_fabric(Config::default(), 0, |_| {
        let device = Device::open(0);
        let (a, _b) = device.pair();
        let (word, old) = (device.zeroes(16), device.zeroes(8));
        let atomic = |opcode, offset, compare_add, swap| {
            let mut request = request(opcode);
            let remote_addr = word.all.addr + offset;
            *request.atomic_mut() = ibv_send_wr_atomic {
                remote_addr,
                compare_add,
                swap,
                rkey: word.rkey,
                _padding: 0,
            };
            (a.run(request, &[old.all]), read(old.all.addr as *const u64))
        };
        assert_eq!(atomic(IBV_WR_ATOMIC_FETCH_AND_ADD, 0, 5, 0), (0, 0));
        assert_eq!(atomic(IBV_WR_ATOMIC_CMP_AND_SWP, 0, 4, 9), (0, 5));
        assert_eq!(atomic(IBV_WR_ATOMIC_CMP_AND_SWP, 0, 5, 8), (0, 5));
        assert_eq!(atomic(IBV_WR_ATOMIC_FETCH_AND_ADD, 0, 1, 0), (0, 8));
        assert_eq!(
            atomic(IBV_WR_ATOMIC_FETCH_AND_ADD, 4, 1, 0).0,
            IBV_WC_REM_INV_REQ_ERR
        );
    });
}

#[test]
fn inline_data_is_copied_at_the_post_and_other_data_later() {
    on_fabric(Config::default(), 0, |_| {
        let device = Device::open(0);
        let (a, b) = device.pair();
        let (source, early, late) = (
            device.memory(&[1; 64], 0),
            device.zeroes(64),
            device.zeroes(64),
        );
        // This holds the queue up until a receive is posted.
        a.post(
            ibv_send_wr {
                send_flags: 0,
                ..request(IBV_WR_SEND)
            },
            &[],
        );
        a.post(
            ibv_send_wr {
                send_flags: IBV_SEND_INLINE,
                ..early.aim(IBV_WR_RDMA_WRITE)
            },
            &[ibv_sge {
                lkey: 0,
                ..source.all
            }],
        );
        a.post(
            ibv_send_wr {
                wr_id: 3,
                ..late.aim(IBV_WR_RDMA_WRITE)
            },
            &[source.all],
        );
        source.fill(2);
        b.receive(0, &[]);
        assert_eq!(a.wait().wr_id, 3);
        assert!(early.holds_only(1) && late.holds_only(2));
    });
}

#[test]
fn a_registration_is_addressed_by_its_iova() {
    on_fabric(Config::default(), 0, |fabric| {
        let device = Device::open(0);
        let (a, _b) = device.pair();
        let (source, target) = (device.pattern(2), device.zeroes(4));
        let access = ALL_RIGHTS | IBV_ACCESS_RELAXED_ORDERING;
        let alias = Memory::new(ibv_reg_mr_iova2(
            device.pd,
            target.all.addr as _,
            4,
            0x1000,
            access,
        ));
        assert_eq!(
            a.run(
                ibv_send_wr {
                    remote_addr: 0x1001,
                    ..alias.aim(IBV_WR_RDMA_WRITE)
                },
                &[source.all]
            ),
            0
        );
        assert_eq!(target.bytes(), [0, 1, 2, 0]);
        let listed = fabric.memory_regions().pop().unwrap();
        assert_eq!(
            (listed.access, listed.rkey, listed.length),
            (access, alias.rkey, 4)
        );
    });
}

#[test]
fn queue_pairs_share_a_receive_queue_in_order() {
    on_fabric(paths("unlimited,unlimited"), 0, |_| {
        let device = Device::open(0);
        let (cq, srq) = (device.cq(8), device.srq(2));
        let lanes = [(); 2].map(|()| (device.end(), device.end_with(cq, srq, CAP)));
        lanes.iter().for_each(|&(a, b)| a.join(b));
        for wr_id in 0..7 {
            let (a, b) = lanes[wr_id as usize % 2];
            lanes[0].1.receive(wr_id, &[]);
            assert_eq!(a.run(request(IBV_WR_RDMA_WRITE_WITH_IMM), &[]), 0);
            let received = b.wait();
            assert_eq!((received.wr_id, received.qp_num), (wr_id, b.number()));
        }
    });
}

#[test]
fn devices_describe_themselves() {
    on_fabric(
        Config {
            devices: 2,
            ..roce("unlimited")
        },
        0,
        |fabric| {
            let devices = [0, 1].map(Device::open);
            let raw = devices.map(|device| read(device.context).device);
            assert_eq!(
                &read(ibv_get_device_name(raw[1]).cast::<[u8; 6]>()),
                b"soft1\0"
            );
            assert_ne!(ibv_get_device_guid(raw[0]), ibv_get_device_guid(raw[1]));
            let (mut entry, mut pkey) = (ibv_gid_entry::default(), 0);
            let mut gid = |index| {
                (
                    _ibv_query_gid_ex(
                        devices[1].context,
                        1,
                        index,
                        &mut entry,
                        0,
                        size_of::<ibv_gid_entry>(),
                    ),
                    entry,
                )
            };
            let (status, entry) = gid(3);
            assert_eq!(
                (status, entry.gid_type, entry.ndev_ifindex),
                (0, IBV_GID_TYPE_ROCE_V2, 1)
            );
            assert_eq!(entry.gid.raw[10..], [255, 255, 192, 0, 2, 2]);
            assert_eq!((gid(4).0, gid(32).0), (libc::ENODATA, libc::EINVAL));
            assert_eq!(
                (ibv_query_pkey(devices[0].context, 1, 0, &mut pkey), pkey),
                (0, 0xffff)
            );

            let (a, b) = (devices[0].end(), devices[1].end());
            a.connect_with(b, |attributes| {
                let address = &mut attributes.ah_attr;
                (
                    address.sl,
                    address.grh.traffic_class,
                    address.grh.flow_label,
                ) = (3, 106, 0xabcde);
            });
            b.connect_with(a, |_| {});
            assert_eq!(a.run(request(IBV_WR_RDMA_WRITE), &[]), 0);
            let info = a.info(fabric);
            assert_eq!(
                (
                    info.service_level,
                    info.traffic_class,
                    info.flow_label,
                    info.gid_index
                ),
                (3, 106, 0xabcde, Some(3))
            );
            assert_eq!(
                (info.pid, info.peer, b.info(fabric).device),
                (std::process::id(), Some(b.number()), 1)
            );
            assert_eq!(
                (a.query().qp_state, a.query().dest_qp_num),
                (IBV_QPS_RTS, b.number())
            );
        },
    );
}

#[test]
fn a_hundred_connections_of_128_lanes_fit() {
    on_fabric(paths("unlimited,unlimited"), 0, |fabric| {
        let device = Device::open(0);
        let cap = ibv_qp_cap {
            max_send_wr: 1024,
            max_recv_wr: 256,
            max_recv_sge: 1,
            ..CAP
        };
        let mut ends = Vec::new();
        for _ in 0..100 {
            let (cqs, srq) = ([device.cq(1 << 17), device.cq(1 << 17)], device.srq(4096));
            for _ in 0..128 {
                let (a, b) = (
                    device.end_with(cqs[0], null_mut(), cap),
                    device.end_with(cqs[1], srq, cap),
                );
                a.join(b);
                b.receive(0, &[]);
                assert_eq!(
                    (
                        a.run(request(IBV_WR_RDMA_WRITE_WITH_IMM), &[]),
                        b.wait().qp_num
                    ),
                    (0, b.number())
                );
                ends.extend([a, b]);
            }
        }
        assert_eq!(
            (
                fabric.counters().live_qps,
                fabric.counters().paths[1].live_pairs
            ),
            (25_600, 6400)
        );
        assert!(ends.iter().all(|end| ibv_destroy_qp(end.qp) == 0));
        assert_eq!(
            (
                fabric.counters().live_qps,
                fabric.counters().paths[1].live_pairs
            ),
            (0, 0)
        );
        // These reuse numbers and space.
        let (a, b) = device.pair();
        b.receive(0, &[]);
        assert_eq!(a.run(request(IBV_WR_SEND), &[]), 0);
    });
}

#[test]
fn threads_with_a_pair_each_do_not_disturb_one_another() {
    on_fabric(
        paths("unlimited,900").with_delay(std::time::Duration::from_micros(5)),
        0,
        |_| {
            let work = || {
                let device = Device::open(0);
                let (a, b) = device.pair();
                let (source, target) = (device.zeroes(300_000), device.zeroes(300_000));
                for round in 1..=50 {
                    source.fill(round);
                    b.receive(round.into(), &[]);
                    assert_eq!(
                        a.run(target.aim(IBV_WR_RDMA_WRITE_WITH_IMM), &[source.all]),
                        0
                    );
                    // The receive completes no later than its acknowledgement.
                    assert_eq!(b.poll().unwrap().wr_id, round.into());
                    assert!(target.holds_only(round));
                }
            };
            for thread in [(); 4].map(|()| std::thread::spawn(work)) {
                thread.join().unwrap();
            }
        },
    );
}

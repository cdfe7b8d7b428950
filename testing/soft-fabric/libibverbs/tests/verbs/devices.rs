//! What differs from one device or site to another: dma-buf, ECE, MTU, link layer and limits.

use std::fs::File;
use std::os::fd::{AsRawFd, FromRawFd};
use std::os::unix::fs::FileExt;

use crate::rig::*;

/// No process has memory here.
const IOVA: u64 = 0xdead_0000_0000_0010;

fn dma_buf(length: u64) -> File {
    // SAFETY: the descriptor is new.
    let file = unsafe { File::from_raw_fd(libc::memfd_create(c"dma-buf".as_ptr(), 0)) };
    file.set_len(length).unwrap();
    file
}

fn two_devices() -> Config {
    Config {
        devices: 2,
        ..Config::default()
    }
}

#[test]
fn a_dma_buf_is_reached_by_its_iova_after_its_descriptor_is_closed() {
    on_fabric(two_devices(), 0, |fabric| {
        let device = Device::open(1);
        let (a, _b) = device.pair();
        let file = dma_buf(16_384);
        let lent = file.try_clone().unwrap();
        let mr = ibv_reg_dmabuf_mr(
            device.pd,
            4096 + 16,
            5000,
            IOVA,
            lent.as_raw_fd(),
            ALL_RIGHTS,
        );
        drop(lent);
        let mut target = Memory::new(mr);
        target.all.addr = IOVA;
        let (source, back) = (device.pattern(5000), device.zeroes(5000));
        assert_eq!(a.run(target.aim(IBV_WR_RDMA_WRITE), &[source.all]), 0);
        let mut bytes = vec![0; 5000];
        file.read_exact_at(&mut bytes, 4096 + 16).unwrap();
        assert_eq!(bytes, source.bytes());
        assert_eq!(a.run(target.aim(IBV_WR_RDMA_READ), &[back.all]), 0);
        assert_eq!(back.bytes(), bytes);
        fabric.fail_next_reads(1, 1);
        assert_eq!(
            a.run(target.aim(IBV_WR_RDMA_READ), &[back.all]),
            IBV_WC_REM_OP_ERR
        );
        assert_eq!(fabric.counters().reads, [0, 1]);
        assert!(fabric.memory_regions()[0].is_dma_buf);
        assert_eq!(ibv_dereg_mr(mr), 0);
    });
}

#[test]
fn bad_dma_bufs_are_refused_as_the_kernel_does() {
    on_fabric(two_devices(), 0, |fabric| {
        let file = dma_buf(4096);
        fabric.set_dma_buf(1, false);
        for (device, offset, length, fd, expected) in [
            (0, 0, 0, -1, libc::EBADF),
            (0, 16, 4096, file.as_raw_fd(), libc::EINVAL),
            (0, 0, 64, file.as_raw_fd(), libc::EINVAL),
            (1, 0, 0, -1, libc::EOPNOTSUPP),
            (1, 16, 64, file.as_raw_fd(), libc::EOPNOTSUPP),
        ] {
            let mr = ibv_reg_dmabuf_mr(Device::open(device).pd, offset, length, IOVA, fd, 0);
            assert_eq!((mr.is_null(), errno()), (true, expected));
        }
    });
}

#[test]
fn ece_keeps_the_options_that_both_sides_have() {
    on_fabric(two_devices(), 1, |fabric| {
        let (a, b) = (Device::open(0).end(), Device::open(1).end());
        let mut ece = ibv_ece::default();
        assert_eq!(ibv_query_ece(a.qp, &mut ece), libc::EOPNOTSUPP);
        fabric.set_ece(0, 0b011);
        fabric.set_ece(1, 0b110);
        assert_eq!((ibv_query_ece(a.qp, &mut ece), ece.options), (0, 0b011));
        assert_eq!((ibv_set_ece(b.qp, &mut ece), ece.options), (0, 0b010));
        a.join(b);
        assert_eq!(
            [a.info(fabric).ece, b.info(fabric).ece],
            [None, Some(0b010)]
        );
        assert_eq!(ibv_set_ece(a.qp, &mut ece), libc::EINVAL);
    });
}

#[test]
fn a_move_to_rtr_fails_as_often_as_asked() {
    on_fabric(Config::default(), 0, |fabric| {
        let a = Device::open(0).end();
        let wanted = attributes(a.number(), a.device.address());
        fabric.fail_next_connects(2, libc::ETIMEDOUT);
        assert_eq!(a.modify(IBV_QPS_INIT, wanted, TO_INIT), 0);
        let results = [(); 3].map(|()| a.modify(IBV_QPS_RTR, wanted, TO_RTR));
        assert_eq!(results, [libc::ETIMEDOUT, libc::ETIMEDOUT, 0]);
    });
}

#[test]
fn each_device_has_its_own_link_layer_and_mtu() {
    on_fabric(two_devices(), 1, |fabric| {
        fabric.set_link_layer(1, LinkLayer::Roce);
        fabric.set_mtu(1, 1024);
        let ports = [0, 1].map(|index| Device::open(index).port());
        assert_eq!(
            ports.map(|port| (port.link_layer, port.active_mtu)),
            [
                (IBV_LINK_LAYER_INFINIBAND, IBV_MTU_4096),
                (IBV_LINK_LAYER_ETHERNET, IBV_MTU_1024)
            ]
        );
        let a = Device::open(1).end();
        let wanted = attributes(a.number(), a.device.address());
        assert_eq!(a.modify(IBV_QPS_INIT, wanted, TO_INIT), 0);
        assert_eq!(a.modify(IBV_QPS_RTR, wanted, TO_RTR), libc::EINVAL);
    });
}

#[test]
fn locked_memory_is_limited_and_given_back() {
    on_fabric(Config::default(), 0, |fabric| {
        let device = Device::open(0);
        fabric.set_locked_memory_limit(Some(6000));
        let first = device.zeroes(4096);
        let again = || ibv_reg_mr_iova2(device.pd, first.all.addr as _, 4096, first.all.addr, 0);
        assert_eq!((again().is_null(), errno()), (true, libc::ENOMEM));
        assert_eq!(ibv_dereg_mr(first.mr), 0);
        assert!(!again().is_null());
    });
}

#[test]
fn a_path_can_drop_only_large_packets() {
    on_fabric(Config::default(), 0, |fabric| {
        let device = Device::open(0);
        let (a, _b) = device.pair_with(impatient);
        let (source, target) = (device.pattern(2000), device.zeroes(2000));
        fabric.set_largest_packet(0, Some(1024));
        let write = |length| a.run(target.aim(IBV_WR_RDMA_WRITE), &[source.part(0, length)]);
        assert_eq!([write(1024), write(1025)], [0, IBV_WC_RETRY_EXC_ERR]);
    });
}

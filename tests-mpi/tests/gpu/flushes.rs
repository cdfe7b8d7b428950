//! `iflush` reads back through every NIC that may have written.

use std::time::Duration;

use braid_soft_fabric::thread_firmware_commands;
use braid_tests_mpi::{Env, Ground, KIB, SENDER, on_ranks, until};

use crate::{flush, gpu_region, on_one_device, on_two_devices};

#[test]
fn only_payload_in_gpu_memory_is_read_back() {
    on_one_device(Env::default(), |rank| {
        let (link, fabric) = (rank.link(), rank.fabric());
        let (gpu, host) = (gpu_region(&link, KIB), link.register(KIB));
        // More flushes than a connection has requests, so that a leaked one shows.
        let cases = [(&host, KIB, 0), (&gpu, 0, 0)]
            .into_iter()
            .chain([(&gpu, 1, 1); 300]);
        for (region, size, reads) in cases {
            link.one(region, size);
            if !link.sends() {
                let before = fabric.counters().reads[0];
                assert_eq!(flush(&link, region, 0..size), reads == 1);
                assert_eq!(fabric.counters().reads[0] - before, reads);
            }
        }
        rank.barrier();
    });
}

#[test]
fn an_untested_flush_keeps_its_request_when_the_numbers_wrap() {
    on_one_device(Env::default(), |rank| {
        let link = rank.link();
        let region = gpu_region(&link, KIB);
        link.one(&region, KIB);
        if let Some(comm) = link.receiver() {
            let start = || comm.iflush(&[region.span(..KIB)]).unwrap().unwrap();
            let mut old = start();
            for _ in 0..(1 << 16) / 64 {
                for mut new in Vec::from_iter((0..64).map(|_| start())) {
                    assert_ne!(new.raw(), old.raw());
                    link.wait(&mut new);
                }
            }
            link.wait(&mut old);
        }
        rank.barrier();
    });
}

#[test]
fn the_first_flush_does_not_wait_for_its_queue_pair() {
    on_one_device(Env::default(), |rank| {
        let (link, fabric) = (rank.link(), rank.fabric());
        rank.arrange(|fabric| fabric.set_firmware_time(Duration::from_millis(50)));
        let region = gpu_region(&link, KIB);
        let before = thread_firmware_commands().unwrap();
        assert_eq!(flush(&link, &region, 0..KIB), !link.sends());
        assert_eq!(thread_firmware_commands(), Some(before));
        rank.arrange(|fabric| fabric.set_firmware_time(Duration::ZERO));
        assert_eq!(fabric.counters().reads, [1]);
    });
}

#[test]
fn flushing_can_be_switched_off() {
    on_one_device(Env::default().set("NCCL_GDR_FLUSH_DISABLE", 1), |rank| {
        let link = rank.link();
        let region = gpu_region(&link, KIB);
        link.one(&region, KIB);
        assert!(!flush(&link, &region, 0..KIB));
        assert_eq!(rank.fabric().counters().reads, [0]);
        rank.barrier();
    });
}

#[test]
fn a_fused_device_is_flushed_on_each_member_and_only_lasting_failure_is_an_error() {
    on_two_devices(|rank| {
        let (link, fabric) = (
            rank.link_on(rank.plugin().fuse(&[0, 1]).unwrap()),
            rank.fabric(),
        );
        let region = gpu_region(&link, 1024 * KIB);
        link.batch(&region, 0, 8, 128 * KIB);
        if flush(&link, &region, 0..KIB) {
            assert_eq!(fabric.counters().reads, [1, 1]);
        } else {
            assert!(link.sends());
        }
        link.batch(&region, 0, 8, 128 * KIB);
        rank.barrier();
        if let Some(comm) = link.receiver() {
            fabric.fail_next_reads(1, 1);
            let before = fabric.counters().reads[1];
            assert!(flush(&link, &region, 0..KIB));
            assert_eq!(fabric.counters().reads[1] - before, 1, "it is read again");
            fabric.fail_next_reads(1, 100);
            let outcome = comm.iflush(&[region.span(..KIB)]).and_then(|request| {
                comm.wait(&mut request.expect("a flush"), braid_tests_mpi::PATIENCE)
            });
            assert!(outcome.unwrap_err().code().is_some());
            rank.expect_warning(&["a read of GPU memory through soft1"]);
        }
        rank.leave_mpi();
        rank.take_warnings();
        rank.exit();
    });
}

#[test]
fn a_member_whose_loopback_dies_with_its_port_holds_up_no_flush() {
    on_two_devices(|rank| {
        rank.arrange(|fabric| fabric.set_loopback_needs_port(1));
        let link = rank.link_on(rank.plugin().fuse(&[0, 1]).unwrap());
        let (fabric, region) = (rank.fabric(), gpu_region(&link, 1024 * KIB));
        let exchange = || {
            link.batch(&region, 0, 8, 128 * KIB);
            assert_eq!(flush(&link, &region, 0..KIB), !link.sends());
        };
        exchange();
        rank.arrange(|fabric| fabric.set_port_up(1, false));
        (0..4).for_each(|_| exchange());
        rank.arrange(|fabric| fabric.set_port_up(1, true));
        let before = fabric.counters().reads[1];
        until("flushes through it again", || {
            exchange();
            rank.share(SENDER, fabric.counters().reads[1] > before + 4)
        });
        rank.barrier();
        // A fence may still be under way, and warn later.
        drop((region, link));
        rank.take_warnings();
    });
}

#[test]
fn a_flush_waits_for_an_address_to_return() {
    on_ranks(2, Ground::SoftRoce, Env::default(), |rank| {
        let (link, fabric) = (rank.link(), rank.fabric());
        let region = gpu_region(&link, KIB);
        link.one(&region, KIB);
        flush(&link, &region, 0..KIB);
        rank.barrier();
        if let Some(comm) = link.receiver() {
            let table = Vec::from_iter((0..4).map(|slot| (slot, fabric.gid(0, slot))));
            (table.iter()).for_each(|&(slot, _)| fabric.set_gid(0, slot, None));
            // The event has reached braid by then.
            std::thread::sleep(Duration::from_millis(200));
            let mut request = comm.iflush(&[region.span(..KIB)]).unwrap().unwrap();
            let waited = comm.wait(&mut request, Duration::from_millis(200));
            assert!(waited.err().is_none_or(|why| why.code().is_none()));
            (table.iter()).for_each(|&(slot, gid)| fabric.set_gid(0, slot, gid));
            assert!(flush(&link, &region, 0..KIB));
        }
        rank.barrier();
        link.one(&region, KIB);
        rank.barrier();
        // A fence may still be under way, and warn later.
        drop((region, link));
        rank.take_warnings();
    });
}

#[test]
fn a_flush_waits_for_the_only_port_to_return() {
    on_one_device(Env::default().set("NCCL_IB_TIMEOUT", 8), |rank| {
        let (link, fabric) = (rank.link(), rank.fabric());
        let region = gpu_region(&link, KIB);
        link.one(&region, KIB);
        flush(&link, &region, 0..KIB);
        rank.barrier();
        if let Some(comm) = link.receiver() {
            fabric.set_loopback_needs_port(0);
            fabric.set_port_up(0, false);
            let mut request = comm.iflush(&[region.span(..KIB)]).unwrap().unwrap();
            // Many times what its retries take.
            let waited = comm.wait(&mut request, Duration::from_millis(200));
            assert!(waited.err().is_none_or(|why| why.code().is_none()));
            fabric.set_port_up(0, true);
            assert!(flush(&link, &region, 0..KIB));
        }
        rank.barrier();
        link.one(&region, KIB);
        rank.barrier();
        // A fence may still be under way, and warn later.
        drop((region, link));
        rank.take_warnings();
    });
}

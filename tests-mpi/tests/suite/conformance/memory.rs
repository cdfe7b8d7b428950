//! Registration.

use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;

use braid_host::{Buffer, Comm};
use braid_soft_fabric::{Fabric, MemoryRegion};
use braid_tests_mpi::{Ground::*, *};
use braid_verbs::sys::*;
use rstest::rstest;

use super::{failure, linger};

const REMOTE_RIGHTS: u32 =
    IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_ATOMIC;

/// This process's registrations: those that overlap the buffer, and the others.
fn registrations(fabric: &Fabric, buffer: &Buffer) -> (Vec<MemoryRegion>, Vec<MemoryRegion>) {
    let start = buffer.as_ptr() as u64;
    let own = fabric
        .memory_regions()
        .into_iter()
        .filter(|region| region.pid == std::process::id());
    own.partition(|region| {
        region.address < start + buffer.len() as u64 && start < region.address + region.length
    })
}

#[test]
fn a_range_is_registered_once_until_its_last_deregistration() {
    on_ranks(2, SoftInfiniBand, Env::default(), |rank| {
        let (fabric, links, buffer) = (rank.fabric(), rank.links(2), Buffer::new(MIB));
        let count = || registrations(&fabric, &buffer).0.len();
        let whole = Comm::register(&links[0], &buffer).unwrap();
        let again = Comm::register(&links[0], &buffer).unwrap();
        let part = links[1]
            .registrar()
            .register(&buffer, 5001..70_000)
            .unwrap();
        assert_eq!(count(), 1);
        whole.deregister().unwrap();
        links[0].one(&again, MIB);
        again.deregister().unwrap();
        assert_eq!(count(), 1);
        links[1].batch(&part, 5001, 1, 64_999);
        part.deregister().unwrap();
        assert_eq!(count(), 0);
    });
}

#[rstest]
fn memory_gets_only_the_rights_and_ordering_that_its_use_needs(
    #[values(true, false)] relaxed: bool,
) {
    let env = Env::default().set("NCCL_IB_PCI_RELAXED_ORDERING", u8::from(relaxed));
    on_ranks(2, SoftInfiniBand, env, |rank| {
        let link = rank.link();
        let region = link.register(MIB);
        link.one(&region, MIB);
        let (payload, control) = registrations(&rank.fabric(), region.buffer());
        let [payload] = &payload[..] else {
            panic!("{payload:?}")
        };
        let rights = match (link.sends(), braid_tests_mpi::uses_dma_bufs()) {
            (true, _) => 0,
            (false, false) => IBV_ACCESS_REMOTE_WRITE,
            // For the flush.
            (false, true) => IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ,
        };
        assert_eq!(payload.access & REMOTE_RIGHTS, rights);
        assert_eq!(payload.access & IBV_ACCESS_RELAXED_ORDERING != 0, relaxed);
        assert!(!control.is_empty());
        for region in control {
            assert_eq!(region.access & IBV_ACCESS_RELAXED_ORDERING, 0, "{region:?}");
        }
    });
}

/// A cached registration for sending lacks the rights that receiving needs.
#[rstest]
fn a_buffer_registered_for_sending_can_also_receive(#[values(Verbs, Tcp)] ground: Ground) {
    on_ranks(2, ground, Env::default(), |rank| {
        let mut links = [rank.connect(0, 1).unwrap(), rank.connect(1, 0).unwrap()];
        let buffer = Buffer::new(MIB);
        links.sort_by_key(|link| !link.sends());
        let regions = links
            .each_ref()
            .map(|link| Comm::register(link, &buffer).unwrap());
        for turn in [rank.index, 1 - rank.index] {
            links[turn].one(&regions[turn], MIB);
        }
    });
}

cases!([Adaptive, CastSplit]:
    another_thread_registers_while_data_flows,
    deregistering_stops_a_receive_in_flight,
    deregistering_a_finished_request_is_harmless
);

pub fn another_thread_registers_while_data_flows(rank: &Rank, _: usize) {
    let link = rank.link();
    let region = link.register(MIB);
    let (registrar, shared) = (link.registrar(), region.buffer().clone());
    let flowing = AtomicBool::new(true);
    thread::scope(|scope| {
        scope.spawn(|| {
            let own = Buffer::new(64 * KIB);
            until("the traffic to end", || {
                for buffer in [&own, &shared] {
                    registrar
                        .register(buffer, 1..)
                        .unwrap()
                        .deregister()
                        .unwrap();
                }
                !flowing.load(Ordering::Relaxed)
            });
        });
        for size in [64, 5000, 100_000].repeat(scaled(20, 3)) {
            link.batch(&region, 0, 8, size);
        }
        flowing.store(false, Ordering::Relaxed);
    });
}

pub fn deregistering_stops_a_receive_in_flight(rank: &Rank, _: usize) {
    let link = rank.link();
    let region = link.register(MIB);
    // With another registration alive the memory key stays good, so only the abort protects it.
    let _other = Comm::register(&link, region.buffer()).unwrap();
    if link.sends() {
        region.buffer().set(.., 1);
        rank.barrier();
        // The sender may hold the credit, or have heard of the abort already.
        let sender = link.sender().unwrap();
        if let Ok(mut request) =
            until_some("isend", || sender.isend(region.span(..), 0).transpose())
        {
            failure(&link, &mut request);
        }
        rank.barrier();
    } else {
        let buffer = region.buffer().clone();
        let mut request = link.post(&region, 0..MIB, 0);
        region.deregister().unwrap();
        rank.barrier();
        rank.barrier();
        failure(&link, &mut request);
        assert_eq!(buffer.check_set(.., BLANK), Ok(()));
    }
    rank.take_warnings();
}

/// The path is slow, so the message is under way when its buffer goes.
#[rstest]
fn deregistering_stops_a_message_on_the_wire(#[values(SENDER, RECEIVER)] aborting: usize) {
    on_ranks(
        2,
        SoftInfiniBand,
        Env::default().lanes(4).policy(Policy::CastSplit),
        |rank| {
            let link = rank.link();
            let region = link.register(MIB);
            // With another registration alive the memory key stays good, so only the abort protects it.
            let _other = Comm::register(&link, region.buffer()).unwrap();
            let buffer = region.buffer().clone();
            let fabric = rank.fabric();
            rank.barrier();
            (0..4).for_each(|path| {
                fabric.set_rate(path, braid_soft_fabric::Rate::megabytes_per_second(0.5))
            });
            let mut transfer = link.start(&region, 0..MIB);
            rank.barrier();
            if rank.index == aborting {
                region.deregister().unwrap();
                buffer.set(.., 0x77);
            }
            rank.barrier();
            // On a stalled machine the message may have been quicker than the abort.
            until("the request to end", || {
                link.test(&mut transfer.request) != Ok(false)
            });
            (0..3).for_each(|_| linger());
            match (rank.index, aborting) {
                (RECEIVER, RECEIVER) => assert_eq!(buffer.check_set(.., 0x77), Ok(())),
                (RECEIVER, _) => {
                    assert!(!buffer.read(..).windows(16).any(|bytes| bytes == [0x77; 16]))
                }
                _ => {}
            }
            rank.barrier();
            rank.take_warnings();
        },
    );
}

fn deregistering_a_finished_request_is_harmless(rank: &Rank, _: usize) {
    let link = rank.link();
    let (first, second) = (link.register(100_000), link.register(100_000));
    let untested = link.start(&first, 0..100_000);
    // Testing any request advances the whole connection, and lanes count what they delivered.
    let mut later = 0;
    loop {
        link.one(&second, 100_000);
        later += 1;
        let delivered = link.total(|lane| lane.bytes);
        let finished = delivered == (later + 1) * 100_000;
        if rank.share(SENDER, finished) & rank.share(RECEIVER, finished) {
            break;
        }
        assert!(later < 10_000, "the first message never finished");
    }
    first.deregister().unwrap();
    link.finish(untested);
    link.one(&second, 100_000);
}

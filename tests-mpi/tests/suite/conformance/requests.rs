//! Many requests at once, and over time.

use std::collections::VecDeque;

use braid_tests_mpi::{Ground::*, *};
use fastrand::Rng;
use rstest::rstest;

const MAX_REQUESTS: usize = 256;

cases!(every policy: full_queues_and_long_streams);

pub fn full_queues_and_long_streams(rank: &Rank, _: usize) {
    let link = rank.link();
    for size in [64, 17 * KIB] {
        fill_the_queue(rank, &link, size);
    }
    stream(&link);
}

fn fill_the_queue(rank: &Rank, link: &MpiLink, size: usize) {
    let region = link.register(MAX_REQUESTS * size);
    let mut transfers = link.start_batch(&region, 0, MAX_REQUESTS, size);
    if let Some(receiver) = link.receiver() {
        assert!(
            receiver.irecv(region.span(..0), -1).unwrap().is_none(),
            "the 257th receive"
        );
    }
    // Each end has its own order.
    Rng::with_seed(rank.index as u64).shuffle(&mut transfers);
    link.finish_all(transfers);
}

/// Enough messages to wrap every ring, tested as NCCL does: the oldest of a few.
fn stream(link: &MpiLink) {
    const SLOT: usize = 300 * KIB;
    const DEPTH: usize = 8;
    let region = link.register(DEPTH * SLOT);
    let mut rng = Rng::with_seed(7);
    let mut open = VecDeque::new();
    for number in 0..scaled(1500, 600) {
        if open.len() == DEPTH {
            link.finish(open.pop_front().unwrap());
        }
        let size = match rng.u32(..100) {
            0 => rng.usize(..SLOT),
            1..10 => 0,
            10..30 => rng.usize(..24 * KIB),
            _ => rng.usize(..300),
        };
        let start = number % DEPTH * SLOT;
        open.push_back(link.start(&region, start..start + size));
    }
    link.finish_all(open);
}

#[rstest]
fn the_257th_send_waits_even_if_its_receive_is_posted(#[values(Verbs, Tcp)] ground: Ground) {
    on_ranks(2, ground, Env::default(), |rank| {
        let link = rank.link();
        let region = link.register((MAX_REQUESTS + 1) * 64);
        let last = MAX_REQUESTS * 64..(MAX_REQUESTS + 1) * 64;
        let mut transfers = link.start_batch(&region, 0, MAX_REQUESTS, 64);
        if let Some(sender) = link.sender() {
            rank.barrier();
            super::linger();
            let request = sender.isend(region.span(last.clone()), MAX_REQUESTS as i32);
            assert!(request.unwrap().is_none());
            link.finish(transfers.remove(100));
            transfers.push(link.start(&region, last));
        } else {
            link.finish(transfers.remove(0));
            transfers.push(link.start(&region, last));
            rank.barrier();
        }
        link.finish_all(transfers);
    });
}

/// NCCL may leave one request untested while hundreds of later ones come and go.
#[rstest]
fn an_untested_request_does_not_hold_up_later_ones(#[values(Verbs, Tcp)] ground: Ground) {
    on_ranks(2, ground, Env::default(), |rank| {
        let link = rank.link();
        let region = link.register(2 * KIB);
        let neglected = link.start(&region, KIB..2 * KIB);
        (0..600).for_each(|size| link.one(&region, size));
        link.finish(neglected);
    });
}

#[rstest]
fn posted_data_moves_while_the_sender_makes_no_calls(
    #[values(Verbs, Tcp)] ground: Ground,
    #[values(1, 4)] lanes: usize,
) {
    on_ranks(
        2,
        ground,
        Env::default().lanes(lanes).policy(Policy::CastSplit),
        |rank| {
            let link = rank.link();
            let size = scaled(8 * MIB, MIB);
            let region = link.register(size + 64);
            let transfers = [
                link.start(&region, 0..size),
                link.start(&region, size..size + 64),
            ];
            if link.sends() {
                rank.barrier();
            }
            link.finish_all(transfers);
            if !link.sends() {
                rank.barrier();
            }
        },
    );
}

#[rstest]
fn a_flush_of_host_memory_finishes(#[values(Verbs, Tcp)] ground: Ground) {
    on_ranks(2, ground, Env::default(), |rank| {
        let link = rank.link();
        let region = link.register(KIB);
        link.one(&region, KIB);
        if let Some(receiver) = link.receiver() {
            let flush = receiver.iflush(&[region.span(..)]).unwrap();
            flush
                .into_iter()
                .for_each(|mut flush| link.wait(&mut flush));
        }
        link.one(&region, KIB);
    });
}

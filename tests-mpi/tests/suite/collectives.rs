//! Four ranks, with every connection driven as NCCL's proxy drives it.

use std::collections::VecDeque;
use std::ops::Range;

use braid_host::{Pattern, Region, Request};
use braid_tests_mpi::{Ground::*, *};
use mpi::collective::SystemOperation;
use mpi::traits::*;
use rstest::rstest;

const RANKS: usize = 4;
const SLOTS: usize = 8;
const SLOT: usize = 512 * KIB;

/// A connection with a ring of staging slots. Only its oldest request is tested, and nothing waits.
struct Channel {
    region: Region,
    link: MpiLink,
    open: VecDeque<Request>,
    posted: usize,
    finished: usize,
}

impl Channel {
    fn new(link: MpiLink) -> Self {
        Self {
            region: link.register(SLOTS * SLOT),
            link,
            open: VecDeque::new(),
            posted: 0,
            finished: 0,
        }
    }

    fn slot(step: usize, size: usize) -> Range<usize> {
        let start = step % SLOTS * SLOT;
        start..start + size
    }

    fn has_room(&self) -> bool {
        self.open.len() < SLOTS
    }

    fn track(&mut self, request: Option<Request>) -> bool {
        let taken = request.is_some();
        self.open.extend(request);
        self.posted += usize::from(taken);
        taken
    }

    fn try_send(&mut self, bytes: &[u8]) -> bool {
        let slot = Self::slot(self.posted, bytes.len());
        self.has_room() && {
            self.region.buffer().write(slot.start, bytes);
            let request = self.link.sender().unwrap().isend(self.region.span(slot), 0);
            self.track(request.unwrap())
        }
    }

    /// Keeps whole slots posted until there have been `steps`.
    fn post_receives(&mut self, steps: usize) {
        while self.posted < steps && self.has_room() {
            let span = self.region.span(Self::slot(self.posted, SLOT));
            let request = self.link.receiver().unwrap().irecv(span, 0);
            assert!(self.track(request.unwrap()));
        }
    }

    /// The bytes of the oldest request, if it has finished.
    fn take(&mut self) -> Option<Vec<u8>> {
        self.link.test(self.open.front_mut()?).unwrap().then(|| {
            let size = self.open.pop_front().unwrap().sizes()[0] as usize;
            self.finished += 1;
            self.region
                .buffer()
                .read(Self::slot(self.finished - 1, size))
        })
    }
}

fn env() -> Env {
    Env::default().lanes(4)
}

#[rstest]
#[case::fan_in(|_, to| to == 0)]
#[case::fan_out(|from, _| from == 0)]
#[case::all_to_all(|_, _| true)]
fn every_stream_arrives(
    #[case] talks: fn(usize, usize) -> bool,
    #[values(Verbs, Tcp)] ground: Ground,
) {
    on_ranks(RANKS, ground, env(), |rank| {
        let steps = scaled(24, 10);
        let message = |pair: usize, step: usize| {
            let size = [SLOT, 0, 100, 40_000, 9000][(pair + step) % 5];
            Pattern((pair * steps + step) as u64).bytes(size)
        };
        let mut channels = Vec::new();
        for pair in 0..RANKS * RANKS {
            let (from, to) = (pair / RANKS, pair % RANKS);
            if from != to && talks(from, to) {
                channels.extend(
                    rank.connect(from, to)
                        .map(|link| (pair, Channel::new(link), message(pair, 0))),
                );
            }
        }
        assert!(!channels.is_empty());
        until("every stream", || {
            for (pair, channel, next) in &mut channels {
                if !channel.link.sends() {
                    channel.post_receives(steps);
                } else if channel.posted < steps && channel.try_send(next) {
                    *next = message(*pair, channel.posted);
                }
                if let Some(bytes) = channel.take() {
                    let step = channel.finished - 1;
                    assert!(bytes == message(*pair, step), "pair {pair}, step {step}");
                }
            }
            channels
                .iter()
                .all(|(_, channel, _)| channel.finished == steps)
        });
    });
}

#[rstest]
fn a_ring_allreduce_equals_mpis(#[values(Verbs, Tcp)] ground: Ground) {
    on_ranks(RANKS, ground, env(), |rank| {
        let mut links: Vec<_> = (0..RANKS)
            .filter_map(|from| rank.connect(from, (from + 1) % RANKS))
            .collect();
        links.sort_by_key(MpiLink::sends);
        let mut next = Channel::new(links.pop().unwrap());
        let mut previous = Channel::new(links.pop().unwrap());
        let mut rng = fastrand::Rng::with_seed(rank.index as u64);
        for count in [1, 1001, scaled(2_000_003, 300_003)] {
            let mut values: Vec<u32> = (0..count).map(|_| rng.u32(..1 << 28)).collect();
            let mut expected = vec![0; count];
            rank.world()
                .all_reduce_into(&values[..], &mut expected[..], SystemOperation::sum());
            ring_allreduce(rank.index, &mut values, &mut next, &mut previous);
            assert!(values == expected, "{count} values");
        }
    });
}

/// Each rank's share goes round once to be summed and once to be copied, a slot at a time.
fn ring_allreduce(index: usize, values: &mut [u32], next: &mut Channel, previous: &mut Channel) {
    const WORD: usize = size_of::<u32>();
    let (count, share) = (values.len(), values.len().div_ceil(RANKS));
    let slices = share.div_ceil(SLOT / WORD);
    let steps = 2 * (RANKS - 1) * slices;
    let sent_by = |rank: usize, step: usize| {
        let owner = (rank + 2 * RANKS - step / slices) % RANKS;
        let end = ((owner + 1) * share).min(count);
        let start = (owner * share + step % slices * (SLOT / WORD)).min(end);
        start..(start + SLOT / WORD).min(end)
    };
    let first = next.posted;
    until("the ring", || {
        previous.post_receives(first + steps);
        let (sending, receiving) = (next.posted - first, previous.finished - first);
        // A slice is passed on only after it has come in.
        if sending < steps && sending < receiving + slices && next.has_room() {
            let words: Vec<_> = values[sent_by(index, sending)]
                .iter()
                .map(|value| value.to_le_bytes())
                .collect();
            next.try_send(words.as_flattened());
        }
        next.take();
        if let Some(bytes) = previous.take() {
            let slice = &mut values[sent_by(index + RANKS - 1, receiving)];
            assert_eq!(bytes.len(), slice.len() * WORD);
            for (value, word) in slice.iter_mut().zip(bytes.as_chunks().0) {
                let kept = if receiving < steps / 2 { *value } else { 0 };
                *value = kept + u32::from_le_bytes(*word);
            }
        }
        next.finished == first + steps && previous.finished == first + steps
    });
}

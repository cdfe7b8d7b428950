//! Every way to move bytes, at every size, on several contexts at once.

use std::ops::Range;

use braid::endpoint::{
    Access, Context, Counter, Counts, Envelope, Filter, Kind, MAX_INJECT, PeerContext,
};
use rstest::rstest;

use crate::ground::{Ground, on};
use crate::pair::*;

/// Untouched bytes on each side of a transfer.
const MARGIN: usize = 3;

fn sizes() -> impl Iterator<Item = usize> {
    let edges = [
        0,
        3,
        MAX_INJECT - 1,
        MAX_INJECT + 1,
        (16 << 10) + 1,
        1_000_003,
    ];
    (0..=20).map(|power| 1 << power).chain(edges)
}

/// `size` bytes as one range or as several, which are out of order and may be empty.
fn layout(size: usize, parts: usize) -> Vec<Range<usize>> {
    let edge = |part: usize| MARGIN + size * part / parts;
    (0..parts)
        .rev()
        .map(|part| edge(part)..edge(part + 1))
        .collect()
}

#[track_caller]
fn check(region: &braid::endpoint::Region, ranges: &[Range<usize>], expected: &[u8]) {
    let (bytes, size) = (contents(region), expected.len());
    assert!(gathered(region, ranges) == expected, "{size} bytes differ");
    let margins = bytes[..MARGIN].iter().chain(&bytes[MARGIN + size..]);
    assert!(
        margins.into_iter().all(|&byte| byte == 0),
        "{size} bytes overran"
    );
}

/// One near context, and a far one with another index.
struct Sweep<'a> {
    pair: &'a Pair,
    near: Context,
    far: Context,
    to_far: PeerContext,
    to_near: PeerContext,
    messages: u64,
    one_sided: u64,
}

impl Sweep<'_> {
    fn message(&mut self, size: usize, [from, into]: [usize; 2], tag: Option<u64>, inject: bool) {
        let (from, into) = (layout(size, from), layout(size, into));
        let source = holding(&pattern(size + self.to_far.context, size + 2 * MARGIN));
        let (target, expected) = (blank(source.len()), gathered(&source, &from));
        let data = tag.map(|tag| !tag);
        let envelope = tag.map_or(Envelope::PLAIN, |tag| Envelope::tagged(tag).with_data(!tag));
        let filter = tag.map_or(Filter::PLAIN, Filter::tagged);

        let receive = self.far.receive(filter, &slices(&target, &into)).unwrap();
        if inject {
            self.near.inject(self.to_far, envelope, &expected).unwrap();
        } else {
            let send = self
                .near
                .send(self.to_far, envelope, &slices(&source, &from));
            let send = send.unwrap();
            let sent = done(&mut self.near, send);
            let seen = (sent.operation, sent.kind, sent.length, sent.peer);
            assert_eq!(seen, (Some(send), Kind::Send, size, Some(self.to_far)));
        }
        source.write(0, &vec![0; source.len()]).unwrap();
        let got = done(&mut self.far, receive);
        assert_eq!((got.operation, got.kind), (Some(receive), Kind::Receive));
        let seen = (got.length, got.peer, got.tag, got.data);
        assert_eq!(seen, (size, Some(self.to_near), tag, data));
        check(&target, &into, &expected);
        self.messages += 1;
    }

    fn put_and_get(&mut self, size: usize, parts: usize, data: Option<u64>, inject: bool) {
        let (ranges, whole) = (layout(size, parts), layout(size, 1));
        let source = holding(&pattern(size + parts, size + 2 * MARGIN));
        let (target, expected) = (blank(source.len()), gathered(&source, &ranges));
        let exposed = self.pair.far.expose(&target, Access::ReadWrite).unwrap();
        let place = exposed.key().at(MARGIN);

        self.one_sided += 1;
        if inject {
            let near = &mut self.near;
            near.inject_put(self.to_far, place, &expected, data)
                .unwrap();
            counted(near, Counter::Transmit, self.messages + self.one_sided);
        } else {
            let put = self
                .near
                .put(self.to_far, place, &slices(&source, &ranges), data);
            let put = put.unwrap();
            assert!(self.near.wait_reusable(put, PATIENCE).unwrap());
            source.write(0, &vec![0; source.len()]).unwrap();
            let put = done(&mut self.near, put);
            assert_eq!(
                (put.kind, put.length, put.peer),
                (Kind::Put, size, Some(self.to_far))
            );
        }
        check(&target, &whole, &expected);
        if data.is_some() {
            let got = self.far.wait_any(PATIENCE).unwrap().into_result().unwrap();
            let seen = (got.operation, got.kind, got.length, got.peer, got.data);
            assert_eq!(
                seen,
                (None, Kind::PutArrived, size, Some(self.to_near), data)
            );
        }

        let copy = blank(source.len());
        let get = self.near.get(self.to_far, place, &slices(&copy, &ranges));
        let got = done(&mut self.near, get.unwrap());
        assert_eq!((got.kind, got.length), (Kind::Get, size));
        check(&copy, &ranges, &expected);
        self.one_sided += 1;
    }

    fn run(&mut self) {
        for size in sizes() {
            let word = Some(u64::MAX - size as u64);
            self.message(size, [1, 1], None, false);
            self.message(size, [3, 5], word, false);
            self.put_and_get(size, 1, None, false);
            self.put_and_get(size, 3, word, false);
            if size <= MAX_INJECT {
                self.message(size, [1, 2], None, true);
                self.message(size, [1, 1], word, true);
                self.put_and_get(size, 1, None, true);
                self.put_and_get(size, 1, word, true);
            }
        }
        let (messages, one_sided) = (self.messages, self.one_sided);
        assert_eq!(
            counted(&mut self.far, Counter::Served, one_sided),
            (one_sided, 0)
        );
        assert_eq!(counted(&mut self.far, Counter::Receive, 0), (messages, 0));
        assert_eq!(counted(&mut self.far, Counter::Transmit, 0), (0, 0));
        assert_eq!(
            counted(&mut self.near, Counter::Transmit, 0),
            (messages + one_sided, 0)
        );
        assert!(self.near.wait_any(AT_ONCE).is_none() && self.far.wait_any(AT_ONCE).is_none());
    }
}

#[rstest]
fn every_transfer_at_every_size_on_four_contexts(
    #[values(Ground::Tcp, Ground::SoftFabric)] ground: Ground,
) {
    on(ground, || {
        let pair = &Pair::new(4);
        std::thread::scope(|scope| {
            for index in 0..4 {
                let mut sweep = Sweep {
                    pair,
                    near: pair.near.context(index).unwrap(),
                    far: pair.far.context(3 - index).unwrap(),
                    to_far: pair.to_far.context(3 - index),
                    to_near: pair.to_near.context(index),
                    messages: 0,
                    one_sided: 0,
                };
                scope.spawn(move || sweep.run());
            }
        });
    });
}

#[rstest]
fn transfers_of_many_chunks_cross_both_ways_and_use_several_lanes(
    #[values(Ground::Tcp, Ground::SoftFabric)] ground: Ground,
) {
    on(ground, || {
        const SIZE: usize = (13 << 20) + 5;
        let pair = Pair::new(1);
        let ((mut near, mut far), to_far) = (pair.contexts(0), pair.to_far.context(0));
        let [ours, theirs] = [1, 2].map(|seed| holding(&pattern(seed, SIZE)));
        let [put_here, got, received] = [(); 3].map(|()| blank(SIZE));
        let writable = pair.far.expose(&put_here, Access::Write).unwrap();
        let readable = pair.far.expose(&theirs, Access::Read).unwrap();

        until("both directions have taken on lanes", || {
            let receive = near.receive(Filter::PLAIN, &[received.all()]).unwrap();
            let put = near.put(to_far, writable.key().at(0), &[ours.all()], None);
            let get = near.get(to_far, readable.key().at(0), &[got.all()]);
            let send = far.send(pair.to_near.context(0), Envelope::PLAIN, &[theirs.all()]);
            for operation in [put.unwrap(), get.unwrap(), receive] {
                done(&mut near, operation);
            }
            done(&mut far, send.unwrap());
            assert!(contents(&put_here) == contents(&ours));
            assert!(
                contents(&got) == contents(&theirs) && contents(&received) == contents(&theirs)
            );

            let busy_lanes = |status: &braid::Status| {
                let lanes = status.lanes.iter();
                lanes.filter(|(lane, _)| lane.bytes > 1 << 20).count()
            };
            let statuses = near.status(to_far);
            let spread = statuses.iter().filter(|status| busy_lanes(status) > 1);
            spread.count() == 2
        });
    });
}

#[rstest]
fn detached_puts_are_awaited_by_a_counter_with_no_call_at_the_target(
    #[values(Ground::Tcp, Ground::SoftFabric)] ground: Ground,
) {
    on(ground, || {
        // More than a context has room for at once.
        const PUTS: usize = 6000;
        let pair = Pair::new(1);
        let (mut near, to_far) = (pair.near.context(0).unwrap(), pair.to_far.context(0));
        let size_of = |put: usize| if put.is_multiple_of(16) { 20_000 } else { 100 };
        let source = holding(&pattern(1, (0..PUTS).map(size_of).sum()));
        let target = blank(source.len());
        let exposed = pair.far.expose(&target, Access::Write).unwrap();
        let counts = Counts {
            successes: 1000,
            errors: 5,
        };
        near.set_counts(Counter::Transmit, counts);

        let mut start = 0;
        for size in (0..PUTS).map(size_of) {
            let (place, from) = (exposed.key().at(start), [source.slice(start..start + size)]);
            let mut put = None;
            until("there is room", || {
                put = near.put(to_far, place, &from, None).ok();
                put.is_some()
            });
            near.detach(put.unwrap()).unwrap();
            start += size;
        }
        let total = PUTS as u64 + 1005;
        assert_eq!(counted(&mut near, Counter::Transmit, total), (total - 5, 5));
        assert!(contents(&target) == contents(&source));
        assert!(near.wait_any(AT_ONCE).is_none());
        assert!(
            near.wait_counts(Counter::Transmit, total + 1, A_WHILE)
                .is_none()
        );
    });
}

#[rstest]
fn sixty_four_contexts_each_get_their_own(
    #[values(Ground::Tcp, Ground::SoftFabric)] ground: Ground,
) {
    on(ground, || {
        use nix::sys::resource::{Resource::RLIMIT_NOFILE, getrlimit, setrlimit};
        let (_, most) = getrlimit(RLIMIT_NOFILE).unwrap();
        setrlimit(RLIMIT_NOFILE, most, most).unwrap();

        let pair = Pair::new(64);
        let mut contexts: Vec<_> = (0..64).map(|index| pair.contexts(index)).collect();
        for (index, (near, _)) in contexts.iter_mut().enumerate() {
            let to = pair.to_far.context((index + 1) % 64);
            near.inject(to, Envelope::PLAIN, &[index as u8]).unwrap();
        }
        for (index, (near, far)) in contexts.iter_mut().enumerate() {
            let ((got, bytes), sender) = (take(far, Filter::PLAIN), (index + 63) % 64);
            assert_eq!(got.peer, Some(pair.to_near.context(sender)));
            assert_eq!(bytes, [sender as u8]);
            assert_eq!(counted(far, Counter::Receive, 0), (1, 0));
            assert_eq!(counted(near, Counter::Transmit, 1), (1, 0));
        }
    });
}

//! Atomics against a model of each operation.

use std::fmt::Debug;

use braid::endpoint::{
    Access, Atomic, Context, Counter, Kind, MAX_ATOMIC_BYTES, PeerContext, Region, Value,
};
use rstest::rstest;
use zerocopy::IntoBytes;

use crate::ground::{Ground, on};
use crate::pair::*;

fn values<T: Value>(region: &Region) -> Vec<T> {
    let offsets = (0..region.len()).step_by(size_of::<T>());
    offsets.map(|offset| region.load(offset).unwrap()).collect()
}

type Model<T> = (Atomic, fn(T, T) -> T);

/// Tries each form of each operation, on one value and on lists. Returns how many it began.
fn try_all<T: Value + Debug + PartialEq>(
    (pair, near, to): (&Pair, &mut Context, PeerContext),
    samples: [T; 5],
    models: &[Model<T>],
) -> u64 {
    let mut begun = 0;
    for count in [1, 25, MAX_ATOMIC_BYTES / size_of::<T>()] {
        // One more value than is addressed, at each end. 25 give every pair of samples.
        let before: Vec<T> = (0..count + 2).map(|index| samples[index % 5]).collect();
        let operands: Vec<T> = (0..count)
            .map(|index| samples[(index / 5 + 2) % 5])
            .collect();
        let (target, old) = (holding(before.as_bytes()), blank(count * size_of::<T>()));
        let exposed = pair.far.expose(&target, Access::ReadWrite).unwrap();
        let place = exposed.key().at(size_of::<T>());
        let after = |change: &dyn Fn(usize, T) -> T| {
            let mut after = before.clone();
            (0..count).for_each(|index| after[index + 1] = change(index, before[index + 1]));
            after
        };

        for &(atomic, model) in models {
            assert!(atomic.supports::<T>());
            for form in ["fetching", "plain", "injected"] {
                target.write(0, before.as_bytes()).unwrap();
                old.write(0, &vec![0x55; old.len()]).unwrap();
                let so_far = near.counts(Counter::Transmit).successes;
                let operation = match form {
                    "fetching" => Some(near.fetch_atomic(to, place, atomic, &operands, old.all())),
                    _ if atomic == Atomic::Read => continue,
                    "plain" => Some(near.atomic(to, place, atomic, &operands)),
                    _ => near
                        .inject_atomic(to, place, atomic, &operands)
                        .err()
                        .map(Err),
                };
                if let Some(operation) = operation {
                    let got = done(near, operation.unwrap());
                    assert_eq!((got.kind, got.length), (Kind::Atomic, old.len()));
                }
                assert_eq!(
                    counted(near, Counter::Transmit, so_far + 1),
                    (so_far + 1, 0)
                );
                let expected = after(&|index, value| model(value, operands[index]));
                assert_eq!(values::<T>(&target), expected, "{form} {atomic:?}");
                if form == "fetching" {
                    assert_eq!(values::<T>(&old), before[1..=count], "{atomic:?}");
                }
                begun += 1;
            }
        }

        target.write(0, before.as_bytes()).unwrap();
        let is_right = |index: usize| index.is_multiple_of(2);
        let guess = |index: usize| before[index + usize::from(is_right(index))];
        let guesses: Vec<T> = (0..count).map(guess).collect();
        let swap = near.compare_swap(to, place, &guesses, &operands, old.all());
        done(near, swap.unwrap());
        let expected = after(&|index, value| {
            if is_right(index) {
                operands[index]
            } else {
                value
            }
        });
        assert_eq!(values::<T>(&target), expected);
        assert_eq!(values::<T>(&old), before[1..=count]);
        begun += 1;
    }
    begun
}

macro_rules! models {
    ($sum:expr $(, $more:expr)*) => {
        &[
            (Atomic::Sum, $sum),
            (Atomic::Min, |value, operand| if operand < value { operand } else { value }),
            (Atomic::Max, |value, operand| if operand > value { operand } else { value }),
            (Atomic::Read, |value, _| value),
            (Atomic::Swap, |_, operand| operand),
            $($more),*
        ]
    };
}

macro_rules! try_integer {
    ($scene:expr, $type:ty) => {
        try_all::<$type>(
            $scene,
            [0, 6, <$type>::MAX, !4, <$type>::MAX / 2 + 3],
            models!(
                |value, operand| value.wrapping_add(operand),
                (Atomic::And, |value, operand| value & operand),
                (Atomic::Or, |value, operand| value | operand),
                (Atomic::Xor, |value, operand| value ^ operand)
            ),
        )
    };
}

#[rstest]
fn every_operation_on_every_type_on_four_contexts(
    #[values(Ground::Tcp, Ground::SoftFabric)] ground: Ground,
) {
    on(ground, || {
        let pair = &Pair::new(4);
        let try_on = |index: usize| {
            let ((near, far), to) = (&mut pair.contexts(index), pair.to_far.context(index));
            let floats = [0.0, 1.5, -2.25, 1e30, -7.0];
            let begun = try_integer!((pair, near, to), i32)
                + try_integer!((pair, near, to), u32)
                + try_integer!((pair, near, to), i64)
                + try_integer!((pair, near, to), u64)
                + try_all::<f32>((pair, near, to), floats, models!(|a, b| a + b))
                + try_all(
                    (pair, near, to),
                    floats.map(f64::from),
                    models!(|a, b| a + b),
                );
            assert_eq!(counted(far, Counter::Served, 0), (begun, 0));
        };
        std::thread::scope(|scope| {
            for index in 0..4 {
                scope.spawn(move || try_on(index));
            }
        });
    });
}

/// Each far context is served by a thread of its own, so the additions really do meet.
#[rstest]
fn four_threads_adding_to_one_counter_lose_nothing(
    #[values(Ground::Tcp, Ground::SoftFabric)] ground: Ground,
) {
    on(ground, || {
        const ADDS: u64 = 1500;
        const COUNTERS: usize = MAX_ATOMIC_BYTES / 8;
        let (pair, counters) = (&Pair::new(4), blank(MAX_ATOMIC_BYTES));
        let exposed = pair.far.expose(&counters, Access::ReadWrite).unwrap();
        let place = exposed.key().at(0);
        let add = |index: usize| {
            let (mut near, to) = (
                pair.near.context(index).unwrap(),
                pair.to_far.context(index),
            );
            let old = blank(ADDS as usize * 8);
            for at in (0..old.len()).step_by(8) {
                let fetch =
                    near.fetch_atomic(to, place, Atomic::Sum, &[1u64], old.slice(at..at + 8));
                near.detach(fetch.unwrap()).unwrap();
                near.inject_atomic(to, place, Atomic::Sum, &[1u64; COUNTERS])
                    .unwrap();
            }
            assert_eq!(
                counted(&mut near, Counter::Transmit, 2 * ADDS),
                (2 * ADDS, 0)
            );
            let fetched = values::<u64>(&old);
            assert!(fetched.is_sorted(), "one context's atomics are in order");
            fetched
        };
        let mut fetched: Vec<u64> = std::thread::scope(|scope| {
            for index in 0..4 {
                let mut far = pair.far.context(index).unwrap();
                scope.spawn(move || counted(&mut far, Counter::Served, 2 * ADDS));
            }
            let adders = [0, 1, 2, 3].map(|index| scope.spawn(move || add(index)));
            adders
                .into_iter()
                .flat_map(|adder| adder.join().unwrap())
                .collect()
        });
        let totals = values::<u64>(&counters);
        assert_eq!(totals[0], 8 * ADDS);
        assert_eq!(totals[1..], [4 * ADDS; COUNTERS - 1]);
        fetched.sort_unstable();
        fetched.dedup();
        assert_eq!(fetched.len() as u64, 4 * ADDS, "two fetches saw one value");
    });
}

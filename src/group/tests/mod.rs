mod schedules;

use super::wire::{self, Call, News, Notice};
use super::{Group, Reduction};
use crate::error::error;

#[test]
fn floats_have_one_nan_and_ordered_zeros() {
    let odd_nan = f64::from_bits(0xfff8_0000_0000_0123);
    let bits = |reduction: Reduction| {
        let mut left = [0.0, -0.0, odd_nan, 1.0, f64::INFINITY, 2.0];
        reduction.apply(&mut left, &[-0.0, 0.0, 1.0, odd_nan, -f64::INFINITY, 3.0]);
        left.map(f64::to_bits)
    };
    let (nan, infinity) = (f64::NAN, f64::INFINITY);
    let least = [-0.0, -0.0, nan, nan, -infinity, 2.0];
    assert_eq!(bits(Reduction::Min), least.map(f64::to_bits));
    let greatest = [0.0, 0.0, nan, nan, infinity, 3.0];
    assert_eq!(bits(Reduction::Max), greatest.map(f64::to_bits));
    let sums = [0.0, 0.0, nan, nan, nan, 5.0];
    assert_eq!(bits(Reduction::Sum), sums.map(f64::to_bits));
}

#[test]
fn version_1_is_pinned() {
    let membership = wire::membership(&[0, 2, 300]);
    let calls = [
        Call::Commit { membership },
        Call::Barrier,
        Call::allreduce::<[u8; 3]>(None, 5),
        Call::allreduce::<i32>(Some(Reduction::Min), 5),
        Call::allreduce::<u64>(Some(Reduction::Max), 5),
        Call::allreduce::<f64>(Some(Reduction::Sum), 5),
    ];
    let mut lines = calls
        .map(|call| format!("{:016x}\n", call.stamp(7)))
        .concat();
    for group in [Group(9), Group::ALL, wire::NOTICES] {
        lines += &format!("{:016x}\n", wire::tag(3, group));
    }
    let failures = [error!(Remote, "gone"), error!(InvalidUsage, "odd")];
    let failures = failures.map(|error| News::Failure { sequence: 4, error });
    for news in failures
        .into_iter()
        .chain([News::Proposal { membership: 6 }])
    {
        let (group, sender) = (Group(1), 2);
        let bytes = Notice {
            group,
            sender,
            news,
        }
        .encode();
        assert_eq!(Notice::decode(&bytes).unwrap().encode(), bytes);
        lines += &format!("{}\n", bytes.escape_ascii());
    }
    assert_eq!(lines, include_str!("version-1.txt"));
}

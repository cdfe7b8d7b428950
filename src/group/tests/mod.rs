mod schedules;

use super::wire::{Introduction, News, Notice, VERSION};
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
fn an_introduction_of_another_version_or_length_is_refused() {
    let refusal = |version: u32, length| {
        let mut bytes = version.to_le_bytes().to_vec();
        bytes.resize(length, 0);
        Introduction::decode(3, &bytes)
            .err()
            .map(|why| why.to_string())
    };
    let length = size_of::<Introduction>();
    assert_eq!(refusal(VERSION, length), None);
    assert!(
        refusal(VERSION, length + 1)
            .unwrap()
            .contains("not making a job")
    );
    let both = format!("version 9 of braid's protocol, and this rank by version {VERSION}");
    assert!(refusal(9, 20).unwrap().contains(&both));
}

#[test]
fn a_notice_survives_the_wire_and_a_damaged_one_is_an_error() {
    let failures = [error!(Remote, "gone"), error!(InvalidUsage, "odd")];
    let failures = failures.map(|error| News::Failure { sequence: 4, error });
    for news in failures
        .into_iter()
        .chain([News::Proposal { membership: 6 }])
    {
        let (group, sender) = (Group(1), 2);
        let mut bytes = Notice {
            group,
            sender,
            news,
        }
        .encode();
        assert_eq!(Notice::decode(&bytes, 3).unwrap().encode(), bytes);
        assert!(Notice::decode(&bytes, 2).is_err());
        bytes[0] = 9;
        assert!(Notice::decode(&bytes, 3).is_err());
    }
}

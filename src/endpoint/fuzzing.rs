//! Fuzzes what endpoints decode. No address that comes of it is dialled.

use braid_fuzz::Target;
use zerocopy::IntoBytes;

use super::wire::{EARLY_COST, Header, kind, read_lengths, split_frame, write_lengths};
use super::{Address, Key, MAX_CONTEXTS, MAX_INJECT, MAX_PARTS};

pub const ADDRESS: Target = Target {
    name: "endpoint address",
    seeds: || {
        let address = Address::new(crate::setup::fuzzing::handle(), 2);
        vec![address.to_bytes().into()]
    },
    body: |input| {
        let check = |address: Address| {
            assert_eq!(address.to_bytes(), input);
            assert!((1..=MAX_CONTEXTS).contains(&address.contexts()) && address.handle().is_ok());
        };
        Address::from_bytes(input).map(check).is_ok()
    },
};

pub const KEY: Target = Target {
    name: "region key",
    seeds: || vec![b"braid-k\x0012345678".into()],
    body: |input| {
        let check = |key: Key| assert_eq!(Key::from_bytes(&key.to_bytes()).ok(), Some(key));
        Key::from_bytes(input).map(check).is_ok()
    },
};

pub const FRAMES: Target = Target {
    name: "endpoint frames",
    seeds: || {
        let mut lengths = Vec::new();
        write_lengths([1, 1 << 20, 1 << 56].into_iter(), &mut lengths);
        let frame = |kind, body: &[u8]| {
            let mut header = Header::new(kind, 1);
            header.body = (body.len() as u32).into();
            [header.as_bytes(), body].concat()
        };
        vec![
            [frame(kind::MESSAGE, b"hello"), frame(kind::DONE, b"")].concat(),
            frame(kind::OFFER, &lengths),
        ]
    },
    body: |input| {
        let (mut rest, mut again) = (input, Vec::new());
        while let Ok((header, body)) = split_frame(&mut rest) {
            assert!(body.len() <= MAX_INJECT && header.cost() <= EARLY_COST + body.len());
            let envelope = header.envelope();
            assert_eq!(Header::new(0, 0).enclosing(envelope).envelope(), envelope);
            let mut body = body.to_vec();
            if let Ok(lengths) = read_lengths(&body, 2 * MAX_PARTS) {
                let sum = lengths.iter().copied().try_fold(0, usize::checked_add);
                assert!(sum.is_some_and(|sum| sum > 0) && !lengths.contains(&0));
                write_lengths(lengths.into_iter(), &mut body);
            }
            again.extend([header.as_bytes(), &body].concat());
        }
        assert!(input.starts_with(&again));
        !again.is_empty()
    },
};

//! The credits that the sender may still need, in their wire form.

use arrayvec::ArrayVec;
use zerocopy::little_endian::{I32, U32};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use super::ring::Ring;
use crate::limits::MAX_GROUP;
use crate::proto::{CREDIT_SPAN, Credit, Room, Target};

/// The sender needs no address: the receiver places each piece itself.
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
struct WireTarget {
    size: U32,
    tag: I32,
}

#[derive(Default)]
struct Slot {
    number: u32,
    /// Empty until the slot is first used.
    targets: ArrayVec<WireTarget, MAX_GROUP>,
}

pub struct CreditRing(Ring<Slot, CREDIT_SPAN>);

impl CreditRing {
    pub fn new() -> Self {
        Self(Ring::new())
    }

    pub fn store(&mut self, number: u32, targets: impl Iterator<Item = Target>) {
        let targets = targets.map(|target| WireTarget {
            size: target.size.into(),
            tag: target.tag.into(),
        });
        *self.0.at(number) = Slot {
            number,
            targets: targets.collect(),
        };
    }

    pub fn body(&mut self, number: u32) -> &[u8] {
        self.0.at(number).targets.as_bytes()
    }

    /// `None` if `body` is no credit.
    pub fn accept(&mut self, number: u32, body: &[u8]) -> Option<()> {
        let targets = <[WireTarget]>::ref_from_bytes(body)
            .ok()
            .filter(|targets| !targets.is_empty())?;
        *self.0.at(number) = Slot {
            number,
            targets: targets.try_into().ok()?,
        };
        Some(())
    }

    pub fn read(&self, number: u32, into: &mut Credit) -> bool {
        let is_present = |slot: &&Slot| slot.number == number && !slot.targets.is_empty();
        let Some(slot) = self.0.get(number).filter(is_present) else {
            return false;
        };
        into.clear();
        into.extend(slot.targets.iter().map(|target| Room {
            size: target.size.get(),
            tag: target.tag.get(),
        }));
        true
    }
}

//! Credits, messages and pieces, as a connection and its lanes describe them to each other.

use arrayvec::ArrayVec;

use crate::limits::MAX_GROUP;
use crate::memory::{Keys, Span};

/// One posted buffer, as the sender is told of it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Target {
    pub address: u64,
    pub size: u32,
    pub tag: i32,
    pub keys: Keys,
}

impl Target {
    #[inline(always)]
    pub fn destination(&self, credit: u32, buffer: usize) -> Destination {
        Destination::Posted {
            credit,
            buffer: buffer as u8,
            address: self.address,
            keys: self.keys,
        }
    }
}

/// The buffers of one receive.
pub type Credit = ArrayVec<Target, MAX_GROUP>;

/// A message that has left before its credit. It belongs to the first buffer with its tag, from
/// the credit `from_credit` on, that no earlier one has taken.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Early {
    pub number: u32,
    pub from_credit: u32,
    pub tag: i32,
    /// Where it lies in both ends' windows.
    pub offset: u32,
}

#[derive(Clone, Copy, Debug)]
pub enum Destination {
    Posted {
        credit: u32,
        buffer: u8,
        address: u64,
        keys: Keys,
    },
    Early(Early),
}

impl Default for Destination {
    fn default() -> Self {
        Self::Early(Early::default())
    }
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Message {
    pub source: Span,
    pub keys: Keys,
    pub destination: Destination,
    /// How many pieces it is cut into.
    pub pieces: u8,
    /// Its source is our copy, so the host does not wait for its acknowledgement.
    pub copied: bool,
}

/// How a piece announces itself.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Announcement {
    /// The low bits of the credit's number.
    pub credit: u16,
    pub buffer: u8,
    pub pieces: u8,
    pub length: u32,
}

/// A piece that would finish a receive by itself: the one piece for its one buffer.
#[derive(Clone, Copy, Debug, Default)]
pub struct Whole {
    pub credit: u16,
    /// It is shorter than this, which is 0 if no piece would.
    pub below: u32,
}

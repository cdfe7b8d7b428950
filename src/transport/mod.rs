//! The lane interface: what a connection needs of queue pairs or streams.
//!
//! A lane delivers in order, and what it has not delivered by the time it is stopped it never
//! will. Nothing here blocks.

mod glance;
mod lanes;
mod message;
mod note;
pub mod tcp;
pub mod verbs;

pub use glance::Glance;
pub(crate) use glance::{only, surely};
pub use lanes::{Inbox, LaneFailure, LaneId, Lanes, Posted, Pulse, ReceiveLanes, SendLanes};
pub use message::{Announcement, Credit, Destination, Early, Message, Target, Whole};
pub use note::{CreditSet, NOTE_BYTES, Note, Parting};

use crate::limits::MAX_REQUESTS;

/// Credits are numbered from here, so that every connection soon crosses the wrap.
pub const FIRST_CREDIT: u32 = u32::MAX - 500;

/// The largest message that may be copied, and so leave before its credit comes.
pub const COPY_LIMIT: u32 = 16 << 10;

/// How much may be copied and not yet consumed by the receiver.
pub const WINDOW_BYTES: u32 = 128 << 10;
pub const WINDOW_MESSAGES: usize = 256;

/// How far the receiver's credits can run ahead of the first that the sender lacks: its open
/// receives, and those that copied messages have finished.
pub const CREDIT_SPAN: usize = MAX_REQUESTS + WINDOW_MESSAGES;

/// A hash by which a record that a NIC writes shows that it is whole.
#[inline]
fn mix(hash: u64, word: u64) -> u64 {
    (hash ^ word)
        .wrapping_mul(0x9e37_79b9_7f4a_7c15)
        .rotate_left(29)
}

/// Not zero, so that untouched memory never passes for a record.
const MIX_SEED: u64 = u64::from_le_bytes(*b"braid-v1");

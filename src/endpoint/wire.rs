//! What endpoints say to each other. Numbers are little-endian.
//!
//! Every connection begins with a [`Hello`]. After that, each message of a control connection is
//! a run of frames, and a bulk connection carries bare payload in the order that it was pulled.

use arrayvec::ArrayVec;
use zerocopy::little_endian::{U16, U32, U64};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes, KnownLayout};

use super::{Address, Envelope, MAX_INJECT, MAX_PARTS};
use crate::error::{Error, Result, error};

/// The longest message of a control connection. Above 16 KiB, TCP would wait for credits.
pub const SLOT_BYTES: usize = MAX_INJECT + 64;

/// Both ends cut what is pulled into messages of this size, so that a policy can learn as it goes.
pub const CHUNK_BYTES: usize = 4 << 20;

/// What an early message or a put's completion data costs beyond its body.
pub const EARLY_COST: usize = 64;

/// Unfinished puts, gets and atomics of one context at another.
pub const WINDOW: usize = 256;

/// Of one transfer. No machine maps more, and sums of lengths cannot overflow.
const MAX_LENGTH: u64 = 1 << 56;

#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct Hello {
    pub is_bulk: u8,
    pub from_context: U16,
    pub to_context: U16,
    pub from: [u8; Address::BYTES],
}

/// The kinds of frame. Lengths in a body are 64 bits each.
pub mod kind {
    /// The other direction is connected, so operations may begin.
    pub const WELCOME: u8 = 1;
    /// The body is a whole message.
    pub const MESSAGE: u8 = 2;
    /// The body has the lengths of a message's parts. `PULL` or `DONE` answers.
    pub const OFFER: u8 = 3;
    /// The body is a whole put. `DONE` answers.
    pub const PUT: u8 = 4;
    /// The body has the lengths of a put's parts. `PULL` answers, unless it is refused; then `DONE`.
    pub const PUT_OFFER: u8 = 5;
    /// `DONE` answers, with `length` bytes.
    pub const GET: u8 = 6;
    /// As `PULL`, from a region. `DONE` answers, and empty messages stand in for what is refused.
    pub const GET_PULL: u8 = 7;
    /// The body has the lengths of the extents that are awaited next on the bulk connection.
    pub const PULL: u8 = 8;
    /// The body has the operands for `length` bytes. `DONE` answers, with any that are fetched.
    pub const ATOMIC: u8 = 9;
    /// `code` is 0 or a refusal.
    pub const DONE: u8 = 10;
    /// Takes back an `OFFER` that no receive has taken.
    pub const WITHDRAW: u8 = 11;
    /// `length` bytes of the room for early messages are free again.
    pub const REFUND: u8 = 12;
    /// Asks for a bulk connection.
    pub const DIAL: u8 = 13;
}

pub mod flag {
    pub const TAGGED: u8 = 1;
    pub const DATA: u8 = 2;
    pub const FETCH: u8 = 4;
    /// A context's get from itself on behalf of a receive, which is not counted as served.
    pub const OWN: u8 = 8;
}

#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct Header {
    pub kind: u8,
    pub flags: u8,
    /// An atomic operation, or a refusal.
    pub code: u8,
    /// The type of an atomic's values.
    pub value: u8,
    pub body: U32,
    /// The initiator's name for the operation.
    pub id: U64,
    /// A message's tag, or a region's key.
    pub label: U64,
    pub offset: U64,
    pub length: U64,
    pub data: U64,
}

impl Header {
    pub fn new(kind: u8, id: u64) -> Self {
        Self {
            kind,
            id: id.into(),
            ..Self::new_zeroed()
        }
    }

    pub fn done(id: u64, outcome: std::result::Result<(), Refusal>) -> Self {
        Self {
            code: outcome.err().map_or(0, |refusal| refusal as u8),
            ..Self::new(kind::DONE, id)
        }
    }

    pub fn enclosing(mut self, envelope: Envelope) -> Self {
        if let Some(tag) = envelope.tag {
            (self.flags, self.label) = (self.flags | flag::TAGGED, tag.into());
        }
        if let Some(data) = envelope.data {
            (self.flags, self.data) = (self.flags | flag::DATA, data.into());
        }
        self
    }

    pub fn has(&self, flag: u8) -> bool {
        self.flags & flag != 0
    }

    pub fn envelope(&self) -> Envelope {
        Envelope {
            tag: self.has(flag::TAGGED).then_some(self.label.get()),
            data: self.has(flag::DATA).then_some(self.data.get()),
        }
    }

    /// What the frame takes of the room for early messages.
    pub fn cost(&self) -> usize {
        match self.kind {
            kind::MESSAGE | kind::OFFER => EARLY_COST + self.body.get() as usize,
            kind::PUT | kind::PUT_OFFER if self.has(flag::DATA) => EARLY_COST,
            _ => 0,
        }
    }
}

/// Takes the first frame off a control message.
pub fn split_frame<'a>(bytes: &mut &'a [u8]) -> Result<(&'a Header, &'a [u8])> {
    let mut split = || {
        let (header, rest) = Header::ref_from_prefix(bytes).ok()?;
        let (body, rest) = rest.split_at_checked(header.body.get() as usize)?;
        *bytes = rest;
        (body.len() <= MAX_INJECT).then_some((header, body))
    };
    split().ok_or_else(|| violation("a frame of an impossible length"))
}

/// Enough for one list cut at the boundaries of another.
pub type Lengths = ArrayVec<usize, { 2 * MAX_PARTS }>;

/// There is at least one length, and none is zero.
pub fn read_lengths(body: &[u8], most: usize) -> Result<Lengths> {
    let is_possible = |length: &U64| (1..=MAX_LENGTH).contains(&length.get());
    <[U64]>::ref_from_bytes(body)
        .ok()
        .filter(|list| (1..=most).contains(&list.len()) && list.iter().all(is_possible))
        .map(|list| list.iter().map(|length| length.get() as usize).collect())
        .ok_or_else(|| violation("an impossible list of lengths"))
}

pub fn write_lengths(lengths: impl Iterator<Item = usize>, body: &mut Vec<u8>) {
    body.clear();
    body.extend(lengths.flat_map(|length| (length as u64).to_le_bytes()));
}

#[cold]
pub fn violation(what: &str) -> Error {
    error!(Remote, "the peer broke the protocol with {what}")
}

/// Why the target did not do an operation.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Refusal {
    Withdrawn = 1,
    UnknownKey = 2,
    OutOfRange = 3,
    Forbidden = 4,
    Misaligned = 5,
    OnGpu = 6,
    Unsupported = 7,
    Unregistered = 8,
}

impl Refusal {
    pub fn explain(code: u8) -> &'static str {
        match code {
            2 => "the key is unknown there, or has been revoked",
            3 => "the range is not within the region",
            4 => "the region is not exposed for that access",
            5 => "the values are not aligned to their size",
            6 => "the region is GPU memory",
            7 => "it does not support that operation on that type",
            8 => "memory could not be registered; the peer's log says why",
            _ => "it gave no known reason",
        }
    }
}

//! The header before everything on a lane, and the limits that both ends must agree on.

use zerocopy::little_endian::{I32, U32, U64};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes, KnownLayout};

use crate::proto::{Announcement, LaneId, Message};

/// The largest message that may be copied, and so leave before its credit comes.
pub const COPY_LIMIT: u32 = 16 << 10;

/// How much may be copied and not yet consumed by the receiver.
pub const WINDOW_BYTES: u32 = 128 << 10;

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

#[derive(Clone, Copy, Debug, Default)]
pub struct Destination {
    /// The posted buffer, unless it is `early`.
    pub credit: u32,
    pub buffer: u8,
    pub early: Option<Early>,
    /// Its entry in the window, if its source is a copy there.
    pub copy: Option<u32>,
}

/// A piece of a message that had its credit.
pub const PIECE: u8 = 1;
/// A whole message that left before its credit.
pub const EARLY: u8 = 2;
/// Followed by a size and a tag for each buffer.
pub const CREDIT: u8 = 3;
/// Followed by an [`Acknowledgement`] for each of some lanes.
pub const ACKNOWLEDGEMENTS: u8 = 4;
pub const NOTE: u8 = 5;
pub const PROBE: u8 = 6;

/// The sender's host waits for this piece's acknowledgement.
const AWAITED: u8 = 1;
/// Earlier pieces were in flight when this one left, so more are likely to follow. A hint, which a
/// receiver may ignore.
const PIPELINED: u8 = 2;
/// Later pieces may wait in the sender's kernel until the receiver's has acknowledged this one.
const GATHERING: u8 = 4;

/// The longest body of anything but a message.
pub const MAX_BODY: usize = 128;

#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct Header {
    pub kind: u8,
    flags: u8,
    buffer: u8,
    reserved: u8,
    /// Bytes that follow.
    pub length: U32,
    pub credit: U32,
    pub offset: U32,
    tag: I32,
    /// An early message's, or else what a piece announces as its message's pieces.
    number: U32,
}

pub const HEADER_BYTES: usize = size_of::<Header>();

#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct Acknowledgement {
    lane: U32,
    epoch: U32,
    /// All that have arrived on this life of the lane.
    pub pieces: U64,
}

impl Acknowledgement {
    pub fn new(id: LaneId, pieces: u64) -> Self {
        Self {
            lane: (id.lane as u32).into(),
            epoch: id.epoch.into(),
            pieces: pieces.into(),
        }
    }

    pub fn id(&self) -> LaneId {
        LaneId {
            lane: self.lane.get() as usize,
            epoch: self.epoch.get(),
        }
    }
}

impl Header {
    pub fn new(kind: u8, length: usize) -> Self {
        Self {
            kind,
            length: (length as u32).into(),
            ..Self::new_zeroed()
        }
    }

    pub fn of_piece(message: &Message<Destination>, offset: u32, length: u32) -> Self {
        let flags = if message.destination.copy.is_some() {
            0
        } else {
            AWAITED
        };
        let header = Self {
            flags,
            ..Self::new(PIECE, length as usize)
        };
        match message.destination.early {
            None => Self {
                buffer: message.destination.buffer,
                credit: message.destination.credit.into(),
                offset: offset.into(),
                number: u32::from(message.pieces_by(offset + length)).into(),
                ..header
            },
            Some(early) => Self {
                kind: EARLY,
                credit: early.from_credit.into(),
                offset: early.offset.into(),
                tag: early.tag.into(),
                number: early.number.into(),
                ..header
            },
        }
    }

    pub fn pipelined(self, pipelined: bool) -> Self {
        Self {
            flags: self.flags | if pipelined { PIPELINED } else { 0 },
            ..self
        }
    }

    pub fn gathering(self, gathering: bool) -> Self {
        Self {
            flags: self.flags | if gathering { GATHERING } else { 0 },
            ..self
        }
    }

    pub fn is_gathering(&self) -> bool {
        self.flags & GATHERING != 0
    }

    pub fn is_pipelined(&self) -> bool {
        self.flags & PIPELINED != 0
    }

    pub fn carries_message(&self) -> bool {
        matches!(self.kind, PIECE | EARLY)
    }

    pub fn is_awaited(&self) -> bool {
        self.flags & AWAITED != 0
    }

    pub fn announcement(&self) -> Announcement {
        Announcement {
            credit: self.credit.get() as u16,
            buffer: self.buffer.into(),
            pieces: self.number.get() as u16,
            length: self.length.get(),
        }
    }

    pub fn early(&self) -> Early {
        Early {
            number: self.number.get(),
            from_credit: self.credit.get(),
            tag: self.tag.get(),
            offset: self.offset.get(),
        }
    }
}

//! The header before everything on a lane.

use zerocopy::little_endian::{I32, U32, U64};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes, KnownLayout};

use crate::transport::{Announcement, Destination, Early, LaneId, Message};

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

/// The longest body of anything but a message.
pub const MAX_BODY: usize = 128;

#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct Header {
    pub kind: u8,
    flags: u8,
    buffer: u8,
    pieces: u8,
    /// Bytes that follow.
    pub length: U32,
    pub credit: U32,
    pub offset: U32,
    tag: I32,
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

    pub fn of_piece(message: &Message, offset: u32, length: u32) -> Self {
        let flags = if message.copied { 0 } else { AWAITED };
        let header = Self {
            flags,
            pieces: message.pieces,
            ..Self::new(PIECE, length as usize)
        };
        match message.destination {
            Destination::Posted { credit, buffer, .. } => Self {
                buffer,
                credit: credit.into(),
                offset: offset.into(),
                ..header
            },
            Destination::Early(early) => Self {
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
        let Self { buffer, pieces, .. } = *self;
        Announcement {
            credit: self.credit.get() as u16,
            buffer,
            pieces,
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn version_1_has_not_changed() {
        let early = Early {
            number: 6,
            from_credit: 3,
            tag: 5,
            offset: 4,
        };
        let message = Message {
            destination: Destination::Early(early),
            pieces: 1,
            ..Message::default()
        };
        let words: [U32; 6] = zerocopy::transmute!(Header::of_piece(&message, 0, 2));
        assert_eq!(words.map(U32::get), [0x0100_0102, 2, 3, 4, 5, 6]);
        assert_eq!(Header::new(PIECE, 0).pipelined(true).as_bytes()[1], 2);
        let words: [U32; 4] =
            zerocopy::transmute!(Acknowledgement::new(LaneId { lane: 1, epoch: 2 }, 3));
        assert_eq!(words.map(U32::get), [1, 2, 3, 0]);
    }
}

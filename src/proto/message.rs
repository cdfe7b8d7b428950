//! Credits, messages and pieces, as a half and its transport describe them to each other.

use arrayvec::ArrayVec;

use crate::error::{Error, error};
use crate::limits::{MAX_GROUP, MAX_REQUESTS};
use crate::memory::{Keys, Span};
use crate::schedule::Route;

/// Credits are numbered from here, so that every connection soon crosses the wrap.
pub const FIRST_CREDIT: u32 = u32::MAX - 500;

/// Messages of which a transport may keep a copy after their sends have finished.
pub const MAX_COPIES: usize = 256;

/// How far the receiver's credits can run ahead of the first that the sender lacks: its open
/// receives, and those that copies have finished.
pub const CREDIT_SPAN: usize = MAX_REQUESTS + MAX_COPIES;

/// One posted buffer, as the sender is told of it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Target {
    pub address: u64,
    pub size: u32,
    pub tag: i32,
    pub keys: Keys,
}

/// What matching a send needs of it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Room {
    pub size: u32,
    pub tag: i32,
}

impl From<Target> for Room {
    fn from(Target { size, tag, .. }: Target) -> Self {
        Self { size, tag }
    }
}

/// The buffers of one receive. NCCL calls it a clear-to-send.
pub type Credit = ArrayVec<Room, MAX_GROUP>;

/// A credit that the sender is filling.
#[derive(Clone, Default)]
pub struct Group {
    pub credit: Credit,
    route: Route,
    /// A bit for each buffer that no send has taken.
    unfilled: u8,
}

impl Group {
    /// `credit` has just been read.
    #[inline]
    pub fn open(&mut self) {
        self.unfilled = ((1u32 << self.credit.len()) - 1) as u8;
        self.route = Route::Undecided;
    }

    #[inline]
    pub fn is_filled(&self) -> bool {
        self.unfilled == 0
    }

    /// Takes the first unfilled buffer with this tag.
    #[inline]
    pub fn take(&mut self, tag: i32) -> Option<usize> {
        let is_unfilled = |buffer: usize| self.unfilled >> buffer & 1 != 0;
        let mut targets = self.credit.iter().enumerate();
        let (buffer, _) =
            targets.find(|&(buffer, target)| target.tag == tag && is_unfilled(buffer))?;
        self.unfilled &= !(1 << buffer);
        Some(buffer)
    }

    /// The route that all of its messages share, and how many they are.
    pub fn route(&mut self) -> (&mut Route, usize) {
        (&mut self.route, self.credit.len())
    }
}

/// `D` says where it goes, in its transport's terms.
#[derive(Clone, Copy, Debug, Default)]
pub struct Message<D> {
    pub source: Span,
    pub keys: Keys,
    pub destination: D,
    /// How many pieces it has been cut into so far.
    pub pieces: u16,
}

impl<D> Message<D> {
    /// What the piece that ends at this offset announces as [`Announcement::pieces`].
    #[inline]
    pub fn pieces_by(&self, end: u32) -> u16 {
        if end == self.source.len() {
            self.pieces
        } else {
            0
        }
    }
}

/// How a piece announces itself.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Announcement {
    /// The credit's number, of which only the bits of [`Self::CREDIT_MASK`] count.
    pub credit: u16,
    pub buffer: usize,
    /// How many the message has, in the piece that holds its last byte. In the others it is 0, since
    /// the sender may not have known yet. They arrive in any order.
    pub pieces: u16,
    pub length: u32,
}

impl Announcement {
    /// A slot of the ring of credits, and four bits that expose a stale piece.
    pub const CREDIT_MASK: u16 = 0xfff;
}

#[cold]
pub fn too_long(name: &str, sent: u32, room: u32) -> Error {
    error!(
        InvalidUsage,
        "{name}: a message of {sent} bytes is longer than its receive of {room}; check that all ranks \
         agree on the collective's size and on NCCL_PROTO and NCCL_ALGO"
    )
}

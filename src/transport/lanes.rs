//! The traits that each transport implements.

use super::{Announcement, Credit, Destination, Early, Glance, Message, Note, Target, Whole};
use crate::clock::Nanos;
use crate::error::Result;
use crate::memory::Span;

/// One life of a lane. Each replacement has a higher epoch.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct LaneId {
    pub lane: usize,
    pub epoch: u32,
}

/// What the peer's NIC or kernel, never its process, has shown of a lane.
#[derive(Clone, Copy, Debug, Default)]
pub struct Pulse {
    /// Changes whenever something is acknowledged.
    pub heard: u64,
    /// Something has been sent and is not known to have arrived.
    pub waiting: bool,
    /// The last round trip measured; 0 if none was.
    pub round_trip: Nanos,
}

#[derive(Clone, Debug)]
pub struct LaneFailure {
    pub lane: usize,
    pub evidence: String,
    /// It means a bug or misuse, which another lane would repeat.
    pub fatal: bool,
}

/// All lanes of one half. Dropping a `Lane` stops it at once, but may be slow.
pub trait Lanes {
    type Lane;

    /// Whether small messages are copied, and need not wait for their credit.
    const COPIES: bool;

    /// How long a healthy lane may go without an acknowledgement.
    const PATIENCE: Nanos;

    fn now(&self) -> Nanos;

    fn count(&self) -> usize;

    fn install(&mut self, id: LaneId, lane: Self::Lane);

    fn remove(&mut self, lane: usize) -> Option<Self::Lane>;

    /// Ends a lane at once. What it has delivered but `poll` has not reported is forgotten.
    fn stop(&mut self, lane: usize);

    /// Sends something that the peer's NIC or kernel will acknowledge; a whole packet if `full`.
    fn probe(&mut self, lane: usize, full: bool);

    fn pulse(&mut self, lane: usize) -> Pulse;

    /// Best effort: the note may be lost, or overtaken by a later one about the same lane.
    fn send_note(&mut self, lane: usize, note: &Note);

    fn take_notes(&mut self, into: &mut Vec<Note>);

    fn has_failures(&self) -> bool;

    fn take_failure(&mut self) -> Option<LaneFailure>;

    /// Whether a glance would miss nothing that `poll` does.
    fn can_glance(&self) -> bool {
        false
    }

    /// What to wait on for anything to arrive or leave. `None` if only polling will show it.
    fn sockets(&self) -> Option<&[libc::pollfd]> {
        None
    }

    /// Comes before an upkeep's poll.
    fn begin_upkeep(&mut self) {}

    /// Changes when a port of the device changes its state or address.
    fn port_changes(&self) -> u64 {
        0
    }
}

/// What became of a usual post.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Posted {
    Yes,
    /// It counts as posted, but the lane has failed.
    Refused,
    NoRoom,
}

impl Posted {
    /// From the answer of a post that reports a failure only through `has_failures`.
    #[inline(always)]
    pub(super) fn of(had_room: bool, lanes: &(impl Lanes + ?Sized)) -> Self {
        match had_room {
            true if lanes.has_failures() => Self::Refused,
            true => Self::Yes,
            false => Self::NoRoom,
        }
    }
}

pub trait SendLanes: Lanes {
    /// Reads a credit into `into` if it has arrived.
    fn credit(&self, number: u32, into: &mut Credit) -> bool;

    /// Takes a credit for one buffer, if it has arrived and the buffer `fits`. `into` may be
    /// written even if not.
    #[inline(always)]
    fn lone_credit(
        &self,
        number: u32,
        fits: impl FnOnce(i32, u32) -> bool,
        into: &mut Destination,
    ) -> Glance<()> {
        let mut credit = Credit::new();
        match (self.credit(number, &mut credit), &credit[..]) {
            (false, _) => Glance::Nothing,
            (true, [target]) if fits(target.tag, target.size) => {
                *into = target.destination(number, 0);
                Glance::Only(())
            }
            (true, _) => Glance::Unsure,
        }
    }

    /// Looks for credits, where they do not arrive by themselves. Completions wait for `poll`.
    fn fetch_credits(&mut self) {}

    /// The lane on which a message of this size would cost least, by joining those before it.
    fn favourite(&self, _size: u32) -> Option<usize> {
        None
    }

    /// Says whether the host is about to poll, so that copied messages may wait for company until it
    /// does. It holds until the next `poll` or `fetch_credits`.
    fn expect_poll(&mut self, _expected: bool) {}

    /// How many of the newest copied messages are waiting so.
    fn gathered(&self) -> u32 {
        0
    }

    /// `false` if the lane has no room for the piece now.
    fn post(&mut self, lane: usize, message: &Message, offset: u32, length: u32) -> bool;

    /// As `post`, for a message that is in one piece of this `length`, which is not 0.
    #[inline(always)]
    fn post_whole(&mut self, lane: usize, message: &Message, length: u32) -> Posted {
        Posted::of(self.post(lane, message, 0, length), self)
    }

    /// Calls `delivered` for each piece that has arrived, in each lane's order, with the lane and
    /// the time.
    fn poll(&mut self, delivered: impl FnMut(usize, Nanos));

    /// As `poll`, without the cost of the clock.
    fn poll_untimed(&mut self, mut delivered: impl FnMut(usize)) {
        self.poll(|lane, _| delivered(lane));
    }

    /// Polls in the hope of exactly one delivery, and returns its lane.
    fn glance(&mut self) -> Glance<usize> {
        Glance::Unsure
    }

    /// Whether all that was posted, and not gathered, will leave without further calls.
    fn is_flushed(&self) -> bool {
        true
    }
}

/// Where arriving pieces go. An error means that the peer has broken the protocol.
pub trait Inbox {
    /// The memory for a piece, on transports that place it themselves.
    fn locate(&mut self, piece: Announcement, offset: u32) -> Result<Span>;

    fn arrived(&mut self, lane: usize, piece: Announcement) -> Result<()>;

    /// As `arrived`, for less, if the piece is all of its message. `false` changes nothing.
    fn arrived_whole(&mut self, _lane: usize, _credit: u16, _buffer: u8, _length: u32) -> bool {
        false
    }

    fn locate_early(&mut self, early: Early, length: u32) -> Result<Span>;

    fn arrived_early(&mut self, lane: usize, early: Early, length: u32) -> Result<()>;
}

pub trait ReceiveLanes: Lanes {
    /// Keeps a credit for as long as the sender may lack it.
    fn store_credit(&mut self, number: u32, targets: impl ExactSizeIterator<Item = Target>);

    /// `false` if the lane has no room now. Unless it is `urgent`, it may wait for company.
    fn post_credit(&mut self, lane: usize, number: u32, urgent: bool) -> bool;

    /// Stores a credit and posts it, as the two calls above do.
    #[inline(always)]
    fn offer(&mut self, lane: usize, number: u32, target: Target) -> Posted {
        self.store_credit(number, [target].into_iter());
        Posted::of(self.post_credit(lane, number, true), self)
    }

    fn poll(&mut self, inbox: &mut impl Inbox) -> Result<()>;

    /// Polls in the hope of exactly one piece, which is `whole`. Returns its lane and length.
    fn glance(&mut self, _whole: &Whole) -> Glance<(usize, u32)> {
        Glance::Unsure
    }

    /// Sends on `lane` the credits and acknowledgements that are due, or with `all` every one.
    fn reply(&mut self, _lane: usize, _all: bool) {}

    /// Whether a reply that the sender waits for has been left to a later call.
    fn owes_reply(&self) -> bool {
        false
    }
}

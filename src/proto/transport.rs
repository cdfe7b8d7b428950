//! What the protocol needs of queue pairs or streams. Nothing here blocks.
//!
//! A lane delivers in order, and what it has not delivered by the time it is stopped it never will.

use super::ledger::{Ledger, Receive};
use super::message::{Credit, Group, Message};
use super::note::{LaneId, Note};
use super::wiring::Members;
use crate::clock::Nanos;
use crate::error::Result;

/// What the peer's NIC or kernel, never its process, has shown of a lane.
#[derive(Clone, Copy, Debug, Default)]
pub struct Pulse {
    /// Changes whenever something is acknowledged, and is 0 before.
    pub heard: u64,
    /// Something has been sent and is not known to have arrived.
    pub waiting: bool,
    /// The last round trip measured; 0 if none was.
    pub round_trip: Nanos,
    /// How much of that was spent in queues, where it is known.
    pub queueing: Nanos,
}

#[derive(Clone, Debug)]
pub struct LaneFailure {
    pub lane: usize,
    pub evidence: String,
    /// It means a bug or misuse, which another lane would repeat.
    pub fatal: bool,
}

/// All lanes of one half.
pub trait Lanes {
    type Lane;

    /// How long a healthy lane may go without an acknowledgement.
    const PATIENCE: Nanos;

    /// For the host's calls, which read the clock only for a piece that is timed.
    fn now() -> Nanos;

    fn count(&self) -> usize;

    fn install(&mut self, id: LaneId, lane: Self::Lane);

    /// Takes a lane out, to be stopped. Nothing more is reported of it.
    fn remove(&mut self, lane: usize) -> Option<Self::Lane>;

    /// Comes before the `remove` of a lane that is fenced or abandoned: what it still holds is worthless.
    fn on_fence(&mut self, _lane: usize) {}

    /// Sends something small that the peer's NIC or kernel will acknowledge, then a whole packet if `full`.
    fn probe(&mut self, lane: usize, full: bool);

    fn pulse(&mut self, lane: usize) -> Pulse;

    /// Best effort: the note may be lost, or overtaken by a later one about the same lane.
    fn send_note(&mut self, lane: usize, note: &Note);

    fn take_notes(&mut self, into: &mut Vec<Note>);

    fn has_failures(&self) -> bool;

    fn take_failure(&mut self) -> Option<LaneFailure>;

    /// Comes before a tick's poll.
    fn on_tick(&mut self) {}

    /// Changes when a port of the device changes its state or address.
    fn port_changes(&self) -> u64 {
        0
    }

    /// Those that are known to be down, and standbys that are barred.
    fn unfit_members(&self) -> Members {
        0
    }

    /// Why a standby may not carry this half's memory, if one may not.
    fn why_barred(&self) -> Option<&str> {
        None
    }
}

pub trait SendLanes: Lanes + Sized {
    type Destination: Copy + Default;
    type Matcher: Matcher<Self>;

    /// How long a scout may go without an answer before more are sent.
    const ATTEMPT: Nanos;

    /// Whether a post takes much longer than reading the clock.
    const SLOW_POSTS: bool;

    /// Reads a credit into `into` if it has arrived.
    fn credit(&self, number: u32, into: &mut Credit) -> bool;

    /// The lane on which a message of this size would cost least, by joining those before it.
    fn favourite(&self, _size: u32) -> Option<usize> {
        None
    }

    /// The time between the host's polls, where a piece can only move on with them.
    fn host_pace(&self) -> Nanos {
        0
    }

    /// Of lanes with undelivered pieces: `None` if those wait for the peer's process and not for the network.
    /// Otherwise the round trip of an empty path, or 0 if that is not known. It may make system calls.
    fn transit(&self) -> Option<Nanos> {
        Some(0)
    }

    /// `false` if the lane has no room for the piece now.
    fn post(
        &mut self,
        lane: usize,
        message: &Message<Self::Destination>,
        offset: u32,
        length: u32,
    ) -> bool;

    /// Calls `delivered` with the lane of each piece that has arrived, in each lane's order.
    fn poll(&mut self, delivered: impl FnMut(usize));
}

/// Finds each send its buffer: the nth send with a tag takes the nth buffer with that tag.
pub trait Matcher<L: SendLanes>: Sized {
    /// How many messages it may keep a copy of.
    const COPIES: usize = 0;

    /// `name` is the connection's, for log lines.
    fn new(name: &str) -> Result<Self>;

    /// The first credit that it has not read.
    fn next_credit(&self) -> u32;

    /// Gives `message` its destination. It may shorten the source, or put a copy in its place
    /// unless `may_be_cut` says so of its size. `false` means "not yet". An error ends the connection.
    fn claim(
        &mut self,
        lanes: &mut L,
        message: &mut Message<L::Destination>,
        tag: i32,
        may_be_cut: impl FnOnce(u32) -> bool,
    ) -> Result<bool>;

    /// The receive of the message that was last claimed.
    fn claimed(&mut self, message: &Message<L::Destination>) -> &mut Group;

    /// Comes after a tick's poll. An error ends the connection.
    fn on_tick(&mut self, _lanes: &L) -> Result<()> {
        Ok(())
    }

    /// If so, the host need not wait for its delivery.
    fn is_copy(_message: &Message<L::Destination>) -> bool {
        false
    }

    /// Whether those that have been posted will leave without further calls.
    fn have_copies_left(_lanes: &L) -> bool {
        false
    }

    /// Whether the receiver has posted for one that it has not acknowledged.
    fn has_awaited_copy(&self) -> bool {
        false
    }

    fn on_copy_delivered(&mut self, _copy: &Message<L::Destination>) {}
}

/// What the host is doing when the receiver may reply.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Occasion {
    /// Its call has got somewhere, and it is expected to test this many unfinished receives.
    Busy { open: u32 },
    /// It has tested in vain.
    Waiting,
    /// It may not call again.
    Last,
}

/// An error from these means that the peer has broken the protocol.
pub trait ReceiveLanes: Lanes {
    /// Keeps a new receive's credit for as long as the sender may lack it.
    fn store_credit(&mut self, receive: &Receive);

    /// Gives the newest receive any messages that arrived before it was posted.
    fn fill_newest(&mut self, _ledger: &mut Ledger) -> Result<()> {
        Ok(())
    }

    /// Whether there are such messages.
    fn holds_messages(&self) -> bool {
        false
    }

    /// `false` if the lane has no room now.
    fn post_credit(&mut self, lane: usize, number: u32) -> bool;

    /// Tells the ledger of each piece that has arrived.
    fn poll(&mut self, ledger: &mut Ledger) -> Result<()>;

    /// Where credits and acknowledgements wait to leave together, sends those that are due. What is
    /// not yet on a lane takes the one that `choose` gives.
    fn reply(&mut self, occasion: Occasion, choose: impl FnOnce() -> Option<usize>);

    /// Whether a reply that the sender waits for has been left to a later call.
    fn owes_reply(&self) -> bool {
        false
    }
}

//! The two halves of a connection: credits, pieces, completion and recovery.
//!
//! These are state machines over [`Lanes`]. They make no system call of their own: what must be
//! said to the peer or built leaves as an [`Output`], and what comes of it returns as an [`Input`].

mod allowance;
mod common;
mod pacing;
mod receive;
mod requests;
mod send;
mod silence;
#[cfg(test)]
mod tests;

use std::sync::Arc;

pub use common::Common;
pub use pacing::{RebuildBudget, backoff};
pub use receive::Receiver;
pub use requests::Request;
pub use send::Sender;

use crate::clock::Nanos;
use crate::error::{Error, Result};
use crate::memory::RegionId;
use crate::schedule::Scheduler;
use crate::telemetry::{LaneStats, LaneWeights, RoundTrips};
use crate::transport::{Glance, LaneId, Lanes, Note};

#[derive(Clone)]
pub struct Config {
    /// Both ends, for log lines.
    pub name: String,
    pub failover: bool,
    /// So many of the last lanes are built only if the sender finds a use for them.
    pub spare_lanes: usize,
    pub outage_timeout: Nanos,
    pub rebuilds: Arc<RebuildBudget>,
}

/// The state of the set-up socket.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Link {
    Up,
    Lost,
    /// The peer's machine says that nothing of this connection is there.
    Refused,
}

pub enum Input<Lane> {
    Note(Note),
    Link(Link),
    /// A lane, and words for its two ends.
    Built(LaneId, Lane, String),
    BuildFailed(LaneId, Error),
}

pub enum Output<Lane> {
    Note(Note),
    /// The send half wants a lane. One `Built` or `BuildFailed` answers.
    Build(LaneId),
    /// Dropping a lane may be slow, so it is done elsewhere.
    Discard(Lane),
    Weights(Vec<LaneWeights>),
}

pub type LaneOf<H> = <<H as Half>::Lanes as Lanes>::Lane;

pub trait Half {
    type Lanes: Lanes;

    fn common(&mut self) -> &mut Common<Self::Lanes>;

    /// Whether the request has finished. If so it is forgotten, and `moved` is called with the
    /// index and the bytes of each of its buffers.
    fn test(&mut self, request: Request, moved: impl FnMut(usize, u32)) -> Result<bool>;

    /// As `test`, for less, on a healthy connection. When unsure it leaves the request to `test`.
    fn glance(&mut self, request: Request, moved: impl FnMut(usize, u32)) -> Glance<()>;

    /// Ends the connection if a transfer still uses the region.
    fn release(&mut self, region: RegionId);

    /// After this no lane touches the host's memory. Upkeep goes on until the half is finished.
    fn close(&mut self);

    /// Whether the host has been told of sends that the peer has not acknowledged.
    fn owes_delivery(&self) -> bool {
        false
    }

    /// Whether every lane is up, or as many as will be for now.
    fn is_ready(&mut self) -> Result<bool>;

    /// Takes effect at the next `upkeep`, at the latest.
    fn handle(&mut self, input: Input<LaneOf<Self>>);

    /// Looks after the lanes, and returns the time by which it should be called again.
    fn upkeep(&mut self) -> Nanos;

    /// Whether the data path has left something for `upkeep`.
    fn needs_upkeep(&self) -> bool;

    fn lane_stats(&self, lane: usize) -> LaneStats;

    /// A receive half times nothing.
    fn round_trips(&self, _lane: usize) -> Option<&RoundTrips> {
        None
    }

    /// Words for the lane's two ends, and why it was last given up. Only a send half has them.
    fn lane_words(&self, _lane: usize) -> [&str; 2] {
        ["", ""]
    }

    fn scheduler(&mut self) -> Option<&mut Scheduler> {
        None
    }
}

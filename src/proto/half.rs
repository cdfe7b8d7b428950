//! What the runtime asks of either half.

use super::common::Common;
use super::events::Input;
use super::posture::Posture;
use super::requests::Request;
use super::transport::Lanes;
use crate::clock::Nanos;
use crate::error::Result;
use crate::memory::RegionId;
use crate::schedule::Scheduler;
use crate::telemetry::{LaneStats, RoundTrips};

pub type LaneOf<H> = <<H as Half>::Lanes as Lanes>::Lane;

pub trait Half {
    type Lanes: Lanes;

    fn common(&self) -> &Common<Self::Lanes>;

    fn common_mut(&mut self) -> &mut Common<Self::Lanes>;

    /// Whether the request has finished. If so it is forgotten, and `moved` is called with the
    /// index and the bytes of each of its buffers. An error comes only once the lanes have stopped.
    fn test(&mut self, request: Request, moved: impl FnMut(usize, u32)) -> Result<bool>;

    /// Whether a lane has yet to read or write a request's buffer in `region`, or anywhere if it is
    /// `None`.
    fn uses(&self, region: Option<RegionId>) -> bool;

    /// After `release` or `close`, whether the host must wait before it reuses that memory.
    fn holds(&self, region: Option<RegionId>) -> bool {
        self.common().is_stopping() && self.uses(region)
    }

    /// Ends the connection if a transfer still uses the region.
    fn release(&mut self, region: RegionId);

    /// As `release`, for all of the host's memory. Ticks go on until the half is finished.
    fn close(&mut self);

    /// Whether the peer could lose something if the process ended now.
    fn owes_delivery(&self) -> bool;

    /// Has the peer say at once what it has got, even if its host is not calling.
    fn hasten_delivery(&mut self) {}

    /// Whether every lane is up, or as many as will be for now.
    fn is_ready(&mut self) -> Result<bool>;

    /// Takes effect at the next `tick`, at the latest.
    fn handle(&mut self, input: Input<LaneOf<Self>>, now: Nanos);

    /// Looks after the lanes, and returns the time by which it should be called again.
    fn tick(&mut self, now: Nanos) -> Nanos;

    /// Whether the data path has left something for `tick`.
    fn needs_tick(&self) -> bool;

    fn posture(&self) -> Posture;

    fn lane_stats(&self, lane: usize) -> LaneStats;

    /// A receive half times nothing.
    fn round_trips(&self, _lane: usize) -> Option<&RoundTrips> {
        None
    }

    fn scheduler(&mut self) -> Option<&mut Scheduler> {
        None
    }
}

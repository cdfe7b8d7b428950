//! What passes between a half and its control plane.

use std::sync::Weak;

use super::note::{LaneId, Note};
use crate::error::{Error, Result};
use crate::telemetry::LaneWeights;

/// The state of the set-up socket.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SocketState {
    Up,
    Lost,
    /// It is lost, and the peer's machine has begun to refuse a new one.
    Refused,
    /// The peer's half is no more, as far as the socket shows.
    Gone,
}

/// What tells a lane from others between the same two members.
#[derive(Clone, Default)]
pub struct Ends {
    pub words: String,
    /// Another lane with this flow label would take the same path. 0 where nothing says so.
    pub label: u32,
}

/// A lane that the send half wants.
#[derive(Clone)]
pub struct Order {
    pub id: LaneId,
    /// A flow label that works. `None` asks for a fresh one.
    pub label: Option<u32>,
    /// Its packets are to carry [`NARROW_PACKET`](crate::limits::NARROW_PACKET) bytes at most.
    pub is_narrow: bool,
    /// Its connection stands still, so it goes before lanes that would only add speed.
    pub is_urgent: bool,
    /// The connection is being set up.
    pub is_first: bool,
    pub(super) ticket: Weak<()>,
}

impl Order {
    /// If not, it need not be built or answered.
    pub fn is_wanted(&self) -> bool {
        self.ticket.strong_count() > 0
    }
}

pub enum Input<Lane> {
    Note(Note),
    Socket(SocketState),
    Built(LaneId, Lane, Ends),
    BuildFailed(LaneId, Error),
    /// A first lane cannot find its peer, and goes on trying.
    BuildDelayed,
    /// After `Ok` the lane neither sends, acknowledges nor touches memory.
    Stopped(LaneId, Result<()>),
}

pub enum Output<Lane> {
    /// For the set-up socket.
    Note(Note),
    /// One `Built` or `BuildFailed` answers, for as long as it is wanted.
    Build(Order),
    /// One `Stopped` answers.
    Stop(LaneId, Lane),
    /// The process's other halves are to be ticked, so that they see their device's alarm.
    Alarm,
    Weights(Vec<LaneWeights>),
}

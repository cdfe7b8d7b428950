//! What passes between a half and its control plane.

use super::note::{LaneId, Note};
use crate::error::{Error, Result};
use crate::telemetry::LaneWeights;

/// The state of the set-up socket.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SocketState {
    Up,
    Lost,
    /// The peer's machine says that nothing of this connection is there.
    Refused,
}

pub enum Input<Lane> {
    Note(Note),
    Socket(SocketState),
    /// A lane, and words for its two ends.
    Built(LaneId, Lane, String),
    BuildFailed(LaneId, Error),
    /// After `Ok` the lane neither sends, acknowledges nor touches memory.
    Stopped(LaneId, Result<()>),
}

pub enum Output<Lane> {
    /// For the set-up socket.
    Note(Note),
    /// The send half wants a lane. One `Built` or `BuildFailed` answers.
    Build(LaneId),
    /// One `Stopped` answers.
    Stop(LaneId, Lane),
    Weights(Vec<LaneWeights>),
}

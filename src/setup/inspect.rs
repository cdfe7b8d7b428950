//! Looks inside a live connection.

use super::connection::Connection;
use crate::error::{Result, error};
use crate::schedule::{Cast, CastParameters, CastState};
use crate::telemetry::LaneStats;

/// How a connection is faring.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Status {
    /// Whether a dead lane is fenced and its pieces are sent again.
    pub failover: bool,
    /// It has failed, or its peer has closed.
    pub ended: bool,
    /// How many ports or interfaces this end's device has.
    pub members: usize,
    /// Each lane's figures, and its member of this end's device.
    pub lanes: Vec<(LaneStats, usize)>,
}

impl Connection {
    /// How it and its lanes are faring now.
    pub fn status(&self) -> Status {
        self.end().status()
    }

    /// Sets the number by which the weight log names this connection.
    pub fn set_label(&self, label: u64) {
        self.end().set_label(label);
    }

    /// A receive half, or a send half under another policy, shows zeroes.
    pub fn cast_state(&self) -> CastState {
        let mut state = None;
        let lanes = self
            .end()
            .with_cast(&mut |cast| state = cast.map(|cast| cast.state()));
        state.unwrap_or_else(|| CastState::idle(lanes))
    }

    /// Sets each lane's tokens and weight until the scheduler's next update.
    pub fn set_cast_tokens(&self, tokens: &[u32]) -> Result<()> {
        Cast::check_tokens(tokens, self.end().with_cast(&mut |_| {}))?;
        self.change_cast(|cast| cast.set_tokens(tokens))
    }

    /// Sets the switches of a send half's `cast` scheduler.
    pub fn set_cast_parameters(&self, parameters: CastParameters) -> Result<()> {
        self.change_cast(|cast| {
            cast.set_parameters(parameters);
            Ok(())
        })
    }

    /// A receive half has no scheduler, and as in IB-CAST changing it has no effect.
    fn change_cast(&self, change: impl Fn(&mut Cast) -> Result<()>) -> Result<()> {
        let mut outcome = None;
        self.end()
            .with_cast(&mut |cast| outcome = cast.map(&change));
        match outcome {
            None if self.is_send_half() => Err(error!(
                InvalidUsage,
                "this connection's policy is not cast; set NCCL_BRAID_POLICY=cast"
            )),
            outcome => outcome.unwrap_or(Ok(())),
        }
    }
}

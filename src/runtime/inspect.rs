//! Looks inside a live connection.

use std::sync::atomic::Ordering;

use super::connection::Connection;
use super::shared::Status;
use crate::error::{Result, error};
use crate::schedule::{Cast, CastParameters, CastState};

impl Connection {
    /// How it and its lanes are faring now.
    pub fn status(&self) -> Status {
        Status {
            failover: self.facts().failover,
            members: self.facts().device.members().len(),
            lanes: self.half().map(|half| half.lanes()).unwrap_or_default(),
            ended: self.half().and_then(|half| half.check()).is_err(),
        }
    }

    /// Sets the number by which the weight log names this connection.
    pub fn set_label(&self, label: u64) {
        self.facts().label.store(label, Ordering::Relaxed);
    }

    /// A receive half, or a send half under another policy, shows zeroes.
    pub fn cast_state(&self) -> CastState {
        let mut state = None;
        if let Ok(half) = self.half() {
            half.with_cast(&mut |cast| state = cast.map(|cast| cast.state()));
        }
        state.unwrap_or_else(|| CastState::idle(self.status().lanes.len()))
    }

    /// Sets each lane's tokens and weight until the scheduler's next update.
    pub fn set_cast_tokens(&self, tokens: &[u32]) -> Result<()> {
        let lanes = self.half()?.lanes().into_iter();
        Cast::check_tokens(tokens, lanes.filter(|(it, _)| !it.standby).count())?;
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
        self.half()?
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

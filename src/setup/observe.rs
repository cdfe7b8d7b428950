//! Shows telemetry what a half has carried.

use super::backstage::Facts;
use crate::connection::Half;

impl Facts {
    /// Ends each upkeep. It has the turn and may be on the host's thread, so it does no I/O.
    pub fn observe(&self, _half: &mut impl Half) {}
}

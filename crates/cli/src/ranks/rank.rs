//! What a rank on a plugin and one on endpoints have in common.

use anyhow::Result;

use super::protocol::{Introduction, Order, Reply};
use crate::measure::Carrier;

pub trait Rank {
    fn execute(&mut self, order: Order) -> Result<Reply>;
    fn close(self: Box<Self>) -> Result<()>;
}

pub fn introduce(carrier: Carrier, can_drill: bool) -> Result<Introduction> {
    Ok(Introduction {
        carrier,
        host: nix::unistd::gethostname()?.to_string_lossy().into(),
        can_drill,
    })
}

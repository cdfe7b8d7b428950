//! Fuzzes what a peer's NIC writes: control memory by itself, and under the real halves and lanes.

mod cable;
mod memory;

use braid_fuzz::Target;

use crate::harness::connection::play;
use crate::harness::scripts::seeds;

pub use memory::CONTROL;

pub const VERBS: Target = Target {
    name: "verbs",
    seeds,
    body: play::<cable::Cable>,
};

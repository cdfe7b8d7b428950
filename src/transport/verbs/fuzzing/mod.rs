//! Fuzzes what a peer's NIC writes: control memory by itself, and under the real halves.

mod memory;
mod nic;

use braid_fuzz::Target;

use super::control::{Control, CreditRing, Transfer};
use crate::fuzzing::connection::play;
use crate::fuzzing::copy_of;
use crate::fuzzing::scripts::seeds;

pub use memory::CONTROL;

pub const VERBS: Target = Target {
    name: "verbs",
    seeds,
    body: play::<nic::Cable>,
};

const LANES: usize = 4;
const DEPTH: usize = 16;

/// One half's control memory.
struct Memory {
    control: Control,
    credits: CreditRing,
}

impl Memory {
    fn new() -> Self {
        let control = Control::new(LANES, DEPTH).unwrap();
        Self {
            // SAFETY: the two are kept together.
            credits: unsafe { control.credits() },
            control,
        }
    }

    /// What the NIC would send.
    fn bytes_of(&self, transfer: Transfer) -> Vec<u8> {
        let source = self.control.span().part(transfer.from, transfer.length);
        copy_of(source.expect("a transfer lies within control memory"))
    }
}

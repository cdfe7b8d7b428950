//! The two NICs' firmware, which makes, changes and destroys queue pairs a few at a time.

use super::world::World;
use crate::clock::Nanos;

/// The commands that a NIC runs at once.
pub const SLOTS: usize = 8;

/// The commands that make a queue pair, that join it to its peer, and that destroy it.
pub const MAKE: u64 = 2;
pub const JOIN: u64 = 2;
pub const DESTROY: u64 = 2;

/// When each slot is free. No command goes before another, which is the worst for urgent ones.
pub type Firmware = [Nanos; SLOTS];

impl World {
    /// When these commands, one after another, will be done.
    pub fn run_commands(&mut self, side: usize, commands: u64) -> Nanos {
        let slot = self.firmware[side]
            .iter_mut()
            .min()
            .expect("there are some");
        *slot = self.now.max(*slot) + commands * self.fabric.command_time;
        *slot
    }
}

//! A device's firmware, which runs a few commands at once.

use super::{U32, U64};

const COMMANDS_AT_ONCE: usize = 8;

#[repr(C)]
pub struct Firmware {
    /// When each command slot is next free. Slots are booked rather than held, so a process that
    /// is killed in a command blocks nobody.
    free_at: [U64; COMMANDS_AT_ONCE],
    /// By all processes, whether finished or not.
    pub issued: U64,
    /// While this is not zero, no command ends.
    pub stalled: U32,
    /// What `ibv_destroy_qp` fails with, or zero.
    pub destroy_qp_errno: U32,
    /// What `ibv_dereg_mr` fails with, or zero.
    pub dereg_mr_errno: U32,
}

impl Firmware {
    /// Books the slot that is free first, and returns when the command ends.
    pub fn book(&self, now: u64, duration: u64) -> u64 {
        loop {
            let slots = self.free_at.iter().map(|slot| (slot.get(), slot));
            let (free, slot) = slots.min_by_key(|&(free, _)| free).expect("it has slots");
            let end = free.max(now) + duration;
            if slot.replace(free, end) {
                return end;
            }
        }
    }
}

//! Copied messages that follow each other on one stream, where several can share a packet and a read.
//!
//! In a flood the kernel gathers them, by Nagle's rule. So a send is done once it is written, and what
//! waits leaves without another call from the host.

use super::frame::HEADER_BYTES;
use crate::clock::{MICROSECOND, Nanos};

/// With headers. The policy then chooses again, so the window is still spread over several lanes.
const RUN_BYTES: u32 = 32 << 10;

/// A longer message takes long enough on a slow path for the policy's choice to matter.
const TINY: u32 = 2 << 10;

/// So many messages, each this soon after the last was written, are a flood. The last of them may
/// wait for a round trip, which a shorter burst would feel.
const FLOOD: u32 = 16;
const FLOOD_GAP: Nanos = 2 * MICROSECOND;

#[derive(Default)]
pub struct Run {
    pub lane: usize,
    /// 0 once it has ended.
    room: u32,
    /// Rises with each message that follows closely, and falls by half of `FLOOD` with any other.
    haste: u32,
    pub written_at: Nanos,
}

impl Run {
    pub fn is_flood(&self) -> bool {
        self.haste >= FLOOD
    }

    /// Whether a message of this size is best sent on `lane` too.
    pub fn wants(&self, size: u32) -> bool {
        self.room > 0 && (self.is_flood() || size < TINY)
    }

    pub fn add(&mut self, lane: usize, size: u32, now: Nanos) {
        if lane != self.lane || !self.wants(size) {
            (self.lane, self.room) = (lane, RUN_BYTES);
        }
        self.room = self.room.saturating_sub(HEADER_BYTES as u32 + size);
        self.haste = match now <= self.written_at + FLOOD_GAP {
            true => (self.haste + 1).min(2 * FLOOD),
            false => self.haste.saturating_sub(FLOOD / 2),
        };
    }

    pub fn end(&mut self) {
        self.room = 0;
    }
}

//! Copied messages that follow each other on one stream, where several can share a write, a packet
//! and a read.

use super::frame::HEADER_BYTES;

/// With headers. The policy then chooses again, so the window is still spread over several lanes.
const RUN_BYTES: u32 = 32 << 10;

/// A longer message takes long enough on a slow path for the policy's choice to matter.
const TINY: u32 = 2 << 10;

#[derive(Default)]
pub struct Run {
    pub lane: usize,
    /// 0 once it has ended.
    room: u32,
    /// Its newest messages, which are waiting to leave in one write.
    pub gathered: u32,
}

impl Run {
    /// Whether a message of this size is best sent on `lane` too.
    pub fn wants(&self, size: u32) -> bool {
        self.room > 0 && (self.gathered > 0 || size < TINY)
    }

    /// Returns whether there is room for another.
    pub fn add(&mut self, lane: usize, size: u32) -> bool {
        if lane != self.lane || !self.wants(size) {
            (self.lane, self.room) = (lane, RUN_BYTES);
        }
        self.room = self.room.saturating_sub(HEADER_BYTES as u32 + size);
        self.gathered += 1;
        self.room > 0
    }

    pub fn end(&mut self) {
        self.room = 0;
    }
}

//! Credits that wait to leave in one write, with one doorbell.
//!
//! They wait only while the sender has as many others, and the host tests between its posts. A test
//! that finds nothing sends them.

use super::control::Record;
use crate::limits::MAX_REQUESTS;

#[derive(Default)]
pub struct CreditBatch {
    pub lane: usize,
    first: u32,
    count: u32,
}

impl CreditBatch {
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.count == 0
    }

    /// Whether one write could carry this credit too.
    #[inline]
    pub fn has_place_for(&self, lane: usize, number: u32) -> bool {
        let follows = lane == self.lane && number == self.first.wrapping_add(self.count);
        self.is_empty() || follows && !(number as usize).is_multiple_of(MAX_REQUESTS)
    }

    #[inline]
    pub fn add(&mut self, lane: usize, number: u32) {
        (self.lane, self.first) = (lane, number.wrapping_sub(self.count));
        self.count += 1;
    }

    /// `open` counts the unfinished receives, those of this batch among them.
    #[inline]
    pub fn is_due(&self, open: u32) -> bool {
        2 * self.count > open
    }

    #[inline]
    pub fn record(&self) -> Record {
        Record::of_heads(self.first, self.count)
    }

    /// Its credits have left on this lane, or are lost with it. The fence then recovers them.
    #[inline]
    pub fn forget(&mut self, lane: usize) {
        if lane == self.lane {
            self.count = 0;
        }
    }
}

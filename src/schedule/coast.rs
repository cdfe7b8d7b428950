//! A spell in which large messages take the lanes in turn, and are not timed.
//!
//! While every lane is still busy when its turn comes, none has stood idle, so no other placement
//! would have moved more. The first lane that is found idle ends the spell.

use super::meter::Load;
use crate::clock::{MILLISECOND, Nanos};

/// The messages in a spell.
const MESSAGES: u32 = 256;

/// Messages that come more slowly than fills a spell in this time are cheap enough to time.
const LONGEST: Nanos = 16 * MILLISECOND;

/// Messages that are timed after a spell that was cut short, or could not start.
const PENALTY: u64 = 64;

#[derive(Default)]
pub struct Coast {
    /// The largest message that it takes; 0 outside a spell.
    largest: u32,
    left: u32,
    /// No spell starts until the lanes have delivered this many timed bytes.
    not_before: u64,
}

impl Coast {
    #[inline]
    pub fn is_on(&self) -> bool {
        self.largest > 0
    }

    #[inline]
    pub fn is_due(&self, load: &Load) -> bool {
        load.delivered_bytes >= self.not_before
    }

    /// `pace` is the time from one message to the next, if the lanes are fit for a spell.
    pub fn start(&mut self, size: u32, pace: Option<f64>, load: &Load) {
        self.not_before = load.delivered_bytes + PENALTY * u64::from(size);
        if pace.is_some_and(|pace| pace * f64::from(MESSAGES) <= LONGEST as f64) {
            (self.largest, self.left) = (size, MESSAGES);
        }
    }

    #[inline]
    pub fn takes(&self, size: u32) -> bool {
        size <= self.largest && self.left > 0
    }

    #[inline]
    pub fn count(&mut self) {
        self.left -= 1;
    }

    /// Its lanes have changed.
    pub fn interrupt(&mut self) {
        self.largest = self.largest.min(1);
    }

    /// `load` counts the spell's pieces that are still queued.
    pub fn end(&mut self, load: &Load, lanes: u32) {
        if self.left < MESSAGES / 2 {
            let one_each = u64::from(lanes) * u64::from(self.largest);
            self.not_before = load.delivered_bytes + load.queued_bytes + one_each;
        }
        self.largest = 0;
    }
}

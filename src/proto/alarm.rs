//! One connection's word to the others of its device that a NIC may have gone silent.
//!
//! A collective uses its connections one after another. Were each to find that out for itself when
//! its turn came, their stalls would add up.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use crate::clock::{Nanos, SECOND};

/// Each alarm has every connection probe its lanes.
const PACE: Nanos = SECOND;

/// It is only a hint, so no ordering matters.
#[derive(Debug, Default)]
pub struct Alarm {
    raised_at: AtomicU64,
}

impl Alarm {
    /// Returns whether it is news.
    pub fn raise(&self, now: Nanos) -> bool {
        let renew = |last| (last == 0 || now >= last + PACE).then_some(now);
        self.raised_at.fetch_update(Relaxed, Relaxed, renew).is_ok()
    }

    /// 0 if it never was.
    pub fn raised_at(&self) -> Nanos {
        self.raised_at.load(Relaxed)
    }
}

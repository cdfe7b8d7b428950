//! How often things are tried again.

use std::sync::atomic::{AtomicU64, Ordering};

use crate::clock::{MILLISECOND, Nanos, SECOND};

/// `first`, doubled `times` times, up to `limit`.
pub fn backoff(first: Nanos, times: u32, limit: Nanos) -> Nanos {
    (first << times.min(20)).min(limit)
}

/// When to say again a note that has not been answered. It is due at once the first time.
#[derive(Clone, Copy, Debug, Default)]
pub struct Repeat {
    times: u32,
    pub due: Nanos,
}

impl Repeat {
    pub fn is_due(&mut self, now: Nanos) -> bool {
        let due = now >= self.due;
        if due {
            self.due = now + backoff(5 * MILLISECOND, self.times, SECOND);
            self.times += 1;
        }
        due
    }
}

/// Limits how fast a process replaces lanes. Building a queue pair keeps a NIC's firmware busy,
/// and one dead spine can make thousands of connections want one at the same moment.
#[derive(Debug, Default)]
pub struct RebuildBudget {
    /// The time until which the budget is spent.
    spent_until: AtomicU64,
}

impl RebuildBudget {
    pub const PER_SECOND: u64 = 100;
    pub const BURST: u64 = 100;

    pub fn try_spend(&self, now: Nanos) -> bool {
        self.spend_within(Self::BURST, now)
    }

    /// For a lane that still works. It leaves most of the burst to those that do not.
    pub fn try_spend_spare(&self, now: Nanos) -> bool {
        self.spend_within(Self::BURST / 4, now)
    }

    /// A connection that stands still has taken a lane, and others may be waiting for the firmware.
    pub fn exhaust(&self, now: Nanos) {
        let all = Self::BURST * SECOND / Self::PER_SECOND;
        self.spent_until.fetch_max(now + all, Ordering::Relaxed);
    }

    fn spend_within(&self, burst: u64, now: Nanos) -> bool {
        let cost = SECOND / Self::PER_SECOND;
        let spend =
            |until: Nanos| Some(until.max(now) + cost).filter(|&until| until <= now + burst * cost);
        self.spent_until
            .fetch_update(Ordering::Relaxed, Ordering::Relaxed, spend)
            .is_ok()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_budget_allows_a_burst_and_then_a_rate() {
        let budget = RebuildBudget::default();
        let granted = |now| (0..1000).filter(|_| budget.try_spend(now)).count();
        assert_eq!(
            [SECOND, SECOND + 100 * MILLISECOND, 9 * SECOND].map(granted),
            [100, 10, 100]
        );
    }
}

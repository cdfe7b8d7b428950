//! How many calls may take the usual way.
//!
//! A usual call checks this one number instead of everything that could be amiss. Whatever makes
//! something amiss revokes the allowance, and only a call that has checked everything renews it.

use crate::clock::{MILLISECOND, Nanos};

/// A waiting host reads the clock no more than once in this many calls.
const FEWEST_CALLS: u32 = 32;

/// An allowance is for the waiting or testing calls that the host makes in this time, up to a limit.
const LASTS: Nanos = 2 * MILLISECOND;
const MOST_CALLS: u32 = 1024;

const NONE: i32 = -1;

pub struct Allowance {
    left: i32,
    given: i32,
    full: u32,
    /// Calls since the last look at the clock, but for those of the current allowance.
    calls: u32,
    looked_at: Nanos,
}

impl Allowance {
    pub fn revoked(now: Nanos) -> Self {
        Self {
            left: NONE,
            given: NONE,
            full: FEWEST_CALLS,
            calls: 0,
            looked_at: now,
        }
    }

    #[inline(always)]
    pub fn allows_posts(&self) -> bool {
        self.left >= 0
    }

    /// If it says no, a call that checks everything follows.
    #[inline(always)]
    pub fn spend(&mut self) -> bool {
        self.left = self.left.wrapping_sub(1);
        self.left >= 0
    }

    #[inline]
    pub fn revoke(&mut self) {
        self.renew(false, false);
    }

    #[inline]
    pub fn renew(&mut self, posts: bool, tests: bool) {
        let spent = self.given.wrapping_sub(self.left);
        self.calls = self.calls.wrapping_add_signed(spent);
        self.given = match (posts, tests) {
            (true, true) => self.full as i32,
            (true, false) => 0,
            (false, _) => NONE,
        };
        self.left = self.given;
    }

    /// Whether it has been cut down for a host that was calling slowly.
    #[inline]
    pub fn is_short(&self) -> bool {
        self.full < MOST_CALLS
    }

    /// Counts a call, and returns the time if there have been enough to look at it.
    #[inline]
    pub fn look(&mut self, clock: impl FnOnce() -> Nanos) -> Option<Nanos> {
        self.calls = self.calls.wrapping_add(1);
        if self.calls < FEWEST_CALLS {
            return None;
        }
        let now = clock();
        let elapsed = now.saturating_sub(std::mem::replace(&mut self.looked_at, now));
        let calls = u64::from(std::mem::take(&mut self.calls)) * LASTS / elapsed.max(1);
        self.full = calls.clamp(FEWEST_CALLS.into(), MOST_CALLS.into()) as u32;
        Some(now)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::clock::MICROSECOND;

    #[test]
    fn a_slow_host_soon_checks_everything_every_few_calls() {
        let (mut allowance, mut now) = (Allowance::revoked(0), 0);
        for (pace, expected) in [(100 * MICROSECOND, 32), (5 * MICROSECOND, 400), (50, 1024)] {
            let mut usual = 0;
            for _ in 0..3 {
                allowance.renew(true, true);
                usual = (0..).take_while(|_| allowance.spend()).count() as u64;
                now += (usual + 2) * pace;
                allowance.renew(true, true);
                assert_eq!(allowance.look(|| now), Some(now));
            }
            assert_eq!(usual, expected);
        }
    }
}

//! How many calls may take the usual way.
//!
//! A usual call checks this one number instead of everything that could be amiss. Whatever makes
//! something amiss revokes the allowance, and only a call that has checked everything renews it.

/// So many waiting or testing calls between two that check everything.
const CALLS: i32 = 512;

const NONE: i32 = -1;

pub struct Allowance {
    left: i32,
    given: i32,
    /// Calls since `take_calls` last found enough, but for those of the current allowance.
    calls: u32,
}

impl Allowance {
    pub const REVOKED: Self = Self {
        left: NONE,
        given: NONE,
        calls: 0,
    };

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
            (true, true) => CALLS,
            (true, false) => 0,
            (false, _) => NONE,
        };
        self.left = self.given;
    }

    /// Counts a call, and returns whether there have been `enough` since it last did.
    #[inline]
    pub fn take_calls(&mut self, enough: u32) -> bool {
        let taken = self.calls >= enough;
        self.calls = if taken { 0 } else { self.calls + 1 };
        taken
    }
}

//! How long the host takes to come back to a sender that has pieces in flight.

use crate::clock::Nanos;

#[derive(Default)]
pub struct Pace {
    /// The last call, if something was in flight after it.
    since: Option<Nanos>,
    waited: Nanos,
    polls: u64,
    /// As of the last `review` that had something to go by.
    pub mean: Nanos,
}

impl Pace {
    pub fn on_poll(&mut self, now: Nanos, is_busy: bool) {
        if let Some(since) = std::mem::replace(&mut self.since, is_busy.then_some(now)) {
            (self.waited, self.polls) = (self.waited + now.saturating_sub(since), self.polls + 1);
        }
    }

    /// One long absence is not a pace, so it takes several polls.
    pub fn review(&mut self) {
        if self.polls >= 3 {
            self.mean = std::mem::take(&mut self.waited) / std::mem::take(&mut self.polls);
        }
    }
}

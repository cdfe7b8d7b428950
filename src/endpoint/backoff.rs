//! Whether a polling thread keeps its processor, yields it or sleeps.
//!
//! How long a yield takes shows who else is there. Another poller soon hands the processor back,
//! and may be the very peer that is awaited. A thread that computes keeps it for a time slice,
//! whereas a sleeper would be woken ahead of it.

use crate::clock::{self, MICROSECOND, MILLISECOND, Nanos};

/// How long without progress the processor is kept, unless other pollers share it.
const SPIN: Nanos = 30 * MICROSECOND;

/// A yield that takes longer was taken by a poller, or by a thread that computes. The second is just
/// under the shortest time slice, so that a round of several pollers stays below it.
const TAKEN: Nanos = 5 * MICROSECOND;
const KEPT: Nanos = 1250 * MICROSECOND;

/// How long each is remembered. One late return may be chance, so the time grows with repeats.
const SHARED_TIME: Nanos = MILLISECOND;
const SHORTEST_CROWDING: Nanos = 4 * MILLISECOND;
const LONGEST_CROWDING: Nanos = 256 * MILLISECOND;
const REPEAT_TIME: Nanos = 20 * MILLISECOND;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Pause {
    None,
    Yield,
    Sleep,
}

#[derive(Clone, Copy, Default)]
pub struct Backoff {
    shared_until: Nanos,
    crowded_until: Nanos,
    crowding: Nanos,
}

impl Backoff {
    /// For a thread that has been `idle` so long, and polls for at most `patience`.
    pub fn pause(&self, now: Nanos, idle: Nanos, patience: Nanos) -> Pause {
        let is_crowded = now < self.crowded_until;
        let is_shared = now < self.shared_until && !is_crowded;
        if idle == 0 || idle <= SPIN && !is_shared {
            Pause::None
        } else if idle < patience && !is_crowded {
            Pause::Yield
        } else {
            Pause::Sleep
        }
    }

    pub fn yield_processor(&mut self) {
        let before = clock::now();
        std::thread::yield_now();
        self.on_return(before, clock::now());
    }

    fn on_return(&mut self, before: Nanos, after: Nanos) {
        if after - before > KEPT {
            self.crowding = match before < self.crowded_until + REPEAT_TIME {
                true => (4 * self.crowding).clamp(SHORTEST_CROWDING, LONGEST_CROWDING),
                false => SHORTEST_CROWDING,
            };
            self.crowded_until = after + self.crowding;
        } else if after - before > TAKEN {
            self.shared_until = after + SHARED_TIME;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::clock::SECOND;

    /// After 1 µs, 100 µs and 2 ms without progress.
    fn pauses(backoff: &Backoff, now: Nanos) -> [Pause; 3] {
        [1, 100, 2000].map(|micros| backoff.pause(now, micros * MICROSECOND, MILLISECOND))
    }

    #[test]
    fn a_poller_suits_its_company() {
        let (mut backoff, mut now) = (Backoff::default(), SECOND);
        let mut yield_for = |backoff: &mut Backoff, time| {
            backoff.on_return(now, now + time);
            now += time;
            now
        };
        let alone = [Pause::None, Pause::Yield, Pause::Sleep];
        let now = yield_for(&mut backoff, MICROSECOND);
        assert_eq!(pauses(&backoff, now), alone);

        let now = yield_for(&mut backoff, 20 * MICROSECOND);
        let shared = [Pause::Yield, Pause::Yield, Pause::Sleep];
        assert_eq!(pauses(&backoff, now), shared);

        let now = yield_for(&mut backoff, 3 * MILLISECOND);
        let crowded = [Pause::None, Pause::Sleep, Pause::Sleep];
        assert_eq!(pauses(&backoff, now), crowded);
        assert_eq!(pauses(&backoff, now + 10 * MILLISECOND), alone);

        let now = yield_for(&mut backoff, 3 * MILLISECOND);
        assert_eq!(pauses(&backoff, now + 10 * MILLISECOND), crowded);
    }
}

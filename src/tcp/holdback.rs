//! Lets a receiver keep its reply for the host's next call, without counting on that call.
//!
//! A host with unfinished requests nearly always tests them at once, and a write that waits for that
//! carries several frames. In case it does not, an alarm brings the monitor, and nothing is held back
//! from such a host for a while.

use crate::clock::{MICROSECOND, MILLISECOND, Nanos, SECOND};

/// The longest that anything waits for a host that has stopped calling.
const ALARM_DELAY: Nanos = 5 * MILLISECOND;

/// The alarm is put off when it is this near, so it never rings during a stream.
const ALARM_MARGIN: Nanos = MILLISECOND;

/// A host that keeps something waiting for longer loses this many times that wait, up to a limit.
const PROMPT: Nanos = 500 * MICROSECOND;
const PENALTY: u64 = 20;
const LONGEST_PENALTY: Nanos = SECOND;

/// Asks for a tick at that time, and no longer at the last.
pub type Alarm = Box<dyn Fn(Nanos) + Send + Sync>;

pub struct Holdback {
    alarm: Alarm,
    rings_at: Nanos,
    since: Option<Nanos>,
    barred_until: Nanos,
}

impl Holdback {
    pub fn new(alarm: Alarm) -> Self {
        Self {
            alarm,
            rings_at: 0,
            since: None,
            barred_until: 0,
        }
    }

    pub fn is_holding(&self) -> bool {
        self.since.is_some()
    }

    /// Returns whether something may wait, or go on waiting.
    pub fn hold(&mut self, now: Nanos) -> bool {
        let may = now >= self.barred_until;
        if may {
            self.since.get_or_insert(now);
            if now + ALARM_MARGIN >= self.rings_at {
                self.rings_at = now + ALARM_DELAY;
                (self.alarm)(self.rings_at);
            }
        }
        may
    }

    /// What waited is leaving.
    pub fn release(&mut self, clock: impl FnOnce() -> Nanos) {
        if let Some(since) = self.since.take() {
            let now = clock();
            if now > since + PROMPT {
                self.barred_until = now + (PENALTY * (now - since)).min(LONGEST_PENALTY);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_host_that_was_slow_to_come_back_is_refused() {
        let (set, alarms) = std::sync::mpsc::channel();
        let mut holdback = Holdback::new(Box::new(move |time| set.send(time).unwrap()));
        assert!(holdback.hold(SECOND));
        holdback.release(|| SECOND + PROMPT);
        assert!(holdback.hold(SECOND + PROMPT));
        let late = SECOND + PROMPT + ALARM_DELAY;
        holdback.release(|| late);
        assert!(!holdback.hold(late + PENALTY * ALARM_DELAY - 1));
        assert!(!holdback.is_holding());
        assert!(holdback.hold(late + PENALTY * ALARM_DELAY));
        let expected = [SECOND, late + PENALTY * ALARM_DELAY].map(|time| time + ALARM_DELAY);
        assert!(alarms.try_iter().eq(expected));
    }
}

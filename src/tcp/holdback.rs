//! Lets a receiver keep its reply for the host's next call, without counting on that call.
//!
//! A host with unfinished requests nearly always tests them at once, and a write that waits for that
//! carries several frames. In case it does not, an alarm brings the monitor, and nothing is held back
//! from such a host for a while.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::time::Duration;

use nix::sys::timerfd::{ClockId, Expiration, TimerFd, TimerFlags, TimerSetTimeFlags};

use crate::clock::{MICROSECOND, MILLISECOND, Nanos, SECOND};

/// The longest that anything waits for a host that has stopped calling.
const ALARM_DELAY: Nanos = 5 * MILLISECOND;

/// The alarm is put off when it is this near, so it never rings during a stream.
const ALARM_MARGIN: Nanos = MILLISECOND;

/// A host that keeps something waiting for longer loses this many times that wait, up to a limit.
const PROMPT: Nanos = 500 * MICROSECOND;
const PENALTY: u64 = 20;
const LONGEST_PENALTY: Nanos = SECOND;

pub struct Holdback {
    alarm: TimerFd,
    rings_at: Nanos,
    since: Option<Nanos>,
    barred_until: Nanos,
}

impl Holdback {
    pub fn new() -> io::Result<Self> {
        let alarm = TimerFd::new(ClockId::CLOCK_MONOTONIC, TimerFlags::TFD_CLOEXEC)?;
        Ok(Self {
            alarm,
            rings_at: 0,
            since: None,
            barred_until: 0,
        })
    }

    /// Becomes readable anew each time that it rings. It need not be read.
    pub fn alarm(&self) -> BorrowedFd<'_> {
        self.alarm.as_fd()
    }

    pub fn is_holding(&self) -> bool {
        self.since.is_some()
    }

    /// Returns whether something may wait, or go on waiting.
    pub fn hold(&mut self, now: Nanos) -> bool {
        let may = now >= self.barred_until
            && (now + ALARM_MARGIN < self.rings_at || self.set_alarm(now + ALARM_DELAY));
        if may {
            self.since.get_or_insert(now);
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

    fn set_alarm(&mut self, time: Nanos) -> bool {
        let once = Expiration::OneShot(Duration::from_nanos(time).into());
        let is_set = (self.alarm.set(once, TimerSetTimeFlags::TFD_TIMER_ABSTIME)).is_ok();
        self.rings_at = if is_set { time } else { 0 };
        is_set
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_host_that_was_slow_to_come_back_is_refused() {
        let mut holdback = Holdback::new().unwrap();
        assert!(holdback.hold(SECOND));
        holdback.release(|| SECOND + PROMPT);
        assert!(holdback.hold(SECOND + PROMPT));
        let late = SECOND + PROMPT + ALARM_DELAY;
        holdback.release(|| late);
        assert!(!holdback.hold(late + PENALTY * ALARM_DELAY - 1));
        assert!(!holdback.is_holding());
        assert!(holdback.hold(late + PENALTY * ALARM_DELAY));
    }
}

//! The time that a call of a meeting has left. Any span will do, `Duration::MAX` too.

use std::time::{Duration, Instant};

use nix::poll::PollTimeout;

#[derive(Clone, Copy)]
pub struct Deadline {
    start: Instant,
    pub span: Duration,
}

impl Deadline {
    pub fn after(span: Duration) -> Self {
        let start = Instant::now();
        Self { start, span }
    }

    pub fn left(self) -> Duration {
        self.span.saturating_sub(self.start.elapsed())
    }

    pub fn has_passed(self) -> bool {
        self.left().is_zero()
    }

    /// Rounded up, so that the last millisecond is not spent spinning.
    pub fn for_poll(self) -> PollTimeout {
        let millis = self.left().as_micros().div_ceil(1000);
        PollTimeout::try_from(millis).unwrap_or(PollTimeout::MAX)
    }
}

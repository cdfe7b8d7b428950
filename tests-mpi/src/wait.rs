//! Waits that leave the processor to the other ranks.

use std::thread;
use std::time::{Duration, Instant};

/// How long any one step may take. Only a failing case waits this long.
pub const PATIENCE: Duration = Duration::from_secs(60);

/// Attempts that only yield, so that a prompt answer is seen promptly.
const EAGER_ATTEMPTS: u32 = 200;

/// Repeats `attempt` until it gives a value, and panics after [`PATIENCE`].
#[track_caller]
pub fn until_some<T>(what: &str, mut attempt: impl FnMut() -> Option<T>) -> T {
    let start = Instant::now();
    let mut attempts = 0;
    loop {
        // Read first, so that a rank that was descheduled still gets a last attempt.
        let expired = start.elapsed() > PATIENCE;
        if let Some(value) = attempt() {
            return value;
        }
        assert!(!expired, "waited {PATIENCE:?} for {what}");
        attempts += 1;
        if attempts < EAGER_ATTEMPTS {
            thread::yield_now();
        } else {
            thread::sleep(Duration::from_micros(50));
        }
    }
}

#[track_caller]
pub fn until(what: &str, mut condition: impl FnMut() -> bool) {
    until_some(what, || condition().then_some(()));
}

//! Waiting on calls that never block.

use std::thread;
use std::time::{Duration, Instant};

use crate::{Error, Result};

/// Repeats a non-blocking `attempt` until it gives a value, fails, or `timeout` has passed.
pub fn retry<T>(
    what: &'static str,
    timeout: Duration,
    mut attempt: impl FnMut() -> Result<Option<T>>,
) -> Result<T> {
    let start = Instant::now();
    loop {
        // Read first, so that a thread that was descheduled still gets a last attempt.
        let expired = start.elapsed() >= timeout;
        if let Some(value) = attempt()? {
            return Ok(value);
        }
        if expired {
            return Err(Error::Timeout {
                what,
                after: timeout,
            });
        }
        thread::yield_now();
    }
}

//! Time as plain numbers, so that state machines run as well on a virtual clock.

use std::mem::MaybeUninit;

/// A point on the monotonic clock, or a span.
pub type Nanos = u64;

pub const MICROSECOND: Nanos = 1_000;
pub const MILLISECOND: Nanos = 1_000_000;
pub const SECOND: Nanos = 1_000_000_000;

#[cfg(any(test, feature = "fuzzing"))]
thread_local! {
    /// What this thread's clock reads while it simulates, or plays a script.
    pub static VIRTUAL_TIME: std::cell::Cell<Option<Nanos>> = const { std::cell::Cell::new(None) };
}

#[inline]
pub fn now() -> Nanos {
    #[cfg(any(test, feature = "fuzzing"))]
    if let Some(time) = VIRTUAL_TIME.get() {
        return time;
    }
    let mut time = MaybeUninit::<libc::timespec>::uninit();
    // SAFETY: the monotonic clock always exists, so the call fills `time`.
    let time = unsafe {
        libc::clock_gettime(libc::CLOCK_MONOTONIC, time.as_mut_ptr());
        time.assume_init()
    };
    time.tv_sec as u64 * SECOND + time.tv_nsec as u64
}

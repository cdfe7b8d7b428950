//! Time as plain numbers, so that state machines run as well on a virtual clock.

use std::mem::MaybeUninit;

use once_cell::race::OnceBox;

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

/// A reading of the processor's counter, which takes a few instructions where [`now`] takes thirty. The
/// default is before every reading.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Stamp(u64);

impl Stamp {
    #[inline]
    pub fn now() -> Self {
        let count: u64;
        // SAFETY: Linux lets any process read the counter, and nothing else is touched.
        unsafe {
            #[cfg(target_arch = "x86_64")]
            {
                count = std::arch::x86_64::_rdtsc();
            }
            #[cfg(target_arch = "aarch64")]
            std::arch::asm!("mrs {}, cntvct_el0", out(reg) count, options(nomem, nostack));
        }
        Self(count)
    }

    /// The counter's rate is measured from the first call of this on.
    pub fn calibrate() -> (Self, Nanos) {
        static FIRST: OnceBox<(Stamp, Nanos)> = OnceBox::new();
        *FIRST.get_or_init(|| Box::new((Self::now(), now())))
    }

    /// The time since then.
    pub fn age(self) -> Nanos {
        let ((first, then), (count, time)) = (Self::calibrate(), (Self::now().0, now()));
        let nanos_each =
            time.saturating_sub(then) as f64 / count.saturating_sub(first.0).max(1) as f64;
        (count.saturating_sub(self.max(first).0) as f64 * nanos_each) as Nanos
    }
}

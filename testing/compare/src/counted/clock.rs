//! A clock that moves only when it is told to.
//!
//! Under callgrind a program runs a hundred times slower, and unevenly. On the real clock a
//! plugin's timers would be charged to far too few messages, and differently in each run. So this
//! program defines `clock_gettime` and `epoll_wait`, which its libraries then call in place of the
//! C library's. Until [`take_over`], both only pass the call on.

use std::cell::Cell;
use std::ffi::{CStr, c_int, c_void};
use std::sync::atomic::{AtomicPtr, AtomicU64, Ordering::Relaxed, Ordering::SeqCst};
use std::thread::sleep;
use std::time::Duration;

use anyhow::{Result, ensure};
use libc::{clockid_t, epoll_event, timespec};

/// The function whose calls a profile charges as [`READ_INSTRUCTIONS`] each.
pub const READ: &str = "clock_gettime";

/// A real read, single-stepped: glibc 2.36 and the vDSO of Linux 7.3 on x86-64, with the TSC.
/// valgrind has no vDSO, and would count only the few instructions around a system call.
pub const READ_INSTRUCTIONS: u64 = 84;

const SECOND: u64 = 1_000_000_000;
const MILLISECOND: u64 = 1_000_000;

/// In nanoseconds; 0 while the real clock rules.
static NOW: AtomicU64 = AtomicU64::new(0);

/// When the plugin's own thread wants to wake; 0 while it is awake.
static ALARM: AtomicU64 = AtomicU64::new(u64::MAX);

/// Stops the monotonic clock, on a whole second.
pub fn take_over() -> Result<()> {
    // SAFETY: the name is a C string.
    let found = unsafe { libc::dlsym(libc::RTLD_DEFAULT, c"clock_gettime".as_ptr()) };
    ensure!(
        found == clock_gettime as *mut c_void,
        "the linker did not export this program's clock"
    );
    NOW.store((braid_faults::now().as_secs() + 1) * SECOND, SeqCst);
    Ok(())
}

/// Returns once the plugin's thread has served the timers that this made due.
///
/// callgrind leaves it out, by its name.
#[inline(never)]
#[unsafe(export_name = "compare_advance_clock")]
pub fn advance(nanoseconds: u64) {
    let now = NOW.fetch_add(nanoseconds, SeqCst) + nanoseconds;
    while ALARM.load(SeqCst) <= now {
        sleep(Duration::from_micros(100));
    }
}

/// The C library's function of this name.
fn original(known: &AtomicPtr<c_void>, name: &CStr) -> *mut c_void {
    if known.load(Relaxed).is_null() {
        // SAFETY: the name is a C string.
        let found = unsafe { libc::dlsym(libc::RTLD_NEXT, name.as_ptr()) };
        known.store(found, Relaxed);
    }
    known.load(Relaxed)
}

#[unsafe(no_mangle)]
unsafe extern "C" fn clock_gettime(clock: clockid_t, time: *mut timespec) -> c_int {
    type Original = unsafe extern "C" fn(clockid_t, *mut timespec) -> c_int;
    static ORIGINAL: AtomicPtr<c_void> = AtomicPtr::new(std::ptr::null_mut());
    let now = NOW.load(Relaxed);
    let is_monotonic = matches!(
        clock,
        libc::CLOCK_MONOTONIC | libc::CLOCK_MONOTONIC_COARSE | libc::CLOCK_MONOTONIC_RAW
    );
    // SAFETY: the original has this type, and the output is the caller's to vouch for.
    unsafe {
        if now == 0 || !is_monotonic {
            let original = original(&ORIGINAL, c"clock_gettime");
            return std::mem::transmute::<*mut c_void, Original>(original)(clock, time);
        }
        (*time).tv_sec = (now / SECOND) as _;
        (*time).tv_nsec = (now % SECOND) as _;
    }
    0
}

/// Lets [`advance`] go on once the sleeping thread has ended.
struct Sleeper(Cell<bool>);

impl Drop for Sleeper {
    fn drop(&mut self) {
        if self.0.get() {
            ALARM.store(u64::MAX, SeqCst);
        }
    }
}

/// The first thread that sleeps here does so by this clock. braid has one such, and NCCL none.
#[unsafe(no_mangle)]
unsafe extern "C" fn epoll_wait(
    epoll: c_int,
    events: *mut epoll_event,
    room: c_int,
    milliseconds: c_int,
) -> c_int {
    type Original = unsafe extern "C" fn(c_int, *mut epoll_event, c_int, c_int) -> c_int;
    static ORIGINAL: AtomicPtr<c_void> = AtomicPtr::new(std::ptr::null_mut());
    static FIRST: std::sync::Once = std::sync::Once::new();
    thread_local!(static SLEEPER: Sleeper = const { Sleeper(Cell::new(false)) });
    // SAFETY: the original has this type, and the arguments are the caller's.
    let wait = |milliseconds| unsafe {
        let original = original(&ORIGINAL, c"epoll_wait");
        std::mem::transmute::<*mut c_void, Original>(original)(epoll, events, room, milliseconds)
    };
    let now = NOW.load(SeqCst);
    let is_sleeper = |sleeper: &Sleeper| {
        FIRST.call_once(|| sleeper.0.set(true));
        sleeper.0.get()
    };
    if now == 0 || milliseconds == 0 || !SLEEPER.with(is_sleeper) {
        return wait(milliseconds);
    }
    let alarm = u64::try_from(milliseconds).map_or(u64::MAX, |limit| now + limit * MILLISECOND);
    ALARM.store(alarm, SeqCst);
    loop {
        let count = wait(1);
        if count != 0 || NOW.load(SeqCst) >= alarm {
            ALARM.store(0, SeqCst);
            return count;
        }
    }
}

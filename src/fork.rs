//! What a fork does to braid. A child has its parent's memory and descriptors, but only one thread.
//!
//! - Whatever belongs to the parent's threads or lanes has a [`Birth`], which a child checks first.
//! - No fork happens under a lock that a child needs; see [`ForkBarrier`].
//! - Descriptors are [`Withheld`]. Close-on-exec is not enough: a data loader's workers never exec,
//!   and while one holds our sockets the peer cannot see that this process has died.

use std::ops::{Deref, DerefMut};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, RawFd};
use std::sync::atomic::{AtomicIsize, AtomicU64, Ordering};
use std::thread::yield_now;

use crate::error::{Error, Result, error};

/// A bit for each descriptor, up to the kernel's usual ceiling. It is read where no lock may be taken.
static WITHHELD: [AtomicU64; 1 << 14] = [const { AtomicU64::new(0) }; 1 << 14];

/// Higher in a child than in its parent.
static GENERATION: AtomicU64 = AtomicU64::new(0);

/// How many are raised, or `FORKING`.
static BARRIERS: AtomicIsize = AtomicIsize::new(0);
const FORKING: isize = -1;

/// The loader calls it, so no thread can be in braid before the handlers are there.
#[used]
#[unsafe(link_section = ".init_array")]
static ON_LOAD: extern "C" fn() = {
    extern "C" fn install() {
        // SAFETY: the handlers make only calls that are safe around a fork.
        unsafe { libc::pthread_atfork(Some(before_fork), Some(after_fork), Some(in_child)) };
    }
    install
};

/// The process in which something was made.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Birth(u64);

impl Birth {
    #[inline]
    pub fn now() -> Self {
        Self(GENERATION.load(Ordering::Relaxed))
    }

    #[cfg(test)]
    pub fn of_a_parent() -> Self {
        Self(Self::now().0.wrapping_sub(1))
    }

    /// Whether this is a forked child of that process.
    #[inline]
    pub fn is_inherited(self) -> bool {
        self != Self::now()
    }

    /// Refuses a child the use of `what`.
    #[inline]
    pub fn check(self, what: &str) -> Result<()> {
        match self.is_inherited() {
            true => Err(inherited(what)),
            false => Ok(()),
        }
    }
}

#[cold]
fn inherited(what: &str) -> Error {
    error!(
        InvalidUsage,
        "this process inherited the {what} through a fork, and only its parent can use it"
    )
}

/// Forks wait until none exists. A thread may hold several.
pub struct ForkBarrier(());

impl ForkBarrier {
    pub fn raise() -> Self {
        let one_more = |count| (count != FORKING).then_some(count + 1);
        while (BARRIERS.fetch_update(Ordering::Acquire, Ordering::Relaxed, one_more)).is_err() {
            yield_now();
        }
        Self(())
    }
}

impl Drop for ForkBarrier {
    fn drop(&mut self) {
        BARRIERS.fetch_sub(1, Ordering::Release);
    }
}

extern "C" fn before_fork() {
    while (BARRIERS.compare_exchange(0, FORKING, Ordering::Acquire, Ordering::Relaxed)).is_err() {
        yield_now();
    }
}

extern "C" fn after_fork() {
    BARRIERS.store(0, Ordering::Release);
}

pub type Socket = Withheld<std::net::TcpStream>;

/// In a forked child, its descriptor is `/dev/null`.
pub struct Withheld<T: AsFd>(T);

impl<T: AsFd> Withheld<T> {
    pub fn new(owner: T) -> Self {
        let fd = owner.as_fd().as_raw_fd() as usize;
        WITHHELD
            .get(fd / 64)
            .map(|word| word.fetch_or(1 << (fd % 64), Ordering::SeqCst));
        Self(owner)
    }
}

impl<T: AsFd> Drop for Withheld<T> {
    /// Before the descriptor is closed, and its number can be someone else's.
    fn drop(&mut self) {
        let fd = self.0.as_fd().as_raw_fd() as usize;
        WITHHELD
            .get(fd / 64)
            .map(|word| word.fetch_and(!(1 << (fd % 64)), Ordering::SeqCst));
    }
}

/// Replaces rather than closes, so that the child's copies of our owners still own their numbers.
extern "C" fn in_child() {
    after_fork();
    GENERATION.fetch_add(1, Ordering::Relaxed);
    // SAFETY: these calls are async-signal-safe, and touch only descriptors that are ours.
    unsafe {
        let null = libc::open(c"/dev/null".as_ptr(), libc::O_RDWR | libc::O_CLOEXEC);
        for (index, word) in WITHHELD.iter().enumerate() {
            let mut bits = word.load(Ordering::SeqCst);
            while bits != 0 {
                libc::dup3(
                    null,
                    (index * 64) as RawFd + bits.trailing_zeros() as RawFd,
                    libc::O_CLOEXEC,
                );
                bits &= bits - 1;
            }
        }
        libc::close(null);
    }
}

impl<T: AsFd> Deref for Withheld<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.0
    }
}

impl<T: AsFd> DerefMut for Withheld<T> {
    fn deref_mut(&mut self) -> &mut T {
        &mut self.0
    }
}

impl<T: AsFd> AsFd for Withheld<T> {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

/// Runs `check` in a forked child, which an alarm ends if it hangs.
#[cfg(test)]
pub fn holds_in_child(check: impl FnOnce() -> bool) -> bool {
    // SAFETY: the child runs only the code under test.
    unsafe {
        let child = libc::fork();
        if child == 0 {
            libc::alarm(20);
            let outcome = std::panic::catch_unwind(std::panic::AssertUnwindSafe(check));
            libc::_exit((!outcome.unwrap_or(false)).into());
        }
        let mut status = -1;
        assert_eq!(libc::waitpid(child, &mut status, 0), child);
        status == 0
    }
}

#[cfg(test)]
mod tests {
    use std::io::Read;
    use std::os::unix::net::UnixStream;
    use std::time::Duration;

    use super::*;

    #[test]
    fn a_living_child_does_not_hold_a_stream_open() {
        let (ours, mut theirs) = UnixStream::pair().unwrap();
        let ours = Withheld::new(ours);
        // SAFETY: the child only waits to be killed.
        let child = unsafe {
            let child = libc::fork();
            if child == 0 {
                libc::sleep(30);
                libc::_exit(0);
            }
            child
        };
        assert!(child > 0);
        drop(ours);
        theirs
            .set_read_timeout(Some(Duration::from_secs(10)))
            .unwrap();
        let end = theirs.read(&mut [0]);
        // SAFETY: the process is our child.
        unsafe {
            libc::kill(child, libc::SIGKILL);
            libc::waitpid(child, std::ptr::null_mut(), 0);
        }
        assert_eq!(end.unwrap(), 0);
    }
}

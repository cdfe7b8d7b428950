//! Keeps descriptors from forked children. Close-on-exec is not enough: a data loader's workers
//! never exec, and while one holds our sockets the peer cannot see that this process has died.

use std::ops::{Deref, DerefMut};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, RawFd};
use std::sync::Once;
use std::sync::atomic::{AtomicU64, Ordering};

/// A bit for each descriptor, up to the kernel's usual ceiling. It is read where no lock may be taken.
static WITHHELD: [AtomicU64; 1 << 14] = [const { AtomicU64::new(0) }; 1 << 14];

static GENERATION: AtomicU64 = AtomicU64::new(0);

/// Higher in a child than in its parent, once anything is withheld. It costs no system call.
#[inline]
pub fn generation() -> u64 {
    GENERATION.load(Ordering::Relaxed)
}

pub type Socket = Withheld<std::net::TcpStream>;

/// In a forked child, its descriptor is `/dev/null`.
pub struct Withheld<T: AsFd>(T);

impl<T: AsFd> Withheld<T> {
    pub fn new(owner: T) -> Self {
        static HANDLER: Once = Once::new();
        // SAFETY: the handler makes only calls that are safe in a forked child.
        HANDLER.call_once(|| _ = unsafe { libc::pthread_atfork(None, None, Some(in_child)) });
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
unsafe extern "C" fn in_child() {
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

//! Wakes a thread that sleeps on descriptors.

use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};

use nix::sys::eventfd::{EfdFlags, EventFd};

/// Readable from a ring until it is silenced. Whoever waits for it silences it before looking for
/// the news, so that no ring is lost.
pub struct Bell(EventFd);

impl Bell {
    pub fn new() -> io::Result<Self> {
        let flags = EfdFlags::EFD_CLOEXEC | EfdFlags::EFD_NONBLOCK;
        Ok(Self(EventFd::from_flags(flags)?))
    }

    pub fn ring(&self) {
        // It fails only if it is already ringing.
        let _ = self.0.write(1);
    }

    pub fn silence(&self) {
        // It fails only if it is already silent.
        let _ = self.0.read();
    }

    /// Its entry for `poll`.
    pub fn watch(&self) -> libc::pollfd {
        libc::pollfd {
            fd: self.0.as_raw_fd(),
            events: libc::POLLIN,
            revents: 0,
        }
    }
}

impl AsFd for Bell {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

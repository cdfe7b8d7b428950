//! Where one stream's errands are left for its worker.
//!
//! The worker touches the socket and the host's memory only under the tray's lock, in a system call
//! that does not wait. So taking the errands back lasts no longer than one copy, and the host's data
//! path, which never takes that lock, waits for nothing.

use std::io;
use std::os::fd::{BorrowedFd, RawFd};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::mpsc::{self, Receiver, SyncSender};
use std::sync::{Arc, Mutex, OnceLock};

use zerocopy::IntoBytes;

use crate::locks::lock;
use crate::memory::Span;
use crate::transport::tcp::frame::Header;
use crate::transport::tcp::socket;

/// Unfinished errands of one stream.
pub const ERRANDS: usize = 64;

pub struct Errand {
    fd: RawFd,
    /// To be written first, and how much of it has been. `None` if `rest` is to be filled.
    header: Option<(Header, usize)>,
    rest: Span,
}

pub enum Step {
    Idle,
    Waits(libc::pollfd),
    Moved,
    /// An errand has finished or failed.
    Ended,
}

impl Errand {
    pub fn new(fd: RawFd, header: Option<Header>, rest: Span) -> Self {
        let header = header.map(|header| (header, 0));
        Self { fd, header, rest }
    }

    /// One system call.
    fn step(&mut self) -> io::Result<Step> {
        // SAFETY: whoever gave the errand keeps the socket open until the desk is dismissed.
        let socket = unsafe { BorrowedFd::borrow_raw(self.fd) };
        let (count, head, events) = match &mut self.header {
            None => (socket::read(socket, self.rest, &mut [])?, 0, libc::POLLIN),
            Some((header, written)) => {
                let head = &header.as_bytes()[*written..];
                let mut parts = socket::Parts::<2>::new();
                parts.push_bytes(head);
                parts.push_span(self.rest);
                let count = parts.write(socket)?;
                *written += count.min(head.len());
                (count, head.len(), libc::POLLOUT)
            }
        };
        self.rest = self.rest.after(count.saturating_sub(head));
        Ok(match count {
            0 => Step::Waits(socket::watch(self.fd, events)),
            _ if count >= head && self.rest.is_empty() => Step::Ended,
            _ => Step::Moved,
        })
    }
}

struct Tray {
    begun: Option<Errand>,
    waiting: Receiver<Errand>,
}

pub struct Desk {
    tray: Mutex<Tray>,
    /// Set before the lock is taken, so that a busy worker cannot keep winning it.
    is_dismissed: AtomicBool,
    finished: AtomicU64,
    failure: OnceLock<io::Error>,
}

impl Desk {
    pub fn new() -> (Arc<Self>, SyncSender<Errand>) {
        let (errands, waiting) = mpsc::sync_channel(ERRANDS);
        let begun = None;
        let desk = Self {
            tray: Mutex::new(Tray { begun, waiting }),
            is_dismissed: AtomicBool::new(false),
            finished: AtomicU64::new(0),
            failure: OnceLock::new(),
        };
        (Arc::new(desk), errands)
    }

    /// Waits out a step that has begun. There is none after it.
    pub fn dismiss(&self) {
        // The lock orders it before any later step.
        self.is_dismissed.store(true, Ordering::Relaxed);
        drop(lock(&self.tray));
    }

    pub fn is_over(&self) -> bool {
        self.is_dismissed.load(Ordering::Relaxed) || self.failure.get().is_some()
    }

    /// How many errands have finished. What they read is visible to the caller.
    pub fn finished(&self) -> io::Result<u64> {
        let Some(cause) = self.failure.get() else {
            return Ok(self.finished.load(Ordering::Acquire));
        };
        Err(match cause.raw_os_error() {
            Some(code) => io::Error::from_raw_os_error(code),
            None => io::Error::new(cause.kind(), cause.to_string()),
        })
    }

    /// The worker's part: takes the oldest errand one system call further.
    pub fn attend(&self) -> Step {
        let tray = &mut *lock(&self.tray);
        if self.is_over() {
            return Step::Idle;
        }
        let Some(mut errand) = tray.begun.take().or_else(|| tray.waiting.try_recv().ok()) else {
            return Step::Idle;
        };
        match errand.step() {
            Ok(Step::Ended) => _ = self.finished.fetch_add(1, Ordering::Release),
            Err(cause) => _ = self.failure.set(cause),
            Ok(step) => {
                tray.begun = Some(errand);
                return step;
            }
        }
        Step::Ended
    }
}

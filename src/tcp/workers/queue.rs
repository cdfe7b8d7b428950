//! Where one stream's jobs are left for its worker.
//!
//! The worker touches the socket and the host's memory only under the queue's lock, in a system call
//! that does not wait. So taking the jobs back lasts no longer than one copy, and the host's data
//! path, which takes that lock only from a worker without jobs, waits for nothing.

use std::io;
use std::os::fd::{BorrowedFd, RawFd};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::mpsc::{self, Receiver, SyncSender};
use std::sync::{Arc, Mutex, OnceLock};

use zerocopy::IntoBytes;

use crate::locks::lock;
use crate::memory::Span;
use crate::tcp::frame::Header;
use crate::tcp::socket;

/// Unfinished jobs of one stream.
pub const MAX_JOBS: usize = 64;

pub struct Job {
    fd: RawFd,
    /// To be written first, and how much of it has been. `None` if `rest` is to be filled.
    header: Option<(Header, usize)>,
    rest: Span,
}

pub enum Step {
    Idle,
    Waits(libc::pollfd),
    Moved,
    /// A job has finished or failed.
    Ended,
}

impl Job {
    pub fn new(fd: RawFd, header: Option<Header>, rest: Span) -> Self {
        let header = header.map(|header| (header, 0));
        Self { fd, header, rest }
    }

    /// One system call.
    fn step(&mut self) -> io::Result<Step> {
        // SAFETY: whoever gave the job keeps the socket open until the queue is cancelled.
        let socket = unsafe { BorrowedFd::borrow_raw(self.fd) };
        let (count, head, events) = match &mut self.header {
            None => (socket::read(socket, self.rest, &mut [])?, 0, libc::POLLIN),
            Some((header, written)) => {
                let head = &header.as_bytes()[*written..];
                let mut parts = socket::Parts::new();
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

struct Jobs {
    begun: Option<Job>,
    waiting: Receiver<Job>,
}

pub struct JobQueue {
    jobs: Mutex<Jobs>,
    /// Set before the lock is taken, so that a busy worker cannot keep winning it.
    is_cancelled: AtomicBool,
    finished: AtomicU64,
    failure: OnceLock<io::Error>,
}

impl JobQueue {
    pub fn new() -> (Arc<Self>, SyncSender<Job>) {
        let (jobs, waiting) = mpsc::sync_channel(MAX_JOBS);
        let begun = None;
        let queue = Self {
            jobs: Mutex::new(Jobs { begun, waiting }),
            is_cancelled: AtomicBool::new(false),
            finished: AtomicU64::new(0),
            failure: OnceLock::new(),
        };
        (Arc::new(queue), jobs)
    }

    /// Waits out a step that has begun. There is none after it.
    pub fn cancel(&self) {
        // The lock orders it before any later step.
        self.is_cancelled.store(true, Ordering::Relaxed);
        drop(lock(&self.jobs));
    }

    pub fn fail(&self, cause: io::Error) {
        let _ = self.failure.set(cause);
    }

    fn is_over(&self) -> bool {
        self.is_cancelled.load(Ordering::Relaxed) || self.failure.get().is_some()
    }

    /// How many jobs have finished. What they read is visible to the caller.
    pub fn finished(&self) -> io::Result<u64> {
        let Some(cause) = self.failure.get() else {
            return Ok(self.finished.load(Ordering::Acquire));
        };
        Err(match cause.raw_os_error() {
            Some(code) => io::Error::from_raw_os_error(code),
            None => io::Error::new(cause.kind(), cause.to_string()),
        })
    }

    /// The worker's part: takes the oldest job one system call further.
    pub fn serve(&self) -> Step {
        let jobs = &mut *lock(&self.jobs);
        if self.is_over() {
            return Step::Idle;
        }
        let Some(mut job) = jobs.begun.take().or_else(|| jobs.waiting.try_recv().ok()) else {
            return Step::Idle;
        };
        match job.step() {
            Ok(Step::Ended) => _ = self.finished.fetch_add(1, Ordering::Release),
            Err(cause) => self.fail(cause),
            Ok(step) => {
                jobs.begun = Some(job);
                return step;
            }
        }
        Step::Ended
    }
}

//! Threads that move the bytes of large pieces, since one core cannot fill a fast link.
//!
//! A worker knows nothing of the protocol. The host's calls give it ranges of a stream to write or to
//! fill, and later see how many it has finished.

pub(super) mod demand;
mod pool;
mod queue;
mod thread;

use std::io;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::sync::Arc;
use std::sync::mpsc::SyncSender;

pub use pool::Crew;
use queue::{Job, JobQueue, MAX_JOBS};
pub(super) use thread::Worker;

use super::frame::Header;
use crate::memory::Span;

/// Less is moved sooner than a worker could take it up.
pub const WORKER_PIECE: u32 = 32 << 10;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Direction {
    Read,
    Write,
}

/// One stream's use of a worker. Once it is dropped, the worker has let go of all that it was given.
pub struct WorkerHandle {
    queue: Arc<JobQueue>,
    jobs: SyncSender<Job>,
    worker: Arc<Worker>,
    direction: Direction,
    given: u64,
    /// As of the last `collect`.
    finished: u64,
}

impl WorkerHandle {
    pub(super) fn new(worker: &Arc<Worker>) -> Self {
        let (queue, jobs) = JobQueue::new();
        Self {
            queue,
            jobs,
            worker: worker.clone(),
            direction: Direction::Read,
            given: 0,
            finished: 0,
        }
    }

    pub(super) fn worker(&self) -> &Arc<Worker> {
        &self.worker
    }

    /// What the worker is doing, as of the last `collect`.
    pub(super) fn job(&self) -> Option<Direction> {
        (self.given > self.finished).then_some(self.direction)
    }

    pub(super) fn is_full(&self) -> bool {
        self.given - self.finished == MAX_JOBS as u64
    }

    /// Whether `collect` would find anything.
    pub(super) fn has_news(&self) -> bool {
        !self
            .queue
            .finished()
            .is_ok_and(|count| count == self.finished)
    }

    /// # Safety
    /// The socket stays open, and the piece valid, until the job is finished or the handle dropped.
    pub(super) unsafe fn write(&mut self, socket: BorrowedFd, header: Header, piece: Span) {
        let job = Job::new(socket.as_raw_fd(), Some(header), piece);
        self.give(Direction::Write, job);
    }

    /// # Safety
    /// As for `write`.
    pub(super) unsafe fn read(&mut self, socket: BorrowedFd, into: Span) {
        self.give(Direction::Read, Job::new(socket.as_raw_fd(), None, into));
    }

    fn give(&mut self, direction: Direction, job: Job) {
        (self.direction, self.given) = (direction, self.given + 1);
        self.jobs.try_send(job).expect("the handle is not full");
        self.worker.notify(&self.queue);
    }

    /// Takes note of the jobs that have ended. After an error no more will, and the handle is idle.
    pub(super) fn collect(&mut self) -> io::Result<()> {
        let finished = self.queue.finished();
        self.finished = *finished.as_ref().unwrap_or(&self.given);
        finished.map(drop)
    }
}

impl Drop for WorkerHandle {
    fn drop(&mut self) {
        if self.worker.is_inherited() {
            return;
        }
        self.queue.cancel();
        // A thread that waits on the socket would keep it from closing.
        self.worker.notify(&self.queue);
    }
}

#[cfg(test)]
mod tests {
    use std::io::{Read, Write};
    use std::os::fd::AsFd;
    use std::os::unix::net::UnixStream;
    use std::time::{Duration, Instant};

    use super::*;
    use crate::memory::Arena;

    fn await_end(handle: &mut WorkerHandle) -> io::Result<()> {
        let deadline = Instant::now() + Duration::from_secs(30);
        while handle.job().is_some() {
            assert!(Instant::now() < deadline);
            handle.collect()?;
        }
        Ok(())
    }

    #[test]
    fn a_dropped_handle_reads_no_more_and_holds_up_no_other() {
        let (memory, worker) = (Arena::new(16).unwrap(), Arc::new(Worker::start().unwrap()));
        let [mut dropped, mut kept] = [0, 1].map(|_| WorkerHandle::new(&worker));
        let [(mut first, mut to_first), (second, mut to_second)] =
            [0, 1].map(|_| UnixStream::pair().unwrap());
        // SAFETY: the memory and the sockets outlive the jobs.
        unsafe {
            dropped.read(first.as_fd(), memory.span().prefix(8));
            kept.read(second.as_fd(), memory.span().after(8));
        }
        drop(dropped);
        to_first.write_all(b"too late").unwrap();
        to_second.write_all(b"in  time").unwrap();
        await_end(&mut kept).unwrap();

        let mut unread = [0; 8];
        let patience = Some(Duration::from_secs(5));
        first.set_read_timeout(patience).unwrap();
        first.read_exact(&mut unread).unwrap();
        assert_eq!(&unread, b"too late");
    }

    #[test]
    fn a_failure_keeps_its_cause() {
        let (memory, worker) = (Arena::new(8).unwrap(), Arc::new(Worker::start().unwrap()));
        let mut handle = WorkerHandle::new(&worker);
        let (own, _) = UnixStream::pair().unwrap();
        // SAFETY: the memory and the socket outlive the job.
        unsafe { handle.write(own.as_fd(), Header::new(0, 8), memory.span()) };
        let cause = await_end(&mut handle).unwrap_err();
        assert_eq!(cause.raw_os_error(), Some(libc::EPIPE));
        assert_eq!(handle.job(), None);
    }
}

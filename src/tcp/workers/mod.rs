//! Threads that move the bytes of large pieces, since one core cannot fill a fast link.
//!
//! A worker knows nothing of the protocol. The host's calls give it ranges of a stream to write or to
//! fill, and later see how many it has finished.

mod queue;
mod thread;

use std::io;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::sync::Arc;
use std::sync::mpsc::SyncSender;

use queue::{Job, JobQueue, MAX_JOBS};
use thread::Worker;

use super::frame::Header;
use crate::bell::Bell;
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
    /// What the worker is doing, as of the last `collect`.
    pub(super) fn job(&self) -> Option<Direction> {
        (self.given > self.finished).then_some(self.direction)
    }

    pub(super) fn is_full(&self) -> bool {
        self.given - self.finished == MAX_JOBS as u64
    }

    /// Rings after a job ends, on any of the half's streams.
    pub(super) fn bell(&self) -> &Arc<Bell> {
        self.worker.done()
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
        self.worker.wake();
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
        self.worker.wake();
    }
}

/// A half's workers. Each starts with the first of its lanes, and ends with the pool's last handle.
pub struct WorkerPool {
    workers: Box<[Option<Arc<Worker>>]>,
    done: Option<Arc<Bell>>,
}

impl WorkerPool {
    pub fn new(threads: usize) -> Self {
        Self {
            workers: vec![None; threads].into(),
            done: None,
        }
    }

    /// For a new stream of this lane. `None` if there are no workers.
    pub fn handle(&mut self, lane: usize) -> io::Result<Option<WorkerHandle>> {
        let Some(index) = lane.checked_rem(self.workers.len()) else {
            return Ok(None);
        };
        let done = match &mut self.done {
            Some(done) => done,
            none => none.insert(Arc::new(Bell::new()?)),
        };
        let worker = match &mut self.workers[index] {
            Some(worker) => worker,
            none => none.insert(Arc::new(Worker::start(done.clone())?)),
        };
        let (queue, jobs) = JobQueue::new();
        worker.assign(queue.clone())?;
        Ok(Some(WorkerHandle {
            queue,
            jobs,
            worker: worker.clone(),
            direction: Direction::Read,
            given: 0,
            finished: 0,
        }))
    }
}

#[cfg(test)]
mod tests {
    use std::io::{Read, Write};
    use std::os::fd::AsFd;
    use std::os::unix::net::UnixStream;
    use std::time::Duration;

    use super::*;
    use crate::memory::Arena;

    fn await_end(handle: &mut WorkerHandle) -> io::Result<()> {
        while handle.job().is_some() {
            let mut bell = [handle.bell().watch()];
            // SAFETY: there is one entry.
            assert_eq!(unsafe { libc::poll(bell.as_mut_ptr(), 1, 30_000) }, 1);
            handle.bell().silence();
            handle.collect()?;
        }
        Ok(())
    }

    #[test]
    fn a_dropped_handle_reads_no_more_and_holds_up_no_other() {
        let (memory, mut pool) = (Arena::new(16).unwrap(), WorkerPool::new(1));
        let [mut dropped, mut kept] = [0, 1].map(|lane| pool.handle(lane).unwrap().unwrap());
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
        let (memory, mut pool) = (Arena::new(8).unwrap(), WorkerPool::new(1));
        let mut handle = pool.handle(0).unwrap().unwrap();
        let (own, _) = UnixStream::pair().unwrap();
        // SAFETY: the memory and the socket outlive the job.
        unsafe { handle.write(own.as_fd(), Header::new(0, 8), memory.span()) };
        let cause = await_end(&mut handle).unwrap_err();
        assert_eq!(cause.raw_os_error(), Some(libc::EPIPE));
        assert_eq!(handle.job(), None);
    }
}

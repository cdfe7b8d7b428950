//! Threads that move the bytes of large pieces, since one core cannot fill a fast link.
//!
//! A worker knows nothing of the protocol. The host's calls give it ranges of a stream to write or to
//! fill, and later see how many it has finished.

mod desk;
mod thread;

use std::io;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::sync::Arc;
use std::sync::mpsc::SyncSender;

use desk::{Desk, ERRANDS, Errand};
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
pub struct Hand {
    desk: Arc<Desk>,
    errands: SyncSender<Errand>,
    worker: Arc<Worker>,
    direction: Direction,
    given: u64,
    /// As of the last `collect`.
    finished: u64,
}

impl Hand {
    /// What the worker is doing, as of the last `collect`.
    pub(super) fn errand(&self) -> Option<Direction> {
        (self.given > self.finished).then_some(self.direction)
    }

    pub(super) fn is_full(&self) -> bool {
        self.given - self.finished == ERRANDS as u64
    }

    /// Rings after an errand ends, on any of the half's streams.
    pub(super) fn bell(&self) -> &Arc<Bell> {
        self.worker.done()
    }

    /// # Safety
    /// The socket stays open, and the piece valid, until the errand is finished or the hand dropped.
    pub(super) unsafe fn write(&mut self, socket: BorrowedFd, header: Header, piece: Span) {
        let errand = Errand::new(socket.as_raw_fd(), Some(header), piece);
        self.give(Direction::Write, errand);
    }

    /// # Safety
    /// As for `write`.
    pub(super) unsafe fn read(&mut self, socket: BorrowedFd, into: Span) {
        self.give(Direction::Read, Errand::new(socket.as_raw_fd(), None, into));
    }

    fn give(&mut self, direction: Direction, errand: Errand) {
        (self.direction, self.given) = (direction, self.given + 1);
        self.errands.try_send(errand).expect("the hand is not full");
        self.worker.wake();
    }

    /// Takes note of the errands that have ended. After an error no more will, and the hand is idle.
    pub(super) fn collect(&mut self) -> io::Result<()> {
        let finished = self.desk.finished();
        self.finished = *finished.as_ref().unwrap_or(&self.given);
        finished.map(drop)
    }
}

impl Drop for Hand {
    fn drop(&mut self) {
        if self.worker.is_inherited() {
            return;
        }
        self.desk.dismiss();
        // A thread that waits on the socket would keep it from closing.
        self.worker.wake();
    }
}

/// A half's workers. Each starts with the first of its lanes, and ends with the crew's last hand.
pub struct Crew {
    workers: Box<[Option<Arc<Worker>>]>,
    done: Option<Arc<Bell>>,
}

impl Crew {
    pub fn new(threads: usize) -> Self {
        Self {
            workers: vec![None; threads].into(),
            done: None,
        }
    }

    /// For a new stream of this lane. `None` if there are no workers.
    pub fn hand(&mut self, lane: usize) -> io::Result<Option<Hand>> {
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
        let (desk, errands) = Desk::new();
        worker.assign(desk.clone())?;
        Ok(Some(Hand {
            desk,
            errands,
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

    fn await_end(hand: &mut Hand) -> io::Result<()> {
        while hand.errand().is_some() {
            let mut bell = [hand.bell().watch()];
            // SAFETY: there is one entry.
            assert_eq!(unsafe { libc::poll(bell.as_mut_ptr(), 1, 30_000) }, 1);
            hand.bell().silence();
            hand.collect()?;
        }
        Ok(())
    }

    #[test]
    fn a_dropped_hand_reads_no_more_and_holds_up_no_other() {
        let (memory, mut crew) = (Arena::new(16).unwrap(), Crew::new(1));
        let [mut dropped, mut kept] = [0, 1].map(|lane| crew.hand(lane).unwrap().unwrap());
        let [(mut first, mut to_first), (second, mut to_second)] =
            [0, 1].map(|_| UnixStream::pair().unwrap());
        // SAFETY: the memory and the sockets outlive the errands.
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
        let (memory, mut crew) = (Arena::new(8).unwrap(), Crew::new(1));
        let mut hand = crew.hand(0).unwrap().unwrap();
        let (own, _) = UnixStream::pair().unwrap();
        // SAFETY: the memory and the socket outlive the errand.
        unsafe { hand.write(own.as_fd(), Header::new(0, 8), memory.span()) };
        let cause = await_end(&mut hand).unwrap_err();
        assert_eq!(cause.raw_os_error(), Some(libc::EPIPE));
        assert_eq!(hand.errand(), None);
    }
}

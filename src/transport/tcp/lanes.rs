//! What the two halves do alike with their streams.

use std::io;
use std::os::fd::BorrowedFd;
use std::time::Duration;

use super::frame::{self, Header};
use super::holdback::Holdback;
use super::set::StreamSet;
use super::stream::Stream;
use crate::clock::{self, MILLISECOND, Nanos};
use crate::transport::{LaneFailure, LaneId, Lanes, NOTE_BYTES, Note, Pulse};

/// The state that only a sender or only a receiver has.
pub trait Half {
    fn new(lanes: usize) -> Self;

    fn on_install(&mut self, id: LaneId);

    fn on_stop(&mut self) {}

    fn on_upkeep(&mut self) {}
}

pub struct Streams<H> {
    pub(super) set: StreamSet,
    pub(super) half: H,
}

impl<H: Half> Streams<H> {
    pub fn new(lanes: usize) -> io::Result<Self> {
        Ok(Self {
            set: StreamSet::new(lanes, Holdback::new()?),
            half: H::new(lanes),
        })
    }

    /// Whenever it becomes readable, the half is due an upkeep.
    pub fn alarm(&self) -> BorrowedFd<'_> {
        self.set.holdback.alarm()
    }
}

impl<H: Half> Lanes for Streams<H> {
    type Lane = Stream;

    const COPIES: bool = true;
    /// Longer than the kernel's shortest retransmission timeout, so one lost packet is no fault.
    const PATIENCE: Nanos = 260 * MILLISECOND;

    #[inline]
    fn now(&self) -> Nanos {
        clock::now()
    }

    fn count(&self) -> usize {
        self.set.streams.len()
    }

    fn install(&mut self, id: LaneId, stream: Stream) {
        self.set.install(id.lane, stream);
        self.half.on_install(id);
    }

    fn remove(&mut self, lane: usize) -> Option<Stream> {
        self.set.remove(lane)
    }

    /// Only our own calls and its worker touch the host's memory, so closing a stream is enough.
    fn stop(&mut self, lane: usize) {
        if let Some(stream) = self.remove(lane) {
            // A reset, or the kernel would go on offering its bytes to a dead path.
            let _ = socket2::SockRef::from(&stream.fd()).set_linger(Some(Duration::ZERO));
        }
        self.half.on_stop();
    }

    fn probe(&mut self, lane: usize, _full: bool) {
        if !self.set.blocked.contains(lane) {
            self.set.send(lane, Header::new(frame::PROBE, 0), &[]);
        }
    }

    fn pulse(&mut self, lane: usize) -> Pulse {
        self.set.streams[lane]
            .as_mut()
            .map_or_else(Pulse::default, Stream::pulse)
    }

    fn send_note(&mut self, lane: usize, note: &Note) {
        self.set
            .send(lane, Header::new(frame::NOTE, NOTE_BYTES), &note.encode());
    }

    fn sockets(&self) -> Option<&[libc::pollfd]> {
        Some(self.set.sockets())
    }

    /// An upkeep must hear from every stream.
    fn begin_upkeep(&mut self) {
        self.set.forget_focus();
        self.half.on_upkeep();
    }

    fn take_notes(&mut self, into: &mut Vec<Note>) {
        into.append(&mut self.set.notes);
    }

    #[inline]
    fn has_failures(&self) -> bool {
        !self.set.failures.is_empty()
    }

    fn take_failure(&mut self) -> Option<LaneFailure> {
        self.set.failures.pop_front()
    }
}

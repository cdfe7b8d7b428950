//! What the two halves do alike with their streams.

use std::io;
use std::time::Duration;

use super::frame::{self, Header, MAX_BODY};
use super::set::StreamSet;
use super::stream::Stream;
use super::workers::Crew;
use crate::clock::{self, MILLISECOND, Nanos};
use crate::proto::{LaneFailure, LaneId, Lanes, NOTE_BYTES, Note, Pulse};

/// The largest packet that Ethernet is usually set up for.
const JUMBO_FRAME: usize = 9000;

/// The state that only a sender or only a receiver has.
pub trait Role: Sized {
    fn on_install(&mut self, id: LaneId);

    fn on_fence(&mut self, lane: usize);

    fn on_tick(&mut self) {}

    /// Whether it keeps something for the host's next call.
    fn is_holding(&self) -> bool {
        false
    }
}

pub struct Streams<H> {
    // First, so that workers let go of the half's memory before it is unmapped.
    pub(super) set: StreamSet,
    pub(super) half: H,
}

impl<H: Role> Streams<H> {
    pub(super) fn of(half: H, lanes: usize, threads: Option<usize>) -> io::Result<Self> {
        let set = StreamSet::new(lanes, Crew::new(threads))?;
        Ok(Self { set, half })
    }

    /// What to wait on for anything to arrive or leave. `None` if the host had better call again.
    pub fn sockets(&self) -> Option<&[libc::pollfd]> {
        self.set.sockets().filter(|_| !self.half.is_holding())
    }
}

impl<H: Role> Lanes for Streams<H> {
    type Lane = Stream;

    /// Longer than the kernel's shortest retransmission timeout, so one lost packet is no fault.
    const PATIENCE: Nanos = 260 * MILLISECOND;

    #[inline]
    fn now() -> Nanos {
        clock::now()
    }

    fn count(&self) -> usize {
        self.set.streams.len()
    }

    fn install(&mut self, id: LaneId, stream: Stream) {
        self.set.install(id.lane, stream);
        self.half.on_install(id);
    }

    /// Only our own calls and its worker touch the host's memory, so this already ends that.
    fn remove(&mut self, lane: usize) -> Option<Stream> {
        self.set.remove(lane)
    }

    /// It will be reset, or the kernel would go on offering its bytes to a dead path.
    fn on_fence(&mut self, lane: usize) {
        if let Some(stream) = &self.set.streams[lane] {
            let _ = socket2::SockRef::from(&stream.fd()).set_linger(Some(Duration::ZERO));
        }
        self.half.on_fence(lane);
    }

    /// A fresh stream's small packet is its SYN.
    fn probe(&mut self, lane: usize, full: bool) {
        if let Some(stream) = self.set.streams[lane].as_mut().filter(|_| full) {
            for _ in 0..JUMBO_FRAME.div_ceil(MAX_BODY) {
                (stream.outbox).push_frame(Header::new(frame::PROBE, MAX_BODY), &[0; MAX_BODY]);
            }
        }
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

    /// A tick must hear from every stream.
    fn on_tick(&mut self) {
        self.set.on_tick();
        self.half.on_tick();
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

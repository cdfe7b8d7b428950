//! What the two halves do alike with their streams.

use std::collections::VecDeque;
use std::os::fd::AsRawFd;
use std::time::Duration;

use super::frame::{self, Header};
use super::socket;
use super::stream::{ReadError, Sink, Stream};
use crate::clock::{self, MILLISECOND, Nanos};
use crate::error::Result;
use crate::lane_set::LaneSet;
use crate::transport::{LaneFailure, LaneId, Lanes, NOTE_BYTES, Note, Pulse};

/// Holds a batch of small frames. The start of a large message is copied from it, so it is short.
const SCRATCH_BYTES: usize = 20 << 10;

const UNWATCHED: libc::pollfd = libc::pollfd {
    fd: -1,
    events: 0,
    revents: 0,
};

/// The state that only a sender or only a receiver has.
pub trait Half {
    fn new(lanes: usize) -> Self;

    fn on_install(&mut self, id: LaneId);

    fn on_stop(&mut self) {}
}

pub struct Streams<H> {
    pub(super) set: StreamSet,
    pub(super) half: H,
}

pub(super) struct StreamSet {
    pub streams: Box<[Option<Stream>]>,
    /// Streams that hold bytes which the kernel would not take.
    pub blocked: LaneSet,
    sockets: Box<[libc::pollfd]>,
    scratch: Box<[u8]>,
    notes: Vec<Note>,
    failures: VecDeque<LaneFailure>,
}

/// Takes notes and probes, and passes on the rest.
struct Sorter<'a, S> {
    notes: &'a mut Vec<Note>,
    rest: &'a mut S,
}

impl<S: Sink> Sink for Sorter<'_, S> {
    fn locate(&mut self, header: &Header) -> Result<crate::memory::Span> {
        self.rest.locate(header)
    }

    fn accept(&mut self, lane: usize, header: &Header, body: &[u8]) -> Result<()> {
        match header.kind {
            frame::NOTE => self.notes.extend(Note::decode(body)),
            frame::PROBE => {}
            _ => return self.rest.accept(lane, header, body),
        }
        Ok(())
    }
}

impl StreamSet {
    pub fn flush(&mut self, lane: usize) {
        let flushed = self.streams[lane].as_mut().map_or(Ok(true), Stream::flush);
        if flushed.map_err(|cause| self.broke(lane, cause)) == Ok(true) {
            self.blocked.remove(lane);
            self.sockets[lane].events = libc::POLLIN;
        } else {
            self.blocked.insert(lane);
            self.sockets[lane].events = libc::POLLIN | libc::POLLOUT;
        }
    }

    /// Reads and writes whatever can be. One system call finds which streams those are.
    pub fn advance(&mut self, sink: &mut impl Sink) -> Result<()> {
        if let [only] = &mut *self.sockets {
            only.revents = only.events;
        } else if !socket::poll(&mut self.sockets) {
            return Ok(());
        }
        for lane in 0..self.sockets.len() {
            let ready = self.sockets[lane].revents;
            if ready & libc::POLLOUT != 0 {
                self.flush(lane);
            }
            if ready & !libc::POLLOUT == 0 || self.sockets[lane].fd < 0 {
                continue;
            }
            let Some(stream) = &mut self.streams[lane] else {
                continue;
            };
            match stream.read(
                lane,
                &mut self.scratch,
                &mut Sorter {
                    notes: &mut self.notes,
                    rest: sink,
                },
            ) {
                Ok(()) => {}
                Err(ReadError::Protocol(error)) => return Err(error),
                Err(ReadError::Broken(cause)) => {
                    self.sockets[lane] = UNWATCHED;
                    self.broke(lane, cause);
                }
            }
        }
        Ok(())
    }

    fn broke(&mut self, lane: usize, cause: std::io::Error) {
        // A bad buffer would be as bad on any lane.
        self.fail(
            lane,
            cause.to_string(),
            cause.raw_os_error() == Some(libc::EFAULT),
        );
    }

    pub fn fail(&mut self, lane: usize, evidence: String, fatal: bool) {
        self.failures.push_back(LaneFailure {
            lane,
            evidence,
            fatal,
        });
    }

    fn send(&mut self, lane: usize, header: Header, body: &[u8]) {
        if self.streams[lane]
            .as_mut()
            .is_some_and(|stream| stream.queue(header, body))
        {
            self.flush(lane);
        }
    }
}

impl<H: Half> Streams<H> {
    pub fn new(lanes: usize) -> Self {
        let set = StreamSet {
            streams: (0..lanes).map(|_| None).collect(),
            blocked: LaneSet::EMPTY,
            sockets: vec![UNWATCHED; lanes].into(),
            scratch: vec![0; SCRATCH_BYTES].into(),
            notes: Vec::new(),
            failures: VecDeque::new(),
        };
        Self {
            set,
            half: H::new(lanes),
        }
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
        let fd = stream.socket.as_raw_fd();
        self.set.sockets[id.lane] = libc::pollfd {
            fd,
            events: libc::POLLIN,
            revents: 0,
        };
        self.set.streams[id.lane] = Some(stream);
        self.half.on_install(id);
    }

    fn remove(&mut self, lane: usize) -> Option<Stream> {
        self.set.sockets[lane] = UNWATCHED;
        self.set.blocked.remove(lane);
        self.set.streams[lane].take()
    }

    /// Only our own calls touch the host's memory, so closing a stream is enough.
    fn stop(&mut self, lane: usize) {
        if let Some(stream) = self.remove(lane) {
            // A reset, or the kernel would go on offering its bytes to a dead path.
            let _ = socket2::SockRef::from(&stream.socket).set_linger(Some(Duration::ZERO));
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
        Some(&self.set.sockets)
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

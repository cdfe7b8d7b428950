//! A half's streams together: which of them to read and write in a call.

use std::collections::VecDeque;
use std::os::fd::{AsRawFd, RawFd};

use memmap2::MmapMut;

use super::frame::{self, Header};
use super::socket::{self, watch};
use super::stream::{ReadError, Sink, Stream};
use super::workers::{Crew, Direction, WorkerHandle};
use crate::clock::{self, MICROSECOND, Nanos};
use crate::error::Result;
use crate::lane_set::LaneSet;
use crate::memory::Span;
use crate::proto::{LaneFailure, Note};

/// Holds a batch of small frames.
const SCRATCH_BYTES: usize = 36 << 10;

/// After this many reads in a row of one stream, it is read without first asking which are ready.
const FOCUS_AFTER: u32 = 16;

/// The others are then asked about this often: sooner if that stream has nothing.
const IDLE_SWEEP_PACE: Nanos = 10 * MICROSECOND;
const BUSY_SWEEP_PACE: Nanos = 100 * MICROSECOND;

const NO_FD: RawFd = -1;

const UNWATCHED: libc::pollfd = watch(NO_FD, 0);

pub struct StreamSet {
    pub streams: Box<[Option<Stream>]>,
    installed: LaneSet,
    /// Streams with bytes that neither the kernel nor a worker would take.
    pub blocked: LaneSet,
    /// Streams that have ended, and those that a worker has.
    ended: LaneSet,
    away: LaneSet,
    /// One for each lane.
    sockets: Box<[libc::pollfd]>,
    crew: Crew,
    /// The stream that was last read, and how many times in a row.
    focus: (usize, u32),
    swept: Nanos,
    /// Mapped, so that only what is read into takes memory.
    scratch: MmapMut,
    pub notes: Vec<Note>,
    pub failures: VecDeque<LaneFailure>,
}

/// Takes notes and probes, and passes on the rest.
struct Sorter<'a, S> {
    notes: &'a mut Vec<Note>,
    rest: &'a mut S,
}

impl<S: Sink> Sink for Sorter<'_, S> {
    fn locate(&mut self, header: &Header) -> Result<Span> {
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
    pub fn new(lanes: usize, crew: Crew) -> std::io::Result<Self> {
        Ok(Self {
            streams: (0..lanes).map(|_| None).collect(),
            installed: LaneSet::EMPTY,
            blocked: LaneSet::EMPTY,
            ended: LaneSet::EMPTY,
            away: LaneSet::EMPTY,
            sockets: vec![UNWATCHED; lanes].into(),
            crew,
            focus: (0, 0),
            swept: 0,
            scratch: MmapMut::map_anon(SCRATCH_BYTES)?,
            notes: Vec::new(),
            failures: VecDeque::new(),
        })
    }

    /// `None` while a worker has a job, whose end only polling shows.
    pub fn sockets(&self) -> Option<&[libc::pollfd]> {
        self.away.is_empty().then_some(&self.sockets)
    }

    pub fn install(&mut self, lane: usize, stream: Stream) {
        self.remove(lane);
        self.streams[lane] = Some(stream);
        self.installed.insert(lane);
        self.rewatch(lane);
    }

    pub fn remove(&mut self, lane: usize) -> Option<Stream> {
        let mut stream = self.streams[lane].take()?;
        stream.release_worker();
        self.sockets[lane] = UNWATCHED;
        for set in [
            &mut self.installed,
            &mut self.blocked,
            &mut self.ended,
            &mut self.away,
        ] {
            set.remove(lane);
        }
        self.forget_focus();
        Some(stream)
    }

    /// The next `advance` asks about every stream.
    fn forget_focus(&mut self) {
        self.swept = 0;
    }

    pub fn on_tick(&mut self) {
        self.forget_focus();
        // The host may have closed the half, and be about to exit.
        self.streams
            .iter_mut()
            .flatten()
            .for_each(Stream::stop_gathering);
        if self.crew.refresh() {
            (0..self.streams.len()).for_each(|lane| self.rewatch(lane));
        }
    }

    /// Brings a stream's worker, and what is waited for on it, up to date.
    fn rewatch(&mut self, lane: usize) {
        let Some(stream) = &mut self.streams[lane] else {
            return;
        };
        stream.employ(self.crew.worker_of(lane));
        let job = stream.job();
        let mut events = 0;
        if job != Some(Direction::Read) {
            events |= libc::POLLIN;
        }
        if job != Some(Direction::Write) && self.blocked.contains(lane) {
            events |= libc::POLLOUT;
        }
        self.sockets[lane] = match events == 0 || self.ended.contains(lane) {
            true => UNWATCHED,
            false => watch(stream.fd().as_raw_fd(), events),
        };
        match job {
            Some(_) => self.away.insert(lane),
            None => self.away.remove(lane),
        }
    }

    pub fn flush(&mut self, lane: usize) {
        let Some(stream) = &mut self.streams[lane] else {
            return;
        };
        match stream.flush().map_err(|cause| self.broke(lane, cause)) {
            Ok(true) => self.blocked.remove(lane),
            _ => self.blocked.insert(lane),
        }
        self.rewatch(lane);
    }

    /// Reads and writes whatever can be, and returns whether anything was read.
    pub fn advance(&mut self, sink: &mut impl Sink) -> Result<bool> {
        let is_alone = self.installed.len() == 1;
        let (lane, streak) = match self.installed.next_from(0) {
            Some(only) if is_alone => (only, 0),
            _ => self.focus,
        };
        let is_focused = is_alone || streak >= FOCUS_AFTER;
        let mut has_read = self.collect(sink)?;
        if is_focused {
            if self.blocked.contains(lane) {
                self.flush(lane);
            }
            has_read |= self.read(lane, sink)?;
        }
        if !(is_focused && is_alone) {
            let now = clock::now();
            let pace = match has_read {
                true => BUSY_SWEEP_PACE,
                false => IDLE_SWEEP_PACE,
            };
            let others_are_blocked = self.blocked.len() > usize::from(self.blocked.contains(lane));
            if !is_focused || others_are_blocked || now >= self.swept + pace {
                self.swept = now;
                has_read |= self.sweep(sink)?;
            }
        }
        if has_read {
            // No receive may be reported while a worker still writes to its buffer.
            let mut away = self.away.iter().flat_map(|lane| &self.streams[lane]);
            away.try_for_each(|stream| stream.check_landing(sink))?;
        }
        Ok(has_read)
    }

    /// One system call finds which streams are ready.
    fn sweep(&mut self, sink: &mut impl Sink) -> Result<bool> {
        let mut has_read = false;
        if socket::poll(&mut self.sockets) {
            for lane in self.installed.iter() {
                let ready = self.sockets[lane].revents;
                if ready & libc::POLLOUT != 0 {
                    self.flush(lane);
                }
                if ready & !libc::POLLOUT != 0 {
                    has_read |= self.read(lane, sink)?;
                }
            }
        }
        Ok(has_read)
    }

    /// Goes on from where the workers have finished, and returns whether they had read anything.
    fn collect(&mut self, sink: &mut impl Sink) -> Result<bool> {
        let mut has_read = false;
        for lane in self.away.iter() {
            let handle = self.streams[lane].as_ref().and_then(Stream::handle);
            match handle
                .filter(|handle| handle.has_news())
                .and_then(WorkerHandle::job)
            {
                Some(Direction::Write) => self.flush(lane),
                Some(Direction::Read) => has_read |= self.read(lane, sink)?,
                None => {}
            }
        }
        Ok(has_read)
    }

    fn read(&mut self, lane: usize, sink: &mut impl Sink) -> Result<bool> {
        let stream = self.streams[lane].as_mut();
        let Some(stream) = stream.filter(|_| !self.ended.contains(lane)) else {
            return Ok(false);
        };
        let mut sorter = Sorter {
            notes: &mut self.notes,
            rest: sink,
        };
        match stream.read(lane, &mut self.scratch, &mut sorter) {
            Ok(false) => return Ok(false),
            Ok(true) => {
                let streak = if self.focus.0 == lane {
                    self.focus.1
                } else {
                    0
                };
                self.focus = (lane, streak.saturating_add(1));
            }
            Err(ReadError::Protocol(error)) => return Err(error),
            Err(ReadError::Broken(cause)) => {
                self.ended.insert(lane);
                self.broke(lane, cause);
            }
        }
        self.rewatch(lane);
        Ok(true)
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

    pub fn send(&mut self, lane: usize, header: Header, body: &[u8]) {
        if let Some(stream) = &mut self.streams[lane]
            && stream.outbox.push_frame(header, body)
        {
            stream.stop_gathering();
            self.flush(lane);
        }
    }
}

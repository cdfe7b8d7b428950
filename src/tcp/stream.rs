//! One stream: frames out and frames in, each resumable at any byte.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;

use arrayvec::ArrayVec;
use socket2::SockRef;
use zerocopy::FromBytes;

use super::frame::{COPY_LIMIT, HEADER_BYTES, Header, MAX_BODY};
use super::info::Info;
use super::outbox::Outbox;
use super::socket;
use super::workers::{Direction, WORKER_PIECE, Worker, WorkerHandle};
use crate::error::{Error, Result, error};
use crate::fork::Socket;
use crate::memory::Span;
use crate::proto::Pulse;

/// What is read beyond a long message. It is copied twice, so it is little more than a header.
const SHORT_READ_AHEAD: usize = 256;

/// Reads of one stream in one call, so that the others get their turn.
const READS_PER_CALL: usize = 2;

/// What a stream's frames are given to. An error means that the peer has broken the protocol.
pub(super) trait Sink {
    /// Where the message after `header` goes. The span has the header's length.
    fn locate(&mut self, header: &Header) -> Result<Span>;

    /// A whole frame has arrived. `body` is empty if it went where `locate` said.
    fn accept(&mut self, lane: usize, header: &Header, body: &[u8]) -> Result<()>;
}

pub(super) enum ReadError {
    Broken(io::Error),
    Protocol(Error),
}

pub struct Stream {
    // First, so that its worker has let go before the socket closes.
    handle: Option<WorkerHandle>,
    socket: Socket,

    pub(super) outbox: Outbox,
    /// The peer has gone, but what it sent before may still be there to read.
    cannot_write: bool,
    /// The kernel keeps small writes while one is unacknowledged.
    is_gathering: bool,
    /// The last pulse, if nothing has been in flight since.
    idle: Option<Pulse>,

    /// The start of a header or of a small frame.
    partial: ArrayVec<u8, { HEADER_BYTES + MAX_BODY }>,
    /// A message's header, and the memory that is still to be filled.
    landing: Option<(Header, Span)>,
    /// The last message was long, so the next probably is.
    expects_long: bool,
}

impl Stream {
    pub fn new(socket: Socket) -> Self {
        Self {
            handle: None,
            socket,
            outbox: Outbox::new(),
            cannot_write: false,
            is_gathering: false,
            idle: None,
            partial: ArrayVec::new(),
            landing: None,
            expects_long: false,
        }
    }

    /// `greeting` leaves once it has connected.
    pub fn connecting(socket: Socket, greeting: &[u8]) -> Self {
        let mut stream = Self::new(socket);
        stream.outbox.push_bytes(greeting);
        stream
    }

    pub(super) fn fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }

    pub(super) fn handle(&self) -> Option<&WorkerHandle> {
        self.handle.as_ref()
    }

    /// What its worker has been given, and the host has not yet collected.
    pub(super) fn job(&self) -> Option<Direction> {
        self.handle.as_ref()?.job()
    }

    /// That worker is to move its large pieces, once any other has finished.
    #[inline]
    pub(super) fn employ(&mut self, worker: Option<&Arc<Worker>>) {
        let present = self
            .handle
            .as_ref()
            .map(|handle| Arc::as_ptr(handle.worker()));
        if present != worker.map(Arc::as_ptr) && self.job().is_none() {
            self.handle = worker.map(WorkerHandle::new);
        }
    }

    /// After this no worker touches the stream or the host's memory.
    pub(super) fn release_worker(&mut self) {
        self.handle = None;
    }

    /// Follows a piece that asks for a prompt acknowledgement. Only once that has left may others wait.
    pub(super) fn start_gathering(&mut self) {
        self.is_gathering = self.is_gathering
            || self.outbox.is_empty()
                && Info::of(self.fd()).unsent_bytes == 0
                && SockRef::from(&self.socket).set_tcp_nodelay(false).is_ok();
    }

    /// Sends what has waited.
    pub(super) fn stop_gathering(&mut self) {
        self.is_gathering =
            self.is_gathering && SockRef::from(&self.socket).set_tcp_nodelay(true).is_err();
    }

    /// Has the kernel acknowledge now, where it would wait for a reply to carry that.
    pub(super) fn acknowledge(&self) {
        let _ = SockRef::from(&self.socket).set_tcp_quickack(true);
    }

    /// Gives a piece to the worker of a stream that has room. `false` if the host is to write it.
    pub(super) fn offload(&mut self, header: Header, piece: Span) -> bool {
        // A small piece cannot overtake those that the worker has.
        let is_wanted =
            |handle: &&mut WorkerHandle| piece.len() >= WORKER_PIECE || handle.job().is_some();
        let Some(handle) = self.handle.as_mut().filter(is_wanted) else {
            return false;
        };
        if !self.outbox.is_empty() {
            return false;
        }
        self.idle = None;
        // SAFETY: the handle is dropped before the socket, and before the piece's send is given up.
        unsafe { handle.write(self.socket.as_fd(), header, piece) };
        true
    }

    /// Writes what the kernel will take. Returns whether there is room for another piece, in which
    /// case all that the stream has will leave without further calls.
    pub(super) fn flush(&mut self) -> io::Result<bool> {
        if let Some(handle) = &mut self.handle
            && handle.job() == Some(Direction::Write)
        {
            let outcome = handle.collect();
            if handle.job().is_some() {
                return Ok(!handle.is_full() && self.outbox.is_empty());
            }
            self.on_written(outcome)?;
        }
        if !self.outbox.is_empty() && !self.cannot_write {
            self.idle = None;
            let outcome = self.outbox.write(self.socket.as_fd());
            self.on_written(outcome)?;
        }
        Ok(self.outbox.is_empty() && !self.cannot_write)
    }

    fn on_written(&mut self, outcome: io::Result<()>) -> io::Result<()> {
        outcome.or_else(|cause| {
            self.cannot_write = true;
            // A broken stream is reported when reading reaches its end, after what it still holds.
            match cause.kind() {
                io::ErrorKind::BrokenPipe | io::ErrorKind::ConnectionReset => Ok(()),
                _ => Err(cause),
            }
        })
    }

    pub(super) fn pulse(&mut self) -> Pulse {
        self.idle.unwrap_or_else(|| {
            let (mut pulse, mut idle) = socket::pulse(self.socket.as_fd());
            // It may have connected since the last write was tried.
            if pulse.heard <= 1 && !self.outbox.is_empty() {
                (pulse.waiting, idle) = (true, false);
            }
            self.idle = (idle && self.job().is_none()).then_some(pulse);
            pulse
        })
    }

    /// A faulty peer may have finished the receive on another lane, and its buffer be gone.
    pub(super) fn check_landing(&self, sink: &mut impl Sink) -> Result<()> {
        match &self.landing {
            Some((header, _)) => sink.locate(header).map(drop),
            None => Ok(()),
        }
    }

    /// Reads what has arrived, and returns whether anything had. The rest of a message goes straight
    /// to its place, and whatever follows it through `scratch`, so that many small frames take one
    /// system call.
    pub(super) fn read(
        &mut self,
        lane: usize,
        scratch: &mut [u8],
        sink: &mut impl Sink,
    ) -> std::result::Result<bool, ReadError> {
        let mut has_read = false;
        if let Some(handle) = &mut self.handle
            && handle.job() == Some(Direction::Read)
        {
            handle.collect().map_err(ReadError::Broken)?;
            if handle.job().is_some() {
                return Ok(false);
            }
            self.landed(usize::MAX);
            self.parse(lane, &[], sink).map_err(ReadError::Protocol)?;
            has_read = true;
        }
        for _ in 0..READS_PER_CALL {
            self.check_landing(sink).map_err(ReadError::Protocol)?;
            let direct = self.landing.map_or_else(Span::default, |(_, rest)| rest);
            let ahead = match self.expects_long {
                true => &mut scratch[..SHORT_READ_AHEAD],
                false => &mut *scratch,
            };
            let count =
                socket::read(self.socket.as_fd(), direct, ahead).map_err(ReadError::Broken)?;
            if count == 0 {
                break;
            }
            has_read = true;
            self.landed(count);
            let spilled = count.saturating_sub(direct.len() as usize);
            self.parse(lane, &ahead[..spilled], sink)
                .map_err(ReadError::Protocol)?;
            if let (Some(handle), Some((_, rest))) = (&mut self.handle, self.landing)
                && rest.len() >= WORKER_PIECE
                && handle.job().is_none()
            {
                // SAFETY: the handle is dropped before the socket, and before the receive ends.
                unsafe { handle.read(self.socket.as_fd(), rest) };
                break;
            }
            if spilled < ahead.len() {
                break;
            }
        }
        Ok(has_read)
    }

    fn landed(&mut self, count: usize) {
        if let Some((_, rest)) = &mut self.landing {
            *rest = rest.after(count);
        }
    }

    fn parse(&mut self, lane: usize, mut bytes: &[u8], sink: &mut impl Sink) -> Result<()> {
        loop {
            if let Some((header, rest)) = &mut self.landing {
                let copied = rest.deliver(bytes);
                (*rest, bytes) = (rest.after(copied), &bytes[copied..]);
                if !rest.is_empty() {
                    return Ok(());
                }
                sink.accept(lane, header, &[])?;
                self.landing = None;
            }
            self.gather(HEADER_BYTES, &mut bytes);
            let Ok((header, _)) = Header::read_from_prefix(&self.partial) else {
                return Ok(());
            };
            let length = header.length.get() as usize;
            if header.carries_message() {
                self.expects_long = length > COPY_LIMIT as usize;
                self.landing = Some((header, sink.locate(&header)?));
            } else if length > MAX_BODY {
                return Err(error!(
                    Remote,
                    "the peer sent a frame of kind {} and {length} bytes", header.kind
                ));
            } else if self.gather(HEADER_BYTES + length, &mut bytes) {
                sink.accept(lane, &header, &self.partial[HEADER_BYTES..])?;
            } else {
                return Ok(());
            }
            self.partial.clear();
        }
    }

    /// Moves bytes to `partial` until it has `wanted`, and returns whether it has.
    fn gather(&mut self, wanted: usize, bytes: &mut &[u8]) -> bool {
        let missing = wanted.saturating_sub(self.partial.len());
        let (taken, rest) = bytes.split_at(missing.min(bytes.len()));
        *bytes = rest;
        self.partial.try_extend_from_slice(taken).is_ok() && taken.len() == missing
    }
}

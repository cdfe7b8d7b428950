//! One stream: frames out and frames in, each resumable at any byte.

use std::io;

use arrayvec::ArrayVec;
use zerocopy::{FromBytes, IntoBytes};

use super::frame::{HEADER_BYTES, Header, MAX_BODY};
use super::socket;
use crate::error::{Error, Result, error};
use crate::fork::Socket;
use crate::memory::Span;
use crate::transport::Pulse;

/// Beyond this many unsent bytes the peer is not reading, and nothing more is queued.
const QUEUE_LIMIT: usize = 64 << 10;

/// Reads of one stream in one call, so that the others get their turn.
const READS_PER_TURN: usize = 2;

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
    pub(super) socket: Socket,

    /// Small frames, or a piece's header, that the kernel has not taken.
    queued: Vec<u8>,
    /// What is left of a piece. It follows the first `before_piece` bytes of `queued`.
    piece: Span,
    before_piece: usize,
    /// The peer has gone, but what it sent before may still be there to read.
    cannot_write: bool,
    /// The last pulse, if nothing has been in flight since.
    idle: Option<Pulse>,

    /// The start of a header or of a small frame.
    partial: ArrayVec<u8, { HEADER_BYTES + MAX_BODY }>,
    /// A message's header, and the memory that is still to be filled.
    landing: Option<(Header, Span)>,
}

impl Stream {
    pub fn new(socket: Socket) -> Self {
        Self {
            socket,
            queued: Vec::with_capacity(2048),
            piece: Span::default(),
            before_piece: 0,
            cannot_write: false,
            idle: None,
            partial: ArrayVec::new(),
            landing: None,
        }
    }

    pub(super) fn is_flushed(&self) -> bool {
        self.queued.is_empty() && self.piece.is_empty()
    }

    /// Adds a small frame to what `flush` writes. `false` if there is no room.
    pub(super) fn queue(&mut self, header: Header, body: &[u8]) -> bool {
        let has_room = self.queued.len() < QUEUE_LIMIT;
        if has_room {
            self.queued.extend_from_slice(header.as_bytes());
            self.queued.extend_from_slice(body);
        }
        has_room
    }

    /// Starts a piece on a flushed stream.
    pub(super) fn queue_piece(&mut self, header: Header, piece: Span) {
        self.queue(header, &[]);
        (self.piece, self.before_piece) = (piece, self.queued.len());
    }

    /// Writes what the kernel will take, and returns whether that was all.
    pub(super) fn flush(&mut self) -> io::Result<bool> {
        while !self.is_flushed() && !self.cannot_write {
            self.idle = None;
            let head = if self.piece.is_empty() {
                self.queued.len()
            } else {
                self.before_piece
            };
            let offered = head + self.piece.len() as usize;
            let written =
                socket::write(&self.socket, &self.queued[..head], self.piece).or_else(|cause| {
                    self.cannot_write = true;
                    // A broken stream is reported when reading reaches its end, after what it still holds.
                    match cause.kind() {
                        io::ErrorKind::BrokenPipe | io::ErrorKind::ConnectionReset => Ok(0),
                        _ => Err(cause),
                    }
                })?;
            let of_head = written.min(head);
            self.queued.drain(..of_head);
            self.before_piece = head - of_head;
            self.piece = self.piece.after(written - of_head);
            if written < offered {
                break;
            }
        }
        Ok(self.is_flushed())
    }

    pub(super) fn pulse(&mut self) -> Pulse {
        self.idle.unwrap_or_else(|| {
            let (pulse, idle) = socket::pulse(&self.socket);
            self.idle = idle.then_some(pulse);
            pulse
        })
    }

    /// Reads what has arrived. The rest of a message goes straight to its place, and whatever
    /// follows it through `scratch`, so that many small frames take one system call.
    pub(super) fn read(
        &mut self,
        lane: usize,
        scratch: &mut [u8],
        sink: &mut impl Sink,
    ) -> std::result::Result<(), ReadError> {
        for _ in 0..READS_PER_TURN {
            if let Some((header, _)) = &self.landing {
                // A faulty peer may have finished the receive on another lane, and its buffer be gone.
                sink.locate(header).map_err(ReadError::Protocol)?;
            }
            let direct = self.landing.map_or_else(Span::default, |(_, rest)| rest);
            let count = socket::read(&self.socket, direct, scratch).map_err(ReadError::Broken)?;
            if let Some((_, rest)) = &mut self.landing {
                *rest = rest.after(count);
            }
            let spilled = count.saturating_sub(direct.len() as usize);
            self.parse(lane, &scratch[..spilled], sink)
                .map_err(ReadError::Protocol)?;
            if spilled < scratch.len() {
                break;
            }
        }
        Ok(())
    }

    fn parse(&mut self, lane: usize, mut bytes: &[u8], sink: &mut impl Sink) -> Result<()> {
        loop {
            if let Some((header, rest)) = &mut self.landing {
                let copied = rest.fill_from(bytes);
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

//! Frames over one non-blocking stream.

use std::io::{self, ErrorKind, Read};
use std::os::fd::AsFd;
use std::time::Duration;

use socket2::{SockRef, TcpKeepalive};
use zerocopy::IntoBytes;

use crate::clock::{MICROSECOND, MILLISECOND, Nanos};
use crate::fork::Socket;
use crate::limits::SOCKET_SILENCE;
use crate::setup::wire::{Envelope, Frame, Greeting, Token};
use crate::tcp::{Info, backlog};

/// A peer that lets this much pile up is stopped. Whatever matters is said again.
const UNSENT_LIMIT: usize = 1 << 20;

const SILENCE_LIMIT: Duration = Duration::from_nanos(SOCKET_SILENCE);

/// Beyond two round trips, how long the peer's kernel may take to acknowledge.
const PATIENCE: Nanos = 20 * MILLISECOND;

pub struct Channel {
    pub stream: Socket,
    /// What it was greeted with, if this end dialled it.
    pub token: Option<Token>,
    /// Something has come on it.
    pub is_heard: bool,
    /// What was written has had no answer, so its path may be dead.
    pub is_stalled: bool,
    /// A stream has been dialled to replace it.
    pub is_replaced: bool,
    has_broken: bool,
    unread: Vec<u8>,
    unsent: Vec<u8>,
    written: u64,
    /// While bytes may be in flight: when to look, and how many must then have been exceeded.
    watch: Option<(Nanos, u64)>,
    round_trip: Nanos,
}

impl Channel {
    /// For a stream that the peer has dialled.
    pub fn new(stream: Socket) -> Self {
        let socket = SockRef::from(&stream);
        let keepalive = TcpKeepalive::new()
            .with_time(SILENCE_LIMIT / 2)
            .with_interval(SILENCE_LIMIT / 10);
        // Without these a vanished machine is noticed later, but nothing else goes wrong.
        let _ = socket.set_tcp_keepalive(&keepalive);
        let _ = socket.set_tcp_user_timeout(Some(SILENCE_LIMIT));
        Self {
            round_trip: u64::from(Info::of(stream.as_fd()).round_trip_micros) * MICROSECOND,
            stream,
            token: None,
            is_heard: true,
            is_stalled: false,
            is_replaced: false,
            has_broken: false,
            unread: Vec::new(),
            unsent: Vec::new(),
            written: 0,
            watch: None,
        }
    }

    pub fn dialled(stream: Socket, greeting: Greeting) -> Self {
        Self {
            token: Some(greeting.token),
            is_heard: false,
            unsent: greeting.as_bytes().into(),
            ..Self::new(stream)
        }
    }

    /// Closing it in order would say that this end has gone.
    pub fn abort(self) {
        let _ = SockRef::from(&self.stream).set_linger(Some(Duration::ZERO));
    }

    pub fn queue(&mut self, envelope: &Envelope) {
        if self.unsent.len() < UNSENT_LIMIT
            || !matches!(envelope, Envelope::On(_, Frame::Note(_) | Frame::Why(_)))
        {
            envelope.encode(&mut self.unsent);
        }
    }

    /// A broken stream is reported by `receive`, after what it still holds.
    pub fn flush(&mut self, now: Nanos) {
        if !self.unsent.is_empty() {
            let socket = SockRef::from(&self.stream);
            let sent = socket.send_with_flags(&self.unsent, libc::MSG_NOSIGNAL);
            // A reset is reported once, after which the stream reads as if it had been closed.
            self.has_broken |= (sent.as_ref()).is_err_and(|it| {
                !matches!(it.kind(), ErrorKind::WouldBlock | ErrorKind::BrokenPipe)
            });
            let sent = sent.unwrap_or(0);
            self.watch
                .get_or_insert((now + self.patience(), self.written));
            self.unsent.drain(..sent);
            self.written += sent as u64;
        }
    }

    /// Its last words.
    pub fn dismiss(mut self, envelope: &Envelope) {
        // With something unread, the close would be a reset.
        let _ = self.stream.read(&mut [0; 8192]);
        self.queue(envelope);
        self.flush(0);
    }

    fn patience(&self) -> Nanos {
        PATIENCE + 2 * self.round_trip
    }

    /// When `review` is due.
    pub fn timer(&self) -> Option<Nanos> {
        self.watch.map(|(due, _)| due)
    }

    pub fn review(&mut self, now: Nanos) {
        let Some((_, before)) = self.watch.take_if(|&mut (due, _)| now >= due) else {
            return;
        };
        let held = u64::from(backlog(self.stream.as_fd()));
        let arrived = self.written.saturating_sub(held);
        // A peer that merely does not read has nothing in flight towards it.
        self.is_stalled = held > 0
            && arrived <= before
            && Info::of(self.stream.as_fd()).unacknowledged_segments > 0;
        self.watch = (held > 0).then_some((now + self.patience(), arrived));
    }

    /// What came before an error is delivered too.
    pub fn receive(&mut self, into: &mut Vec<Envelope>) -> io::Result<()> {
        let (mut chunk, mut has_read) = ([0; 8192], false);
        loop {
            match self.stream.read(&mut chunk) {
                Ok(0) if self.has_broken => return Err(ErrorKind::ConnectionReset.into()),
                Ok(0) => return Err(io::Error::new(ErrorKind::UnexpectedEof, "the peer hung up")),
                Ok(count) => self.unread.extend(&chunk[..count]),
                Err(cause) if cause.kind() == ErrorKind::WouldBlock => break,
                Err(cause) if cause.kind() == ErrorKind::Interrupted => continue,
                Err(cause) => return Err(cause),
            }
            let mut rest = &self.unread[..];
            Envelope::decode_all(&mut rest, into).ok_or_else(|| {
                io::Error::new(ErrorKind::InvalidData, "the peer does not speak braid")
            })?;
            self.unread.drain(..self.unread.len() - rest.len());
            (self.is_heard, has_read) = (true, true);
        }
        if has_read {
            // The kernel would wait for longer than the peer's patience.
            let _ = SockRef::from(&self.stream).set_tcp_quickack(true);
        }
        Ok(())
    }
}

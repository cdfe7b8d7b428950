//! Frames over one non-blocking stream.

use std::io::{self, ErrorKind, Read};
use std::time::Duration;

use socket2::{SockRef, TcpKeepalive};

use super::wire::Frame;
use crate::fork::Socket;
use crate::limits::SOCKET_SILENCE;

/// A peer that lets this much pile up is stopped. Whatever matters is said again.
const UNSENT_LIMIT: usize = 256 << 10;

const SILENCE_LIMIT: Duration = Duration::from_nanos(SOCKET_SILENCE);

pub struct Channel {
    pub stream: Socket,
    unread: Vec<u8>,
    unsent: Vec<u8>,
}

impl Channel {
    pub fn new(stream: Socket) -> Self {
        let socket = SockRef::from(&stream);
        let keepalive = TcpKeepalive::new()
            .with_time(SILENCE_LIMIT / 2)
            .with_interval(SILENCE_LIMIT / 10);
        // Without these a vanished machine is noticed later, but nothing else goes wrong.
        let _ = socket.set_tcp_keepalive(&keepalive);
        let _ = socket.set_tcp_user_timeout(Some(SILENCE_LIMIT));
        Self {
            stream,
            unread: Vec::new(),
            unsent: Vec::new(),
        }
    }

    pub fn queue(&mut self, frame: &Frame) {
        if self.unsent.len() < UNSENT_LIMIT || !matches!(frame, Frame::Note(_)) {
            frame.encode(&mut self.unsent);
        }
    }

    /// A broken stream is reported by `receive`, after what it still holds.
    pub fn flush(&mut self) {
        if !self.unsent.is_empty() {
            let sent =
                SockRef::from(&self.stream).send_with_flags(&self.unsent, libc::MSG_NOSIGNAL);
            self.unsent.drain(..sent.unwrap_or(0));
        }
    }

    pub fn send(&mut self, frame: &Frame) {
        self.queue(frame);
        self.flush();
    }

    /// Frames that came before an error are delivered too.
    pub fn receive(&mut self, into: &mut Vec<Frame>) -> io::Result<()> {
        let mut chunk = [0; 2048];
        loop {
            match self.stream.read(&mut chunk) {
                Ok(0) => return Err(io::Error::new(ErrorKind::UnexpectedEof, "the peer hung up")),
                Ok(count) => self.unread.extend(&chunk[..count]),
                Err(cause) if cause.kind() == ErrorKind::WouldBlock => return Ok(()),
                Err(cause) if cause.kind() == ErrorKind::Interrupted => continue,
                Err(cause) => return Err(cause),
            }
            let mut rest = &self.unread[..];
            Frame::decode_all(&mut rest, into).ok_or_else(|| {
                io::Error::new(ErrorKind::InvalidData, "the peer does not speak braid")
            })?;
            self.unread.drain(..self.unread.len() - rest.len());
        }
    }
}

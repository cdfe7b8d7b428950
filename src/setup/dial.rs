//! Opens a stream to a peer's listening socket and greets it, without blocking.

use std::io::{self, ErrorKind};
use std::net::SocketAddr;

use socket2::{Domain, SockRef, Type};
use zerocopy::IntoBytes;

use super::wire::Greeting;
use crate::clock::Nanos;
use crate::fork::Socket;

pub struct Dial {
    pub stream: Socket,
    pub deadline: Nanos,
    greeting: Greeting,
    sent: usize,
}

impl Dial {
    pub fn start(listener: SocketAddr, greeting: Greeting, deadline: Nanos) -> io::Result<Self> {
        let socket = socket2::Socket::new(
            Domain::for_address(listener),
            Type::STREAM.nonblocking(),
            None,
        )?;
        socket.set_tcp_nodelay(true)?;
        match socket.connect(&listener.into()) {
            Err(cause) if cause.raw_os_error() != Some(libc::EINPROGRESS) => Err(cause),
            _ => Ok(Self {
                stream: Socket::new(socket.into()),
                deadline,
                greeting,
                sent: 0,
            }),
        }
    }

    /// Whether the stream is connected and the greeting on its way.
    pub fn advance(&mut self, now: Nanos) -> io::Result<bool> {
        let rest = &self.greeting.as_bytes()[self.sent..];
        // Until it is connected a write would block, and if that fails the write says why.
        match SockRef::from(&self.stream).send_with_flags(rest, libc::MSG_NOSIGNAL) {
            Ok(count) => self.sent += count,
            Err(cause) if cause.kind() != ErrorKind::WouldBlock => return Err(cause),
            Err(_) if now >= self.deadline => return Err(ErrorKind::TimedOut.into()),
            Err(_) => {}
        }
        Ok(self.sent == size_of::<Greeting>())
    }
}

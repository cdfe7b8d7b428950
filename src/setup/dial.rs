//! Opens a stream to a peer's listening socket, without blocking.

use std::io;
use std::net::SocketAddr;

use nix::sys::socket::{setsockopt, sockopt};
use socket2::{Domain, Type};

use crate::error::{Doing, Result, error};
use crate::fork::Socket;
use crate::limits::NARROW_PACKET;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Route {
    /// With port 0. `None` leaves the choice to the kernel.
    pub from: Option<SocketAddr>,
    pub to: SocketAddr,
}

impl Route {
    pub fn new(from: SocketAddr, to: SocketAddr) -> Self {
        let kind = |it: SocketAddr| (it.is_ipv4(), it.ip().is_loopback());
        let from = (kind(from) == kind(to)).then_some(from);
        Self { from, to }
    }

    /// The stream is still connecting. Each has a new source port, and so perhaps a new path.
    pub fn dial(self, is_narrow: bool) -> Result<Socket> {
        let step = format_args!("connect to {}", self.to);
        let (domain, kind) = (Domain::for_address(self.to), Type::STREAM.nonblocking());
        let socket = socket2::Socket::new(domain, kind, None).doing(step)?;
        socket.set_tcp_nodelay(true).doing(step)?;
        if is_narrow {
            socket.set_tcp_mss(NARROW_PACKET).doing(step)?;
        }
        if let Some(from) = self.from {
            // Or each stream would keep a port from all other peers. Emulators may not know it.
            let _ = setsockopt(&socket, sockopt::IpBindAddressNoPort, &true);
            let refusal = |cause| error!(System, "cannot send from {}: {cause}", from.ip());
            socket.bind(&from.into()).map_err(refusal)?;
        }
        match socket.connect(&self.to.into()) {
            Err(cause) if cause.raw_os_error() != Some(libc::EINPROGRESS) => Err(cause).doing(step),
            _ => Ok(Socket::new(socket.into())),
        }
    }
}

pub fn is_connected(stream: &Socket) -> io::Result<bool> {
    match stream.take_error()? {
        Some(cause) => Err(cause),
        None => Ok(stream.peer_addr().is_ok()),
    }
}

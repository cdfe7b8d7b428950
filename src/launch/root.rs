//! The address at which rank 0 awaits the others.

use std::fmt;
use std::io::{self, ErrorKind};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener, ToSocketAddrs};

use socket2::{Domain, Socket, Type};

use super::limits::MAX_RANKS;
use crate::error::{Result, error};

/// Above the ports that Linux hands out by default.
const FIRST_PORT: u16 = 61_000;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Root {
    host: String,
    port: u16,
}

impl Root {
    pub fn at(address: Ipv4Addr, port: u16) -> Self {
        let host = address.to_string();
        Self { host, port }
    }

    /// All of 127.0.0.0/8 is loopback, so jobs differ in address as well as port.
    pub fn on_loopback(job: u64) -> Self {
        let [a, b, c, ..] = job.to_be_bytes();
        Self::at(Ipv4Addr::new(127, a.clamp(1, 254), b, c), port_of(job))
    }

    pub fn parse(text: &str, job: u64) -> Result<Self> {
        let text = text.trim();
        let (host, port) = match text.rsplit_once(':') {
            Some((host, port)) if !host.contains(':') || host.ends_with(']') => {
                (host, port.trim().parse().ok().filter(|&port| port != 0))
            }
            _ => (text, Some(port_of(job))),
        };
        let host = host.trim().trim_start_matches('[').trim_end_matches(']');
        let in_name = |letter: char| letter.is_ascii_alphanumeric() || "-._".contains(letter);
        let is_name = (1..=253).contains(&host.len()) && host.chars().all(in_name);
        match port {
            Some(port) if is_name || host.parse::<Ipv6Addr>().is_ok() => Ok(Self {
                host: host.to_ascii_lowercase(),
                port,
            }),
            _ => Err(error!(
                InvalidArgument,
                "the root address {text:?} is not host, host:port or [IPv6 address]:port, \
                 with a port from 1 to 65535"
            )),
        }
    }

    pub fn resolve(&self) -> Result<Vec<SocketAddr>> {
        let found = (self.host.as_str(), self.port).to_socket_addrs();
        let unknown = |why| {
            error!(
                InvalidArgument,
                "cannot find the root address {self}: {why}"
            )
        };
        Ok(found.map_err(unknown)?.collect())
    }

    /// Listens at the first of `addresses` that this machine has. `is_local` says whether all
    /// ranks are on it, if that is known.
    pub fn listen(
        &self,
        addresses: &[SocketAddr],
        is_local: Option<bool>,
    ) -> io::Result<TcpListener> {
        // Many machines know their own name as a loopback address, while others know better.
        let may_mislead =
            !is_local.unwrap_or(self.host == "localhost") && self.host.parse::<IpAddr>().is_err();
        if may_mislead && addresses.iter().any(|address| address.ip().is_loopback()) {
            return match listen((Ipv6Addr::UNSPECIFIED, self.port).into()) {
                Err(cause) if cause.kind() != ErrorKind::AddrInUse => {
                    listen((Ipv4Addr::UNSPECIFIED, self.port).into())
                }
                outcome => outcome,
            };
        }
        let mut last = ErrorKind::AddrNotAvailable.into();
        for &address in addresses {
            match listen(address) {
                Err(cause) if cause.kind() != ErrorKind::AddrInUse => last = cause,
                outcome => return outcome,
            }
        }
        Err(last)
    }
}

impl fmt::Display for Root {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.host.contains(':') {
            write!(f, "[{}]:{}", self.host, self.port)
        } else {
            write!(f, "{}:{}", self.host, self.port)
        }
    }
}

fn port_of(job: u64) -> u16 {
    FIRST_PORT + (job % u64::from(u16::MAX - FIRST_PORT + 1)) as u16
}

fn listen(address: SocketAddr) -> io::Result<TcpListener> {
    let kind = Type::STREAM.nonblocking();
    let socket = Socket::new(Domain::for_address(address), kind, None)?;
    socket.set_reuse_address(true)?;
    if address.is_ipv6() {
        socket.set_only_v6(false)?;
    }
    socket.bind(&address.into())?;
    socket.listen(MAX_RANKS as i32)?;
    Ok(socket.into())
}

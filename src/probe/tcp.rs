//! Flows that are TCP streams from chosen source ports, to a listener that discards them.

use std::io::{self, ErrorKind};
use std::net::{IpAddr, SocketAddr, UdpSocket};
use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use nix::poll::{PollFd, PollFlags, poll};
use socket2::{Domain, Socket, Type};

use super::flow::{Fate, Flow, Pace, Speed, Step, untried};
use super::sink::{Sink, UNATTENDED_BYTES};
use crate::device::Interface;
use crate::error::{Doing, Result};
use crate::locks::PerProcess;
use crate::tcp::Info;

/// More than a jumbo frame, and less than any first receive window.
const FULL_BYTES: usize = 16 << 10;
/// What a receiver that joins segments may acknowledge at once.
const ACKNOWLEDGED_AT_ONCE: u64 = 64 << 10;
const CHUNK: usize = 256 << 10;

pub struct TcpProber {
    pub interface: Interface,
    /// The addresses of this machine's other NICs.
    siblings: Vec<IpAddr>,
    sink: PerProcess<Option<Result<Sink>>>,
}

impl TcpProber {
    pub fn new(interface: &Interface, all: &[Interface]) -> Self {
        let others = all.iter().filter(|other| other.name != interface.name);
        Self {
            interface: interface.clone(),
            siblings: others.map(|other| other.address.ip()).collect(),
            sink: PerProcess::new(),
        }
    }

    /// The port never changes, so that a source port names one path.
    pub fn listen(&self) -> Step<SocketAddr> {
        let Interface { name, address, .. } = &self.interface;
        let open = || Sink::open(*address).doing(format_args!("listen on {name}"));
        let mut sink = self.sink.lock();
        let sink = sink.get_or_insert_with(open).as_ref();
        sink.map(|sink| sink.address).map_err(untried)
    }

    pub fn measure(&self, labels: &[Option<u32>], peer: SocketAddr, pace: Pace) -> Step<Vec<Flow>> {
        let peer = self.interface.scoped(peer);
        if source_towards(peer).is_ok_and(|source| self.siblings.contains(&source)) {
            return Err(Fate::Elsewhere);
        } else if peer.is_ipv4() != self.interface.address.is_ipv4() {
            return Err(Fate::Silent("one has IPv4 and the other IPv6".into()));
        }
        let dial = |label: &Option<u32>| {
            let mut own = self.interface.address;
            own.set_port(label.unwrap_or(0) as u16);
            Stream::dial(own, peer).doing(format_args!("open a stream from {own}"))
        };
        let streams = labels.iter().map(dial).collect::<Result<Vec<_>>>();
        let mut streams = streams.map_err(untried)?;
        let payload = vec![0; CHUNK];
        reach(&mut streams, &payload, pace.patience);
        let flows = streams.into_iter().map(|stream| Flow {
            label: stream.port.into(),
            ports: Some([stream.port, peer.port()]),
            fate: match &stream.state {
                State::Connecting => Fate::Silent("no answer".into()),
                State::Connected => Fate::OnlySmall,
                State::Ready => stream.flood(&payload, pace.window),
                State::Failed(fate) => fate.clone(),
            },
        });
        Ok(flows.collect())
    }
}

/// The address that the routing table gives to a lane. Nothing is sent.
fn source_towards(peer: SocketAddr) -> io::Result<IpAddr> {
    let socket = Socket::new(Domain::for_address(peer), Type::DGRAM, None)?;
    socket.connect(&peer.into())?;
    Ok(UdpSocket::from(socket).local_addr()?.ip())
}

#[derive(PartialEq)]
enum State {
    Connecting,
    /// Full-sized segments are on their way.
    Connected,
    Ready,
    Failed(Fate),
}

struct Stream {
    socket: Socket,
    port: u16,
    state: State,
}

fn failure(cause: io::Error) -> Fate {
    match cause.kind() {
        ErrorKind::AddrInUse | ErrorKind::AddrNotAvailable => untried(cause),
        _ => Fate::Silent(cause.to_string()),
    }
}

/// Has every stream connect and pass full-sized segments. The peer's kernel does its part alone.
fn reach(streams: &mut [Stream], payload: &[u8], patience: Duration) {
    let mut since = Instant::now();
    loop {
        // The clock comes first, so that time spent off the processor accuses nobody.
        let is_late = since.elapsed() > patience;
        let advanced = streams.iter_mut().map(|stream| stream.advance(payload));
        let advanced = advanced.filter(|&advanced| advanced).count();
        let waits = |stream: &Stream| matches!(stream.state, State::Connecting | State::Connected);
        if advanced > 0 {
            since = Instant::now();
        } else if is_late || !streams.iter().any(waits) {
            return;
        } else {
            std::thread::sleep(Duration::from_micros(100).max(since.elapsed() / 8));
        }
    }
}

impl Stream {
    fn dial(own: SocketAddr, peer: SocketAddr) -> io::Result<Self> {
        let socket = Socket::new(Domain::for_address(own), Type::STREAM.nonblocking(), None)?;
        socket.set_tcp_nodelay(true)?;
        // Closing then drops what is queued and frees the port, to be measured again.
        socket.set_linger(Some(Duration::ZERO))?;
        socket.bind(&own.into())?;
        let port = socket.local_addr()?.as_socket().map_or(0, |own| own.port());
        let state = match socket.connect(&peer.into()) {
            Err(cause) if cause.raw_os_error() != Some(libc::EINPROGRESS) => {
                State::Failed(failure(cause))
            }
            _ => State::Connecting,
        };
        Ok(Self {
            socket,
            port,
            state,
        })
    }

    fn send(&self, bytes: &[u8]) -> Step<usize> {
        match self.socket.send_with_flags(bytes, libc::MSG_NOSIGNAL) {
            Err(cause) if cause.kind() == ErrorKind::WouldBlock => Ok(0),
            sent => sent.map_err(failure),
        }
    }

    fn advance(&mut self, payload: &[u8]) -> bool {
        self.state = match self.state {
            State::Connecting => match self.send(&payload[..FULL_BYTES]) {
                Ok(0) => return false,
                Ok(_) => State::Connected,
                Err(fate) => State::Failed(fate),
            },
            State::Connected if self.info().has_delivered_all() => State::Ready,
            _ => return false,
        };
        true
    }

    fn flood(&self, payload: &[u8], window: Duration) -> Fate {
        let start = Instant::now();
        let before = self.info();
        let mut working = Duration::ZERO;
        while let Some(left) = window.checked_sub(start.elapsed()) {
            let call = Instant::now();
            let sent = self.send(payload);
            working += call.elapsed();
            match sent {
                Ok(0) => {
                    let mut room = [PollFd::new(self.socket.as_fd(), PollFlags::POLLOUT)];
                    let _ = poll(&mut room, (left.as_millis() as u16).saturating_add(1));
                }
                Ok(_) => {}
                Err(fate) => return fate,
            }
        }
        let after = self.info();
        let elapsed = start.elapsed();
        let bytes = after
            .bytes_acknowledged
            .saturating_sub(before.bytes_acknowledged);
        let during = |timer: fn(&Info) -> u64| {
            Duration::from_micros(timer(&after).saturating_sub(timer(&before)))
        };
        let mut waited = match after.busy_micros {
            u64::MAX => elapsed,
            _ => during(|info| info.busy_micros).min(elapsed),
        };
        // A slow link fills the first, small receive window too, and that is no excuse.
        if bytes > UNATTENDED_BYTES / 2 {
            waited = waited.saturating_sub(during(|info| info.receiver_limited_micros));
        }
        let waited = waited.saturating_sub(working);
        Fate::Passed(Speed {
            retransmits: Some(after.retransmits),
            ..Speed::new(bytes, ACKNOWLEDGED_AT_ONCE, elapsed, waited)
        })
    }

    fn info(&self) -> Info {
        Info::of(self.socket.as_fd())
    }
}

//! The side of a meeting that every rank but 0 has.

use std::io::{self, ErrorKind};
use std::net::{SocketAddr, TcpStream};
use std::os::fd::AsFd;
use std::time::Duration;

use nix::poll::{PollFd, PollFlags, poll};

use super::Launch;
use super::deadline::Deadline;
use super::wire::{self, Channel, Frame, MAX_ANSWER, MAX_CONTROL_BODY, kind};
use crate::error::{Error, Result, error};

/// For rank 0 to say who is missing, once this rank's time is up.
const GRACE: Duration = Duration::from_secs(1);
const LONGEST_PAUSE: Duration = Duration::from_millis(250);
/// For one of a name's addresses, so that a silent one does not hide the next.
const DIAL_TIME: Duration = Duration::from_secs(5);
/// Rank 0 hangs up on a rank only if it is crowded by strangers.
const MAX_HANG_UPS: u32 = 5;

pub struct Client {
    rank: usize,
    size: usize,
    channel: Channel,
}

impl Client {
    pub fn join(launch: &Launch, deadline: Deadline) -> Result<Self> {
        let mut client = Self::enter(launch, deadline)?;
        client
            .answer(deadline)
            .inspect_err(|error| client.tell(error))?;
        Ok(client)
    }

    /// Dials until rank 0, which may start later, admits this rank.
    fn enter(launch: &Launch, deadline: Deadline) -> Result<Self> {
        let (rank, root) = (launch.rank, launch.root()?);
        let addresses = root.resolve()?;
        let not_braid = |why: &dyn std::fmt::Display| {
            error!(
                InvalidUsage,
                "what listens at the root address {root} is not braid's rank 0: {why}"
            )
        };
        let (mut pause, mut hang_ups) = (Duration::from_millis(1), 0);
        loop {
            let cause = match Self::dial(launch, &addresses, deadline) {
                Err(cause) => cause,
                Ok(mut client) => {
                    match client.next(
                        MAX_CONTROL_BODY,
                        Deadline::after(deadline.left().max(GRACE)),
                    ) {
                        Ok(Some(frame)) if frame.kind == kind::ADMITTED => return Ok(client),
                        Ok(Some(frame)) => return Err(unexpected(&frame)),
                        Ok(None) => return Err(not_braid(&"it does not answer")),
                        Err(why) if why.kind() == ErrorKind::InvalidData => {
                            return Err(not_braid(&why));
                        }
                        Err(why) if hang_ups == MAX_HANG_UPS => return Err(not_braid(&why)),
                        Err(why) => {
                            hang_ups += 1;
                            why
                        }
                    }
                }
            };
            if deadline.has_passed() {
                return Err(error!(
                    Remote,
                    "rank {rank} did not find rank 0 at the root address {root} within {:.1?}: {cause}",
                    deadline.span
                ));
            }
            std::thread::sleep(pause.min(deadline.left()));
            pause = LONGEST_PAUSE.min(pause * 3 / 2);
        }
    }

    /// For a rank 0 that finds the root address taken: what a rank 0 there has to say about it.
    pub fn complaint(launch: &Launch, addresses: &[SocketAddr]) -> Option<Error> {
        let deadline = Deadline::after(2 * GRACE);
        let mut client = Self::dial(launch, addresses, deadline).ok()?;
        let frame = client.next(MAX_CONTROL_BODY, deadline).ok()??;
        Some(unexpected(&frame))
    }

    fn dial(launch: &Launch, addresses: &[SocketAddr], deadline: Deadline) -> io::Result<Self> {
        let mut last = ErrorKind::AddrNotAvailable.into();
        for address in addresses {
            match TcpStream::connect_timeout(address, deadline.left().clamp(GRACE, DIAL_TIME)) {
                // Where nobody listens, the kernel may join a local stream to itself.
                Ok(stream) if stream.local_addr()? == *address => {
                    socket2::SockRef::from(&stream).set_linger(Some(Duration::ZERO))?;
                    last = ErrorKind::ConnectionRefused.into();
                }
                Ok(stream) => {
                    let mut channel = Channel::new(stream)?;
                    channel.send(wire::hello(launch));
                    let (rank, size) = (launch.rank, launch.size);
                    return Ok(Self {
                        rank,
                        size,
                        channel,
                    });
                }
                Err(cause) => last = cause,
            }
        }
        Err(last)
    }

    pub fn exchange(&mut self, kind: u16, mine: &[u8], deadline: Deadline) -> Result<Vec<Vec<u8>>> {
        self.channel.send(wire::encode(kind, mine));
        let answer = self.answer(deadline)?;
        let count = if kind == kind::GATHER { 0 } else { self.size };
        wire::unpack(&answer, count).ok_or_else(|| error!(Remote, "rank 0's answer is damaged"))
    }

    pub fn await_part(&mut self, deadline: Deadline) -> Result<Vec<u8>> {
        self.channel.send(wire::encode(kind::SCATTER, &[]));
        self.answer(deadline)
    }

    pub fn tell(&mut self, error: &Error) {
        self.channel.send(wire::failure(error));
    }

    fn answer(&mut self, deadline: Deadline) -> Result<Vec<u8>> {
        let gone = |why| error!(Remote, "rank 0 has died or left: {why}");
        let mut frame = self.next(MAX_ANSWER, deadline).map_err(gone)?;
        if frame.is_none() {
            self.channel.send(wire::encode(kind::OVERDUE, &[]));
            let grace = Deadline::after(GRACE);
            frame = self.next(MAX_ANSWER, grace).map_err(gone)?;
        }
        match frame {
            Some(frame) if frame.kind == kind::ANSWER => Ok(frame.body),
            Some(frame) => Err(unexpected(&frame)),
            None => Err(error!(
                Remote,
                "rank {} waited {:.1?} for rank 0", self.rank, deadline.span
            )),
        }
    }

    /// `None` once the deadline has passed.
    fn next(&mut self, limit: usize, deadline: Deadline) -> io::Result<Option<Frame>> {
        loop {
            self.channel.flush();
            let frame = self.channel.receive(limit)?;
            if frame.is_some() || deadline.has_passed() {
                return Ok(frame);
            }
            let mut events = PollFlags::POLLIN;
            events.set(PollFlags::POLLOUT, !self.channel.is_flushed());
            let watched = PollFd::new(self.channel.stream.as_fd(), events);
            match poll(&mut [watched], deadline.for_poll()) {
                Ok(_) | Err(nix::Error::EINTR) => {}
                Err(cause) => return Err(cause.into()),
            }
        }
    }
}

fn unexpected(frame: &Frame) -> Error {
    match frame.kind {
        kind::FAILURE => wire::read_failure(&frame.body),
        other => error!(Remote, "rank 0 sent a frame of kind {other} out of turn"),
    }
}

//! The set-up socket of a connection, which either end replaces when it is lost.

use std::io::ErrorKind;
use std::net::SocketAddr;

use super::channel::Channel;
use super::dial::Dial;
use super::wire::{Frame, Greeting, Purpose, Token};
use crate::clock::{MILLISECOND, Nanos, SECOND};
use crate::fork::Socket;
use crate::proto::Note;
use crate::proto::{SocketState, backoff};
use crate::runtime::Subscription;

/// Both ends may dial at once, and one may still hold a stream that the other has lost.
const MAX_CHANNELS: usize = 3;

/// Shorter than the kernel's first retransmission, so that a path that returns is soon found.
pub const DIAL_TIME: Nanos = 900 * MILLISECOND;

/// How to open a stream to the other half.
#[derive(Clone)]
pub struct Peer {
    pub token: Token,
    /// One for each member of its device.
    pub listeners: Vec<SocketAddr>,
}

impl Peer {
    pub fn dial(
        &self,
        listener: usize,
        purpose: Purpose,
        deadline: Nanos,
        monitor: &Subscription,
    ) -> std::io::Result<Dial> {
        let greeting = Greeting::new(self.token, purpose);
        let dial = Dial::start(
            self.listeners[listener % self.listeners.len()],
            greeting,
            deadline,
        )?;
        monitor.watch(&dial.stream)?;
        Ok(dial)
    }
}

pub struct SetupSocket {
    peer: Peer,
    channels: Vec<Channel>,
    dial: Option<Dial>,
    /// Dials since the peer was last heard, and the time for the next.
    dials: u32,
    next_dial: Nanos,
    refused: bool,
    peer_has_left: bool,
    /// A stream has been added, so what was said on the last may have to be said again.
    pub renewed: bool,
}

impl SetupSocket {
    pub fn new(peer: Peer, channel: Channel, monitor: &Subscription) -> std::io::Result<Self> {
        monitor.watch(&channel.stream)?;
        Ok(Self {
            peer,
            channels: vec![channel],
            dial: None,
            dials: 0,
            next_dial: 0,
            refused: false,
            peer_has_left: false,
            renewed: false,
        })
    }

    pub fn state(&self) -> SocketState {
        match (self.refused, self.channels.is_empty()) {
            (true, _) => SocketState::Refused,
            (false, true) => SocketState::Lost,
            (false, false) => SocketState::Up,
        }
    }

    /// Takes a stream that the peer has dialled.
    pub fn adopt(&mut self, stream: Socket, monitor: &Subscription) {
        if monitor.watch(&stream).is_ok() {
            self.add(stream).queue(&Frame::Adopted);
            self.refused = false;
        }
    }

    fn add(&mut self, stream: Socket) -> &mut Channel {
        if self.channels.len() == MAX_CHANNELS {
            self.channels.remove(0);
        }
        self.renewed = true;
        let index = self.channels.len();
        self.channels.push(Channel::new(stream));
        &mut self.channels[index]
    }

    /// Every frame may be repeated, so it goes on every stream.
    pub fn queue(&mut self, frame: &Frame) {
        self.channels
            .iter_mut()
            .for_each(|channel| channel.queue(frame));
    }

    pub fn flush(&mut self) {
        self.channels.iter_mut().for_each(Channel::flush);
    }

    pub fn receive(&mut self) -> Vec<Frame> {
        let mut frames = Vec::new();
        self.channels
            .retain_mut(|channel| channel.receive(&mut frames).is_ok());
        for frame in &frames {
            self.refused = matches!(frame, Frame::Unknown);
            self.peer_has_left |= matches!(frame, Frame::Note(Note::Farewell));
            if !self.refused {
                self.dials = 0;
            }
        }
        frames
    }

    /// Dials if there is no stream, and returns when to be called again for that.
    pub fn mend(&mut self, monitor: &Subscription, now: Nanos) -> Option<Nanos> {
        if !self.channels.is_empty() || self.peer_has_left {
            self.dial = None;
            return None;
        }
        let dial = match self.dial.take() {
            Some(dial) => Ok(dial),
            None if now < self.next_dial => return Some(self.next_dial),
            None => {
                self.next_dial = now + backoff(5 * MILLISECOND, self.dials, SECOND);
                self.dials += 1;
                self.peer.dial(
                    self.dials as usize - 1,
                    Purpose::Relink,
                    now + DIAL_TIME,
                    monitor,
                )
            }
        };
        match dial.and_then(|mut dial| Ok((dial.advance(now)?, dial))) {
            Ok((true, dial)) => {
                self.add(dial.stream);
                None
            }
            Ok((false, dial)) => Some(self.dial.insert(dial).deadline),
            Err(cause) => {
                self.refused = cause.kind() == ErrorKind::ConnectionRefused
                    || self.refused && cause.kind() != ErrorKind::TimedOut;
                Some(self.next_dial)
            }
        }
    }
}

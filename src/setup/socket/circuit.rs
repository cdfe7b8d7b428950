//! One connection's part of a set-up socket.

use std::sync::Arc;

use super::race::DialFailure;
use super::{Key, SetupSocket};
use crate::clock;
use crate::error::Result;
use crate::fork::Birth;
use crate::locks::lock;
use crate::proto::SocketState;
use crate::runtime::{Device, Line, Subscription};
use crate::setup::dial::Route;
use crate::setup::wire::{Call, Envelope, Frame, Introduction, Token};
use crate::why;

/// A half that leaves so many unread is not being served. Its peer will say its notes again.
const UNREAD_LIMIT: usize = 4096;

/// What a socket keeps for a circuit.
#[derive(Default)]
pub(super) struct Mailbox {
    frames: Vec<Frame>,
    /// It is said again on every new stream. If nothing else, that draws a `Gone` which was lost.
    pub standing: Option<Frame>,
    pub is_renewed: bool,
    /// The other end has gone, or has refused the call.
    pub is_over: bool,
    monitor: Option<Arc<Subscription>>,
}

impl Mailbox {
    /// The token that it calls, until it is answered.
    pub fn listener(&self) -> Option<Token> {
        match &self.standing {
            Some(Frame::Hello(call)) => Some(call.listener),
            _ => None,
        }
    }

    pub fn wake(&self) {
        self.monitor.iter().for_each(|monitor| monitor.wake());
    }

    pub fn deliver(&mut self, frame: Frame) {
        self.is_over |= matches!(frame, Frame::Gone | Frame::Refusal(_));
        if matches!(frame, Frame::Welcome(_)) && self.listener().is_some() {
            self.standing = None;
        }
        if self.frames.len() < UNREAD_LIMIT {
            self.frames.push(frame);
        }
        self.wake();
    }
}

/// What has happened on a circuit since it was last asked.
pub struct News {
    pub frames: Vec<Frame>,
    pub state: SocketState,
    /// A stream has been added, so what was said on the last may have to be said again.
    pub is_renewed: bool,
}

/// Dropping it tells the other end.
pub struct Circuit {
    socket: Arc<SetupSocket>,
    number: u64,
    birth: Birth,
}

impl Circuit {
    pub(super) fn new(socket: Arc<SetupSocket>, number: u64) -> Self {
        let birth = Birth::now();
        Self {
            socket,
            number,
            birth,
        }
    }

    /// Says `hello` to a listener, after telling it where the socket can be dialled.
    pub fn call(
        device: &Device,
        routes: Vec<Route>,
        listener: Token,
        hello: &mut Introduction,
    ) -> Result<Self> {
        let socket = SetupSocket::at(Key::To(routes[0]), device, routes)?;
        hello.reach_at(&socket.arrivals);
        let hello = *hello;
        let call = Frame::Hello(Box::new(Call { listener, hello }));
        let mailbox = Mailbox {
            standing: Some(call.clone()),
            ..Mailbox::default()
        };
        let mut state = lock(&socket.state);
        state.last_circuit += 1;
        let number = state.last_circuit;
        state.circuits.insert(number, mailbox);
        drop(state);
        let circuit = Self::new(socket, number);
        circuit.send([call]);
        Ok(circuit)
    }

    fn with_mailbox<T>(&self, visit: impl FnOnce(&mut Mailbox) -> T) -> T {
        let circuits = &mut lock(&self.socket.state).circuits;
        visit(circuits.entry(self.number).or_default())
    }

    /// `monitor` is woken for each piece of news. `routes` lead to the peer too.
    pub fn attach(&self, monitor: Arc<Subscription>, routes: &[Route]) {
        self.with_mailbox(|mailbox| mailbox.monitor = Some(monitor));
        lock(&self.socket.state).channels.learn(routes);
    }

    pub fn send(&self, frames: impl IntoIterator<Item = Frame>) {
        let channels = &mut lock(&self.socket.state).channels;
        let (before, number) = (channels.timer(), self.number);
        (frames.into_iter()).for_each(|frame| channels.queue(&Envelope::On(number, frame)));
        if let Some(time) = channels.flush(clock::now()).filter(|_| before.is_none()) {
            self.socket.monitor.wake_at(time);
        }
    }

    /// As `send`, and again on every new stream until another takes its place.
    pub fn insist(&self, frame: Frame) {
        self.with_mailbox(|mailbox| mailbox.standing = Some(frame.clone()));
        self.send([frame]);
    }

    /// For a host that waits for set-up, so that it need not wait for the monitor's thread too.
    pub fn hurry(&self) {
        self.socket.hurry(None, Vec::new());
    }

    pub fn receive(&self) -> News {
        let state = &mut *lock(&self.socket.state);
        let mailbox = state.circuits.entry(self.number).or_default();
        News {
            frames: std::mem::take(&mut mailbox.frames),
            is_renewed: std::mem::take(&mut mailbox.is_renewed),
            state: match mailbox.is_over {
                true => SocketState::Gone,
                false => state.verdict,
            },
        }
    }

    pub fn is_over(&self) -> bool {
        self.with_mailbox(|mailbox| mailbox.is_over)
    }

    /// Why the socket has no stream, if it has none.
    pub fn dial_failure(&self) -> Option<DialFailure> {
        lock(&self.socket.state).channels.dial_failure().cloned()
    }
}

impl Line for Circuit {
    fn say(&self, message: why::Message) {
        self.send([Frame::Why(message)]);
    }

    fn is_heard(&self) -> bool {
        !self.is_over() && lock(&self.socket.state).channels.is_heard()
    }
}

impl Drop for Circuit {
    fn drop(&mut self) {
        // In a forked child the lock may be held for ever.
        if self.birth.is_inherited() {
            return std::mem::forget(self.socket.clone());
        }
        lock(&self.socket.state).circuits.remove(&self.number);
        // Even if the other end has gone: a late copy of the call may have made another.
        self.send([Frame::Gone]);
    }
}

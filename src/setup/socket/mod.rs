//! The set-up socket that all connections from one interface to one process share. Each has a
//! numbered [`Circuit`] on it. The *caller* has the send halves, and the socket lasts as long as a circuit.

mod channel;
mod channels;
mod circuit;
mod lobby;
mod race;

use std::collections::HashMap;
use std::sync::{Arc, Mutex, Weak};

pub use channel::Channel;
pub use channels::REFUSAL_TIME;
use channels::{Channels, Mending};
pub use circuit::Circuit;
use circuit::Mailbox;
pub use lobby::Lobby;

use super::acceptor::AcceptQueue;
use super::dial::Route;
use super::wire::{Call, Envelope, Frame, Greeting, Purpose, Token};
use crate::clock::{self, Nanos};
use crate::error::Result;
use crate::locks::{PerProcess, lock, try_lock};
use crate::proto::{Share, SocketState};
use crate::runtime::{Device, Subscription, Watched};

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Key {
    To(Route),
    /// By the token of the caller's socket.
    From(Token),
}

static SOCKETS: PerProcess<HashMap<Key, Weak<SetupSocket>>> = PerProcess::new();

struct State {
    channels: Channels,
    /// That of the peer's socket. A caller learns it from `Adopted`, which begins every stream.
    peer: Option<Token>,
    circuits: HashMap<u64, Mailbox>,
    last_circuit: u64,
    /// As the circuits were last woken for.
    verdict: SocketState,
}

struct SetupSocket {
    state: Mutex<State>,
    arrivals: AcceptQueue,
    monitor: Arc<Subscription>,
    own: Weak<Self>,
}

impl SetupSocket {
    /// The one that there is, or a new one.
    fn at(key: Key, device: &Device, routes: Vec<Route>) -> Result<Arc<Self>> {
        let mut sockets = SOCKETS.lock();
        if let Some(socket) = sockets.get(&key).and_then(Weak::upgrade) {
            return Ok(socket);
        }
        let monitor = Arc::new(Subscription::new()?);
        let arrivals = AcceptQueue::new(device, monitor.clone())?;
        let state = State {
            channels: Channels::new(routes, Share::new(device.process.descriptors.clone(), 1)),
            peer: match key {
                Key::To(_) => None,
                Key::From(caller) => Some(caller),
            },
            circuits: HashMap::new(),
            last_circuit: 0,
            verdict: SocketState::Lost,
        };
        let socket = Arc::new_cyclic(|own| Self {
            state: Mutex::new(state),
            arrivals,
            monitor,
            own: own.clone(),
        });
        socket.monitor.start(socket.own.clone());
        if sockets.len() == sockets.capacity() {
            sockets.retain(|_, other| other.strong_count() > 0);
        }
        sockets.insert(key, socket.own.clone());
        Ok(socket)
    }

    /// Takes a stream that the peer has dialled.
    fn adopt(&self, state: &mut State, channel: Channel) {
        if self.monitor.watch(&channel.stream).is_ok() {
            state.add(channel, self.arrivals.token);
        }
    }

    /// Does all that is due. `early` was read from a stream before it was adopted.
    fn advance(
        &self,
        state: &mut State,
        early: Vec<Envelope>,
    ) -> (Option<Nanos>, Vec<(Circuit, Call)>) {
        while let Some((greeting, stream)) = self.arrivals.pop() {
            if greeting.purpose() == Some(Purpose::Relink) {
                self.adopt(state, Channel::new(stream));
            }
        }
        let (now, mut calls) = (clock::now(), Vec::new());
        let early = early.into_iter().map(|envelope| (envelope, None));
        for (envelope, token) in early.chain(state.channels.receive(now)) {
            let call = state.sort(envelope, token).zip(self.own.upgrade());
            calls.extend(call.map(|((number, call), own)| (Circuit::new(own, number), call)));
        }
        let greeting = || greeting(state.peer, &state.circuits);
        let mut next_dial = None;
        match state.channels.mend(greeting, &self.monitor, now) {
            Mending::Connected(channel) => state.add(channel, self.arrivals.token),
            Mending::NextDial(time) => next_dial = Some(time),
            Mending::Needless => {}
        }
        let next_look = state.channels.flush(now);
        if std::mem::replace(&mut state.verdict, state.channels.state()) != state.verdict {
            state.circuits.values().for_each(Mailbox::wake);
        }
        (next_dial.into_iter().chain(next_look).min(), calls)
    }

    /// Does the monitor's work, so that set-up need not wait for its thread to run.
    fn hurry(&self, state: Option<std::sync::MutexGuard<State>>, early: Vec<Envelope>) {
        if let Some(mut state) = state.or_else(|| try_lock(&self.state)) {
            let (next, calls) = self.advance(&mut state, early);
            next.inspect(|&time| self.monitor.wake_at(time));
            drop(state);
            calls.into_iter().for_each(Lobby::put_through);
        }
    }
}

impl Watched for SetupSocket {
    fn attend(&self, _: bool) -> Option<Nanos> {
        // A circuit that nobody takes needs the lock to end.
        let (next, calls) = self.advance(&mut lock(&self.state), Vec::new());
        calls.into_iter().for_each(Lobby::put_through);
        next
    }
}

/// For a new stream, if any circuit needs one. A listener's token opens a socket that the peer lacks.
fn greeting(peer: Option<Token>, circuits: &HashMap<u64, Mailbox>) -> Option<Greeting> {
    let mut open = circuits.values().filter(|mailbox| !mailbox.is_over);
    match peer {
        Some(token) => open.next().map(|_| Greeting::new(token, Purpose::Relink)),
        None => (open.find_map(Mailbox::listener)).map(|it| Greeting::new(it, Purpose::Connect)),
    }
}

impl State {
    /// What was said on earlier streams may have been lost.
    fn add(&mut self, channel: Channel, own: Token) {
        let channel = self.channels.add(channel);
        channel.queue(&Envelope::Adopted(own));
        for (&number, mailbox) in self.circuits.iter_mut().filter(|(_, it)| !it.is_over) {
            if let Some(frame) = mailbox.standing.clone() {
                channel.queue(&Envelope::On(number, frame));
            }
            mailbox.is_renewed = true;
            mailbox.wake();
        }
    }

    /// Returns a new circuit's number and call. `token` is what its stream was dialled with.
    fn sort(&mut self, envelope: Envelope, token: Option<Token>) -> Option<(u64, Call)> {
        let mut tell = |frame: Frame, concerns: &dyn Fn(Option<Token>) -> bool| {
            let concerned = self
                .circuits
                .values_mut()
                .filter(|it| concerns(it.listener()));
            concerned.for_each(|mailbox| mailbox.deliver(frame.clone()));
        };
        match envelope {
            Envelope::Adopted(peer) => self.peer = Some(peer),
            Envelope::Refusal(why) => tell(Frame::Refusal(why), &|listener| listener.is_some()),
            Envelope::Unknown if token.is_none() => {}
            // The peer's socket has gone. Calls that it never answered can open another.
            Envelope::Unknown if token == self.peer => {
                tell(Frame::Gone, &|listener| listener.is_none());
                self.peer = None;
            }
            Envelope::Unknown => tell(Frame::Gone, &|listener| listener == token),
            Envelope::On(number, frame) => match (self.circuits.get_mut(&number), frame) {
                (Some(_), Frame::Hello(_)) | (None, Frame::Gone) => {}
                (Some(mailbox), frame) => mailbox.deliver(frame),
                (None, Frame::Hello(call)) => {
                    self.circuits.insert(number, Mailbox::default());
                    return Some((number, *call));
                }
                (None, _) => self.channels.queue(&Envelope::On(number, Frame::Gone)),
            },
        }
        None
    }
}

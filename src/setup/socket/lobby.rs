//! Where calls wait for a listener's host. The monitor lets them in, since the stream that one
//! listener's token opened carries the calls of others too.

use std::collections::{BTreeMap, VecDeque};
use std::sync::{Arc, Mutex, Weak};
use std::task::Waker;

use super::channel::Channel;
use super::circuit::Circuit;
use super::{Key, SetupSocket};
use crate::clock::Nanos;
use crate::error::{Result, error};
use crate::locks::{PerProcess, lock, try_lock};
use crate::runtime::{Device, Subscription, Watched};
use crate::setup::acceptor::AcceptQueue;
use crate::setup::wire::{Call, Envelope, Frame, Introduction, Purpose, Token, VERSION};

static LOBBIES: PerProcess<BTreeMap<Token, Weak<Lobby>>> = PerProcess::new();

pub struct Lobby {
    device: Arc<Device>,
    pub arrivals: AcceptQueue,
    monitor: Arc<Subscription>,
    /// Streams that have greeted us, and not yet made a call.
    callers: Mutex<Vec<Channel>>,
    calls: Mutex<VecDeque<Result<(Circuit, Introduction)>>>,
    /// Tells an owner that sleeps of each call.
    waker: Option<Waker>,
}

impl Lobby {
    pub fn new(device: Arc<Device>, waker: Option<Waker>) -> Result<Arc<Self>> {
        let monitor = Arc::new(Subscription::new()?);
        let lobby = Arc::new(Self {
            arrivals: AcceptQueue::new(&device, monitor.clone())?,
            device,
            monitor,
            callers: Mutex::default(),
            calls: Mutex::default(),
            waker,
        });
        lobby.monitor.start(Arc::<Self>::downgrade(&lobby));
        (LOBBIES.lock()).insert(lobby.arrivals.token, Arc::downgrade(&lobby));
        Ok(lobby)
    }

    /// If its listener has been closed, dropping the circuit says so.
    pub(super) fn put_through((circuit, call): (Circuit, Call)) {
        let lobby = LOBBIES.lock().get(&call.listener).and_then(Weak::upgrade);
        lobby.inspect(|lobby| lobby.push(Ok((circuit, call.hello))));
    }

    fn push(&self, call: Result<(Circuit, Introduction)>) {
        lock(&self.calls).push_back(call);
        self.waker.iter().for_each(Waker::wake_by_ref);
    }

    /// The oldest call whose caller is still there.
    pub fn next_call(&self) -> Result<Option<(Circuit, Introduction)>> {
        if !self.has_calls() {
            self.arrivals.acceptors.hurry()?;
            if let Some(mut callers) = try_lock(&self.callers) {
                self.hear(&mut callers);
            }
        }
        loop {
            let call = lock(&self.calls).pop_front().transpose()?;
            if call.as_ref().is_none_or(|(circuit, _)| !circuit.is_over()) {
                return Ok(call);
            }
        }
    }

    pub fn has_calls(&self) -> bool {
        !lock(&self.calls).is_empty()
    }

    fn hear(&self, callers: &mut Vec<Channel>) {
        while let Some((greeting, stream)) = self.arrivals.pop() {
            let (version, name) = (greeting.version.get(), self.device.name());
            if version != VERSION {
                let why = error!(
                    InvalidUsage,
                    "the sender speaks wire version {version} and the receiver, {name}, version {VERSION}; all ranks of a job must run one release of braid"
                );
                Channel::new(stream).dismiss(&Envelope::Refusal(why.to_string()));
                self.push(Err(why));
            } else if greeting.purpose() == Some(Purpose::Connect)
                && self.monitor.watch(&stream).is_ok()
            {
                callers.push(Channel::new(stream));
            }
        }
        for mut channel in std::mem::take(callers) {
            let mut envelopes = Vec::new();
            let outcome = channel.receive(&mut envelopes);
            let hello = envelopes.iter().find_map(|envelope| match envelope {
                Envelope::On(_, Frame::Hello(call)) => Some(call.hello),
                _ => None,
            });
            match (outcome, hello) {
                (Ok(()), None) => callers.push(channel),
                (Ok(()), Some(hello)) => self.hand_over(channel, &hello, envelopes),
                // If it was a real sender, it dials again.
                (Err(_), _) => {}
            }
        }
    }

    fn hand_over(&self, channel: Channel, hello: &Introduction, early: Vec<Envelope>) {
        self.monitor.forget(&channel.stream);
        let routes = self.device.routes_to(hello.listeners);
        match SetupSocket::at(Key::From(hello.token), &self.device, routes) {
            Ok(socket) => {
                let mut state = lock(&socket.state);
                socket.adopt(&mut state, channel);
                socket.hurry(Some(state), early);
            }
            Err(why) => {
                channel.dismiss(&Envelope::Refusal(why.to_string()));
                self.push(Err(why));
            }
        }
    }
}

impl Watched for Lobby {
    fn attend(&self, _: bool) -> Option<Nanos> {
        self.hear(&mut lock(&self.callers));
        None
    }
}

impl Drop for Lobby {
    fn drop(&mut self) {
        LOBBIES.lock().remove(&self.arrivals.token);
    }
}

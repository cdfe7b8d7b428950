//! The streams of a set-up socket, which either end replaces when they are lost or stall, and what
//! their fate says of the peer.

use std::io::ErrorKind;

use super::channel::Channel;
use super::race::{DialFailure, Race};
use crate::clock::{Nanos, SECOND};
use crate::error::Error;
use crate::proto::{Share, SocketState};
use crate::runtime::Subscription;
use crate::setup::dial::Route;
use crate::setup::wire::{Envelope, Greeting, Token};

/// Both ends may dial at once, and one may still hold a stream that the other has lost.
const MAX_CHANNELS: usize = 3;

/// A firewall refuses as a machine without the process does, so only this long of it is proof.
pub const REFUSAL_TIME: Nanos = 3 * SECOND;

pub struct Channels {
    routes: Vec<Route>,
    open: Vec<Channel>,
    race: Race,
    share: Share,
    /// The peer closed a stream in order, and has said nothing since.
    was_closed: bool,
}

impl Channels {
    pub fn new(routes: Vec<Route>, share: Share) -> Self {
        Self {
            routes,
            open: Vec::new(),
            race: Race::default(),
            share,
            was_closed: false,
        }
    }

    pub fn learn(&mut self, routes: &[Route]) {
        for route in routes {
            if !self.routes.contains(route) {
                self.routes.push(*route);
            }
        }
    }

    pub fn state(&self) -> SocketState {
        let refused_for = self.dial_failure().and_then(DialFailure::refused_for);
        match () {
            _ if self.was_closed || refused_for >= Some(REFUSAL_TIME) => SocketState::Gone,
            _ if self.open.is_empty() && refused_for.is_some() => SocketState::Refused,
            _ if self.open.is_empty() => SocketState::Lost,
            _ => SocketState::Up,
        }
    }

    /// Whether the peer's kernel acknowledges what is written.
    pub fn is_heard(&self) -> bool {
        self.open.iter().any(|it| it.is_heard && !it.is_stalled)
    }

    /// While the peer has answered on no stream.
    pub fn dial_failure(&self) -> Option<&DialFailure> {
        (self.race.failure.as_ref()).filter(|_| !self.open.iter().any(|it| it.is_heard))
    }

    pub fn add(&mut self, channel: Channel) -> &mut Channel {
        if self.open.len() == MAX_CHANNELS {
            self.open.remove(0).abort();
        }
        self.was_closed &= !channel.is_heard;
        self.open.push_mut(channel)
    }

    /// Everything may be repeated, so it goes on every stream.
    pub fn queue(&mut self, envelope: &Envelope) {
        (self.open.iter_mut()).for_each(|channel| channel.queue(envelope));
    }

    /// Returns when they are due a look.
    pub fn flush(&mut self, now: Nanos) -> Option<Nanos> {
        self.open.iter_mut().for_each(|channel| channel.flush(now));
        self.timer()
    }

    pub fn timer(&self) -> Option<Nanos> {
        self.open.iter().filter_map(Channel::timer).min()
    }

    /// Each with the token by which this end dialled its stream.
    pub fn receive(&mut self, now: Nanos) -> Vec<(Envelope, Option<Token>)> {
        let (mut all, mut is_closed, mut has_successor) = (Vec::new(), false, false);
        self.open.retain_mut(|channel| {
            let (mut envelopes, was_heard) = (Vec::new(), channel.is_heard);
            let outcome = channel.receive(&mut envelopes);
            // The peer closes a stream that it turns away, which says nothing of its others.
            let is_dismissed = envelopes.iter().any(Envelope::is_dismissal);
            let stays = outcome.is_ok() && !is_dismissed;
            match outcome {
                _ if is_dismissed => {}
                Ok(()) => has_successor |= channel.is_heard && !was_heard && !channel.is_replaced,
                Err(cause) if channel.is_heard => {
                    is_closed |= cause.kind() == ErrorKind::UnexpectedEof
                }
                Err(cause) => (self.race).on_failure(Error::refused("be heard", cause), true, now),
            }
            all.extend(envelopes.into_iter().map(|it| (it, channel.token)));
            stays
        });
        if !all.is_empty() {
            self.race.pause(&mut self.share);
            (self.race, self.was_closed) = (Race::default(), false);
        }
        self.was_closed |= is_closed;
        // After a close, only a new stream can show that the peer lives.
        self.abort(|it| is_closed || has_successor && it.is_replaced);
        all
    }

    fn abort(&mut self, is_over: impl Fn(&Channel) -> bool) {
        (self.open.extract_if(.., |it| is_over(it))).for_each(Channel::abort);
    }

    /// Dials if no stream works and there is a `greeting`.
    pub fn mend(
        &mut self,
        greeting: impl FnOnce() -> Option<Greeting>,
        monitor: &Subscription,
        now: Nanos,
    ) -> Mending {
        self.race.forget(now);
        self.open.iter_mut().for_each(|channel| channel.review(now));
        let is_broken = self.open.iter().all(|it| it.is_stalled);
        if self.is_heard() {
            self.abort(|it| it.is_stalled);
        }
        let Some(greeting) = is_broken.then(greeting).flatten() else {
            self.race.pause(&mut self.share);
            return Mending::Needless;
        };
        if !self.open.is_empty() {
            let why = Error::refused("be heard", ErrorKind::TimedOut.into());
            self.race.on_failure(why, false, now);
        }
        let Some(stream) = (self.race).advance(&self.routes, &mut self.share, monitor, now) else {
            return Mending::NextDial(self.race.timer());
        };
        self.race.pause(&mut self.share);
        self.open.iter_mut().for_each(|it| it.is_replaced = true);
        Mending::Connected(Channel::dialled(stream, greeting))
    }
}

pub enum Mending {
    Needless,
    NextDial(Nanos),
    Connected(Channel),
}

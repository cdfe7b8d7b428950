//! The streams of a set-up socket, which either end replaces when they are lost or stall, and what
//! their fate says of the peer.

use std::io::ErrorKind;

use super::channel::Channel;
use super::race::{Race, Setback};
use crate::clock::{Nanos, SECOND};
use crate::proto::{Share, SocketState};
use crate::runtime::Subscription;
use crate::setup::dial::Route;
use crate::setup::wire::{Envelope, Greeting, Token};

/// Both ends may dial at once, and one may still hold a stream that the other has lost.
const MAX_CHANNELS: usize = 3;

/// A firewall refuses as a machine without the process does, so only this long of it is proof.
pub const REFUSAL_TIME: Nanos = 3 * SECOND;

pub struct Streams {
    routes: Vec<Route>,
    /// Each with whether a stream has been dialled to replace it.
    channels: Vec<(Channel, bool)>,
    race: Race,
    share: Share,
    /// The peer closed a stream in order, and has said nothing since.
    was_closed: bool,
}

impl Streams {
    pub fn new(routes: Vec<Route>, share: Share) -> Self {
        Self {
            routes,
            channels: Vec::new(),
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
        let refused_for = self.setback().and_then(|setback| setback.refused_for);
        match () {
            _ if self.was_closed || refused_for >= Some(REFUSAL_TIME) => SocketState::Gone,
            _ if self.channels.is_empty() => SocketState::Lost,
            _ => SocketState::Up,
        }
    }

    /// While it has no stream.
    pub fn setback(&self) -> Option<&Setback> {
        (self.race.setback.as_ref()).filter(|_| self.channels.is_empty())
    }

    pub fn add(&mut self, channel: Channel) -> &mut Channel {
        if self.channels.len() == MAX_CHANNELS {
            self.channels.remove(0).0.abort();
        }
        self.was_closed &= !channel.is_heard;
        &mut self.channels.push_mut((channel, false)).0
    }

    /// Everything may be repeated, so it goes on every stream.
    pub fn queue(&mut self, envelope: &Envelope) {
        (self.channels.iter_mut()).for_each(|(channel, _)| channel.queue(envelope));
    }

    /// Returns when they are due a look.
    pub fn flush(&mut self, now: Nanos) -> Option<Nanos> {
        (self.channels.iter_mut()).for_each(|(channel, _)| channel.flush(now));
        self.timer()
    }

    pub fn timer(&self) -> Option<Nanos> {
        self.channels.iter().filter_map(|(it, _)| it.timer()).min()
    }

    /// Each with the token by which this end dialled its stream.
    pub fn receive(&mut self) -> Vec<(Envelope, Option<Token>)> {
        let (mut all, mut is_closed, mut has_successor) = (Vec::new(), false, false);
        self.channels.retain_mut(|(channel, is_replaced)| {
            let (mut envelopes, was_heard) = (Vec::new(), channel.is_heard);
            let mut outcome = channel.receive(&mut envelopes);
            // The peer closes a stream that it turns away, which says nothing of its others.
            if envelopes.iter().any(Envelope::is_dismissal) {
                outcome = Err(ErrorKind::ConnectionRefused.into());
            }
            has_successor |= outcome.is_ok() && channel.is_heard && !was_heard && !*is_replaced;
            is_closed |= channel.is_heard
                && (outcome.as_ref()).is_err_and(|cause| cause.kind() == ErrorKind::UnexpectedEof);
            all.extend(envelopes.into_iter().map(|it| (it, channel.token)));
            outcome.is_ok()
        });
        if !all.is_empty() {
            self.race.pause(&mut self.share);
            (self.race, self.was_closed) = (Race::default(), false);
        }
        self.was_closed |= is_closed;
        // After a close, only a new stream can show that the peer lives.
        let is_over = |it: &mut (Channel, bool)| is_closed || has_successor && it.1;
        (self.channels.extract_if(.., is_over)).for_each(|(channel, _)| channel.abort());
        all
    }

    /// Dials if no stream works and there is a `greeting`. Returns a stream that has connected, or
    /// else when to be called again.
    pub fn mend(
        &mut self,
        greeting: impl FnOnce() -> Option<Greeting>,
        monitor: &Subscription,
        now: Nanos,
    ) -> Result<Channel, Option<Nanos>> {
        (self.channels.iter_mut()).for_each(|(channel, _)| channel.review(now));
        let is_broken = self.channels.iter().all(|(it, _)| it.is_stalled);
        if (self.channels.iter()).any(|(it, _)| it.is_heard && !it.is_stalled) {
            let stalled = self.channels.extract_if(.., |(it, _)| it.is_stalled);
            stalled.for_each(|(channel, _)| channel.abort());
        }
        let Some(greeting) = is_broken.then(greeting).flatten() else {
            self.race.pause(&mut self.share);
            return Err(None);
        };
        let winner = (self.race).advance(&self.routes, &mut self.share, monitor, now);
        let stream = winner.ok_or(Some(self.race.timer()))?;
        self.race.pause(&mut self.share);
        (self.channels.iter_mut()).for_each(|(_, is_replaced)| *is_replaced = true);
        Ok(Channel::dialled(stream, greeting))
    }
}

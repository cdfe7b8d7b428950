//! Dials until one stream connects. The kernel would try a lost SYN again only after a second, and on
//! the same path, so this tries other source ports meanwhile.

use std::io::ErrorKind;

use crate::clock::{MILLISECOND, Nanos};
use crate::error::{Doing, Error};
use crate::fork::Socket;
use crate::proto::{Share, backoff};
use crate::runtime::Subscription;
use crate::setup::dial::{Route, is_connected};

/// Between rounds: at first, and at most. It doubles after every `STEADY_ROUNDS`.
const PACE: [Nanos; 2] = [20 * MILLISECOND, 500 * MILLISECOND];
const STEADY_ROUNDS: u32 = 4;

/// The dials of each round but the first. They have until the round after the next.
const DIALS: usize = 4;

/// Why no stream has connected.
#[derive(Clone)]
pub struct DialFailure {
    pub why: Error,
    /// Since when the peer's machine, or something in the way, has refused every dial.
    refused_since: Option<Nanos>,
    at: Nanos,
}

impl DialFailure {
    pub fn refused_for(&self) -> Option<Nanos> {
        self.refused_since.map(|since| self.at - since)
    }
}

#[derive(Default)]
pub struct Race {
    /// Each with whether it takes the first route. The others may lead nowhere at the best of times,
    /// so their failures say nothing.
    dials: Vec<(Socket, bool)>,
    rounds: u32,
    next_round: Nanos,
    turn: usize,
    pub failure: Option<DialFailure>,
}

impl Race {
    pub fn timer(&self) -> Nanos {
        self.next_round
    }

    /// It keeps its pace, in case the stream that won comes to nothing.
    pub fn pause(&mut self, share: &mut Share) {
        self.dials.clear();
        share.hold_scouts(0, 0);
    }

    pub fn advance(
        &mut self,
        routes: &[Route],
        share: &mut Share,
        monitor: &Subscription,
        now: Nanos,
    ) -> Option<Socket> {
        if let Some(winner) = self.take_winner(now) {
            return Some(winner);
        } else if now < self.next_round {
            return None;
        }
        if self.dials.iter().any(|&(_, is_first)| is_first) {
            self.on_failure(
                Error::refused("connect", ErrorKind::TimedOut.into()),
                false,
                now,
            );
        }
        let fresh = if self.dials.is_empty() { 1 } else { DIALS };
        let room = share.hold_scouts(self.dials.len().min(DIALS + 1) + fresh, now);
        // The first stays for longer, since the path may only be long.
        let keeps_first = self.rounds < 3 * STEADY_ROUNDS && room > fresh;
        while self.dials.len() > room.saturating_sub(fresh) {
            self.dials.remove(usize::from(keeps_first));
        }
        for _ in 0..fresh.min(room) {
            // Every other dial takes the first route, which keeps its failure fresh.
            let others = routes.len() - 1;
            let nth = (self.turn % 2) * (self.turn / 2).checked_rem(others).map_or(0, |it| it + 1);
            let (route, is_first) = (routes[nth], nth == 0);
            self.turn += 1;
            // Frames are few and small, and must get through a path that drops large packets.
            let stream = route.dial(true);
            match stream.and_then(|it| monitor.watch(&it).doing("watch a socket").map(|()| it)) {
                Ok(stream) => self.dials.push((stream, is_first)),
                Err(why) => {
                    if why.is_shortage() {
                        share.on_shortage(now);
                    }
                    if is_first {
                        self.on_failure(why, false, now)
                    }
                }
            }
        }
        self.next_round = now + backoff(PACE[0], self.rounds / STEADY_ROUNDS, PACE[1]);
        self.rounds += 1;
        self.take_winner(now)
    }

    fn take_winner(&mut self, now: Nanos) -> Option<Socket> {
        for index in (0..self.dials.len()).rev() {
            match is_connected(&self.dials[index].0) {
                Ok(false) => {}
                Ok(true) => return Some(self.dials.remove(index).0),
                Err(cause) => {
                    let is_refusal = cause.kind() == ErrorKind::ConnectionRefused;
                    if self.dials.remove(index).1 {
                        self.on_failure(Error::refused("connect", cause), is_refusal, now);
                    }
                }
            }
        }
        None
    }

    pub fn on_failure(&mut self, why: Error, is_refusal: bool, at: Nanos) {
        self.forget(at);
        let earlier = self.failure.as_ref().and_then(|it| it.refused_since);
        let refused_since = is_refusal.then(|| earlier.unwrap_or(at));
        self.failure = Some(DialFailure {
            why,
            refused_since,
            at,
        });
    }

    /// While dials fail, every round renews the failure.
    pub fn forget(&mut self, now: Nanos) {
        self.failure.take_if(|it| now > it.at + 3 * PACE[1]);
    }
}

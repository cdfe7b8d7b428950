//! Accepts peers' connections, and hands each to its context.

use std::sync::Arc;

use zerocopy::{FromZeros, IntoBytes};

use super::address::Address;
use super::handshake::Handshake;
use super::local::Arrival;
use super::shared::Shared;
use super::sleep::Bell;
use super::wire::{Hello, violation};
use crate::error::Result;
use crate::locks::lock;
use crate::setup::Listener;

/// The progress thread drives it.
pub struct Acceptor {
    listener: Listener,
    /// Has news when a peer dials.
    pub bell: Arc<Bell>,
    /// The listener may have a sender that it has not looked at.
    may_have_more: bool,
    handshakes: Vec<Handshake>,
}

impl Acceptor {
    pub fn new(listener: Listener, bell: Arc<Bell>) -> Self {
        Self {
            listener,
            bell,
            may_have_more: false,
            handshakes: Vec::new(),
        }
    }

    /// Whether only polling will show its next progress.
    pub fn is_busy(&self) -> bool {
        self.may_have_more || !self.handshakes.is_empty()
    }

    /// Returns whether anything happened. A connection that fails here fails at its sender too.
    pub fn advance(&mut self, shared: &Shared) -> bool {
        let mut worked = self.bell.take_news();
        if worked || self.may_have_more {
            let was_busy = self.listener.is_busy();
            let begin = |connection| Handshake::new(connection, &Hello::new_zeroed());
            let accepted = self.listener.accept();
            let handshake = accepted.and_then(|accepted| accepted.map(begin).transpose());
            let handshake = handshake.inspect_err(|why| why.report());
            worked |= !matches!(handshake, Ok(None));
            self.may_have_more = worked || was_busy || self.listener.is_busy();
            self.handshakes.extend(handshake.ok().flatten());
        }
        for index in (0..self.handshakes.len()).rev() {
            let passed = self.handshakes[index].has_passed();
            if !matches!(passed, Ok(false)) {
                let handshake = self.handshakes.swap_remove(index);
                if let Err(why) = passed.and_then(|_| hand_over(handshake, shared)) {
                    why.report();
                }
                worked = true;
            }
        }
        worked
    }
}

fn hand_over(handshake: Handshake, shared: &Shared) -> Result<()> {
    let mut hello = Hello::new_zeroed();
    handshake.hello.read(0, hello.as_mut_bytes())?;
    drop(handshake.hello);
    let (address, from) = (Address::from_bytes(&hello.from)?, hello.from_context.get());
    let state = shared
        .contexts
        .get(usize::from(hello.to_context.get()))
        .filter(|_| usize::from(from) < address.contexts())
        .ok_or_else(|| violation("a handshake of an unknown context"))?;
    let peer = lock(&shared.endpoint.table).insert(&address);
    lock(&state.local.arrivals).push(Arrival {
        from: peer.context(from.into()),
        is_bulk: hello.is_bulk != 0,
        pipe: handshake.pipe,
    });
    state.local.bell.announce();
    Ok(())
}

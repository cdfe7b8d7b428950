//! Receives that have no message yet, and messages that have no receive.

use std::collections::VecDeque;

use super::operations::{Operations, Slot};
use crate::endpoint::wire::{EARLY_COST, Header};
use crate::endpoint::{Filter, PeerContext};

/// Bodies that are kept, so that a message which is a little early allocates nothing.
const SPARE_BODIES: usize = 16;

/// A `MESSAGE` or `OFFER` frame.
pub struct Early {
    pub link: usize,
    pub source: PeerContext,
    pub header: Header,
    pub body: Vec<u8>,
}

#[derive(Default)]
pub struct Mailbox {
    pub posted: VecDeque<Slot>,
    pub early: VecDeque<Early>,
    spare: VecDeque<Vec<u8>>,
}

impl Mailbox {
    pub fn take_receive(
        &mut self,
        operations: &Operations,
        source: PeerContext,
        header: &Header,
    ) -> Option<Slot> {
        let takes = |&slot: &Slot| operations[slot].filter.takes(source, header.envelope());
        self.posted.remove(self.posted.iter().position(takes)?)
    }

    pub fn take_message(&mut self, filter: &Filter) -> Option<Early> {
        self.take_early(|early| filter.takes(early.source, early.header.envelope()))
    }

    pub fn take_early(&mut self, fits: impl Fn(&Early) -> bool) -> Option<Early> {
        self.early.remove(self.early.iter().position(fits)?)
    }

    pub fn hold(&mut self, link: usize, source: PeerContext, header: &Header, bytes: &[u8]) {
        // A roomier one would hold more memory than its message is charged for.
        let snug = bytes.len()..=bytes.len() + EARLY_COST;
        let place = (self.spare.iter()).rposition(|body| snug.contains(&body.capacity()));
        let spare = place.and_then(|place| self.spare.remove(place));
        let mut body = spare.unwrap_or_default();
        body.clear();
        body.reserve_exact(bytes.len());
        body.extend_from_slice(bytes);
        self.early.push_back(Early {
            link,
            source,
            header: *header,
            body,
        });
    }

    pub fn recycle(&mut self, early: Early) {
        if self.spare.len() == SPARE_BODIES {
            self.spare.pop_front();
        }
        self.spare.push_back(early.body);
    }
}

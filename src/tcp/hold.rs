//! Finds each arriving message its place, and holds early ones until they have a buffer.

use std::collections::VecDeque;

use super::frame::{COPY_LIMIT, EARLY, Early, Header, WINDOW_BYTES};
use super::ring::Ring;
use crate::error::{Result, error};
use crate::memory::{Arena, Span};
use crate::proto::{Announcement, FIRST_CREDIT, Ledger, MAX_COPIES, too_long};

#[derive(Clone, Copy)]
struct Held {
    early: Early,
    bytes: Span,
}

pub struct Hold {
    arena: Arena,
    /// Those that overtook an earlier one on another lane, by number.
    ahead: Ring<Option<Held>, MAX_COPIES>,
    next: u32,
    /// Those whose turn has come, in order.
    waiting: VecDeque<Held>,
    /// No credit before this one is open. It keeps up with every post: left behind, it would seem
    /// recent again once the numbers had gone round.
    search_from: u32,
}

impl Hold {
    pub fn new() -> std::io::Result<Self> {
        Ok(Self {
            arena: Arena::new(WINDOW_BYTES as usize)?,
            ahead: Ring::new(),
            next: 0,
            waiting: VecDeque::with_capacity(MAX_COPIES),
            search_from: FIRST_CREDIT,
        })
    }

    pub fn is_empty(&self) -> bool {
        self.waiting.is_empty()
    }

    /// Where the bytes after a message's header go.
    pub fn locate(&self, ledger: &Ledger, header: &Header) -> Result<Span> {
        if header.kind != EARLY {
            return ledger.locate(header.announcement(), header.offset.get());
        }
        let (early, length) = (header.early(), header.length.get());
        let fits = early.number.wrapping_sub(self.next) as usize + self.waiting.len() < MAX_COPIES
            && self.ahead.get(early.number).is_none_or(Option::is_none);
        // SAFETY: the half that owns the hold is the only one to read its streams, and a stream lets
        // go of its worker before the hold is dropped.
        let bytes = unsafe { self.arena.span() }.part(early.offset, length);
        bytes.filter(|_| fits).ok_or_else(|| {
            error!(
                Remote,
                "the peer sent {length} bytes beyond its window: {early:?}"
            )
        })
    }

    /// All of those bytes have come.
    pub fn on_arrived(&mut self, ledger: &mut Ledger, lane: usize, header: &Header) -> Result<()> {
        if header.kind != EARLY {
            return ledger.on_arrived(lane, header.announcement());
        }
        let (early, bytes) = (header.early(), self.locate(ledger, header)?);
        *self.ahead.at(early.number) = Some(Held { early, bytes });
        ledger.on_carried(lane, bytes.len());
        while let Some(held) = self.ahead.at(self.next).take() {
            self.next = self.next.wrapping_add(1);
            match self.buffer_for(ledger, held.early) {
                Some((credit, buffer, span)) => fill(ledger, credit, buffer, span, held)?,
                None => self.waiting.push_back(held),
            }
        }
        Ok(())
    }

    /// Gives the newest receive the messages that have been waiting for it. Returns whether the
    /// sender needs its credit, which it does for a message that is too long to go early.
    pub fn on_posted(&mut self, ledger: &mut Ledger) -> Result<bool> {
        self.skip_finished(ledger);
        let (credit, mut is_needed) = (ledger.next_credit().wrapping_sub(1) as u16, false);
        for buffer in 0.. {
            let receive = ledger.unfinished(credit);
            let Some(slot) = receive.and_then(|receive| receive.slots().get(buffer)) else {
                break;
            };
            let place = self
                .waiting
                .iter()
                .position(|held| held.early.tag == slot.tag);
            match place.and_then(|place| self.waiting.remove(place)) {
                Some(held) => fill(ledger, credit, buffer, slot.buffer.span, held)?,
                None => is_needed |= slot.buffer.span.len() > COPY_LIMIT,
            }
        }
        Ok(is_needed)
    }

    /// The first untouched buffer with an early message's tag, from its `from_credit` on.
    fn buffer_for(&mut self, ledger: &Ledger, early: Early) -> Option<(u16, usize, Span)> {
        self.skip_finished(ledger);
        let next = ledger.next_credit();
        let behind = |credit: u32| next.wrapping_sub(credit);
        let backs = (1..=behind(self.search_from).min(behind(early.from_credit))).rev();
        backs
            .map(|back| next.wrapping_sub(back) as u16)
            .find_map(|credit| {
                let mut slots = ledger.unfinished(credit)?.unfinished_slots();
                let (buffer, slot) =
                    slots.find(|(_, slot)| slot.tag == early.tag && slot.pieces == 0)?;
                Some((credit, buffer, slot.buffer.span))
            })
    }

    fn skip_finished(&mut self, ledger: &Ledger) {
        while self.search_from != ledger.next_credit()
            && ledger.unfinished(self.search_from as u16).is_none()
        {
            self.search_from = self.search_from.wrapping_add(1);
        }
    }
}

fn fill(ledger: &mut Ledger, credit: u16, buffer: usize, span: Span, held: Held) -> Result<()> {
    let length = held.bytes.len();
    if length > span.len() {
        return Err(too_long(ledger.name(), length, span.len()));
    }
    span.deliver_span(held.bytes);
    ledger.on_landed(Announcement {
        credit,
        buffer,
        pieces: 1,
        length,
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::memory::Buffer;

    #[test]
    fn the_search_for_early_messages_keeps_up_while_none_comes() {
        let (mut ledger, mut hold) = (Ledger::new(1, String::new()), Hold::new().unwrap());
        for _ in 0..crate::limits::MAX_REQUESTS {
            let credit = ledger.next_credit();
            let posted = ledger.post([Ok((Buffer::default(), 0))].into_iter());
            assert!(posted.unwrap().is_some());
            hold.on_posted(&mut ledger).unwrap();
            assert_eq!(hold.search_from, credit);
            let piece = Announcement {
                credit: credit as u16,
                buffer: 0,
                pieces: 1,
                length: 0,
            };
            ledger.on_arrived(0, piece).unwrap();
        }
    }
}

//! What two contexts have under way, and our operations' part in it. `serve` has the peer's.

use std::collections::VecDeque;

use super::bulk::{Bulk, Extent, Purpose, align};
use super::control::Outbox;
use super::operations::{Slot, Stage};
use super::tables::Tables;
use crate::endpoint::region::Part;
use crate::endpoint::wire::{self, Header, Refusal, WINDOW, flag, kind, violation};
use crate::endpoint::{EARLY_BYTES, Kind, MAX_PARTS, Outcome, PeerContext};
use crate::error::{Error, Result, error};

/// So many unfinished operations keep the lanes busy.
const BUSY_WINDOW: usize = 3;

/// Bytes that we have a place for, and have yet to ask for.
pub struct Pull {
    pub header: Header,
    pub extents: Vec<Part>,
    pub purpose: Purpose,
}

pub struct Session {
    pub link: usize,
    pub peer: PeerContext,
    pub outbox: Outbox,
    pub bulk_out: Bulk,
    pub bulk_in: Bulk,
    pub pulls: VecDeque<Pull>,
    pub is_welcome: bool,
    pub has_asked_for_bulk: bool,
    pub is_asked_for_bulk: bool,
    /// Operations that have not left. Those that take room at the peer are apart, since they may
    /// wait for its host.
    queues: [VecDeque<Slot>; 2],
    /// How much of [`WINDOW`] is taken.
    unfinished: usize,
    /// How much of the peer's room for early messages we have taken.
    pub spent: usize,
    /// How much of ours it has taken, and how much of that is free and not yet refunded.
    pub held: usize,
    pub freed: usize,
}

impl Session {
    pub fn new(link: usize, peer: PeerContext) -> Self {
        Self {
            link,
            peer,
            outbox: Outbox::default(),
            bulk_out: Bulk::default(),
            bulk_in: Bulk::default(),
            pulls: VecDeque::new(),
            is_welcome: false,
            has_asked_for_bulk: false,
            is_asked_for_bulk: false,
            queues: Default::default(),
            unfinished: 0,
            spent: 0,
            held: 0,
            freed: 0,
        }
    }

    pub fn has_queued(&self) -> bool {
        self.queues.iter().any(|queue| !queue.is_empty())
    }

    pub fn owes_delivery(&self) -> bool {
        self.has_queued() || self.unfinished > 0 || self.outbox.is_busy() || self.bulk_out.is_busy()
    }

    pub fn enqueue(&mut self, slot: Slot, header: &Header) {
        self.queues[usize::from(header.cost() > 0)].push_back(slot);
    }

    /// A put, get or atomic needs another turn in any case, for its answer. Behind enough others to
    /// keep the lanes busy, it waits for that turn too, and shares a message with the next ones.
    pub fn may_batch(&self, header: &Header) -> bool {
        !matches!(header.kind, kind::MESSAGE | kind::OFFER) && self.unfinished >= BUSY_WINDOW
    }

    pub fn dequeue(&mut self, slot: Slot) {
        (self.queues.iter_mut()).for_each(|queue| queue.retain(|&other| other != slot));
    }

    /// Starts the operations that can be, and returns whether there were any.
    pub fn start_queued(&mut self, tables: &mut Tables) -> bool {
        let mut started = false;
        for queue in 0..self.queues.len() {
            while let Some(&slot) = self.queues[queue].front()
                && self.start(slot, tables)
            {
                self.queues[queue].pop_front();
                started = true;
            }
        }
        started
    }

    fn start(&mut self, slot: Slot, tables: &mut Tables) -> bool {
        let pending = &mut tables.operations[slot];
        let (header, is_message) = (pending.header, pending.kind == Kind::Send);
        if !self.is_welcome
            || self.spent + header.cost() > EARLY_BYTES
            || !is_message && self.unfinished == WINDOW
        {
            return false;
        }
        if header.kind == kind::GET_PULL {
            pending.awaits_bulk = true;
            self.pulls.push_back(Pull {
                header,
                extents: pending.parts.drain(..).collect(),
                purpose: Purpose::Own(slot),
            });
        } else {
            let Some(body) = self.outbox.begin(&header) else {
                return false;
            };
            if matches!(header.kind, kind::MESSAGE | kind::PUT) && !pending.parts.is_empty() {
                Part::gather(&pending.parts, body);
                pending.parts.clear();
            } else {
                body.copy_from_slice(&pending.body);
            }
        }
        self.spent += header.cost();
        self.unfinished += usize::from(!is_message);
        (pending.stage, pending.in_window) = (Stage::Started, !is_message);
        pending.awaits_answer = header.kind != kind::MESSAGE;
        self.settle(slot, tables);
        true
    }

    /// Finishes an operation if it awaits nothing more.
    fn settle(&mut self, slot: Slot, tables: &mut Tables) {
        let pending = &tables.operations[slot];
        if !pending.awaits_answer && !pending.awaits_bulk {
            self.unfinished -= usize::from(pending.in_window);
            tables.finish(slot);
        }
    }

    /// Asks for what has a place, once that is registered with the bulk connection.
    pub fn send_pulls(&mut self, tables: &mut Tables) {
        if self.bulk_in.pipe.is_none() && !std::mem::replace(&mut self.has_asked_for_bulk, true) {
            self.outbox.push(Header::new(kind::DIAL, 0), &[]);
        }
        while let Some(pipe) = &mut self.bulk_in.pipe
            && let Some(pull) = self.pulls.pop_front()
        {
            let mut regions = pull.extents.iter().map(|extent| &extent.region);
            if let Err(why) = regions.try_for_each(|region| pipe.register(region).map(drop)) {
                self.fail_pull(pull, why, tables);
                continue;
            }
            let lengths = pull.extents.iter().map(|extent| extent.length);
            wire::write_lengths(lengths, &mut tables.scratch);
            self.outbox.push(pull.header, &tables.scratch);
            let extents = pull.extents.into_iter().map(Extent::Bytes);
            self.bulk_in.queue(extents, pull.purpose);
        }
    }

    fn fail_pull(&mut self, pull: Pull, why: Error, tables: &mut Tables) {
        why.report();
        drop(pull.extents);
        if let Purpose::Own(slot) = pull.purpose {
            if pull.header.kind == kind::PULL {
                let refusal = Header::done(pull.header.id.get(), Err(Refusal::Unregistered));
                self.outbox.push(refusal, &[]);
            }
            tables.operations[slot].awaits_answer = false;
        }
        self.on_moved(pull.purpose, Some(why), tables);
    }

    /// A run of extents has left or arrived.
    pub fn on_moved(&mut self, purpose: Purpose, flaw: Option<Error>, tables: &mut Tables) {
        match purpose {
            Purpose::Own(slot) => {
                let pending = &mut tables.operations[slot];
                pending.awaits_bulk = false;
                if let Some(flaw) = flaw {
                    pending.blame(flaw);
                }
                self.settle(slot, tables);
            }
            Purpose::PeersPut { id, length, data } => {
                let outcome = flaw.map_or(Ok(()), |_| Err(Refusal::Unregistered));
                self.end_put(id, length, data, outcome, tables);
            }
            Purpose::PeersGet => tables.served(flaw.is_none()),
            Purpose::Nothing => {}
        }
    }

    pub fn on_pull(&mut self, header: &Header, body: &[u8], tables: &mut Tables) -> Result<()> {
        let slot = tables.operations.answered(header.id.get(), self.link)?;
        let (pending, lengths) = (
            &mut tables.operations[slot],
            wire::read_lengths(body, 2 * MAX_PARTS)?,
        );
        let may_be_pulled = match pending.header.kind {
            kind::OFFER => true,
            kind::PUT_OFFER => lengths.iter().sum::<usize>() == pending.length,
            _ => false,
        };
        let extents = align(pending.parts.drain(..), &lengths);
        if !may_be_pulled || !extents.iter().map(|extent| extent.length).eq(lengths) {
            return Err(violation("a pull that does not fit the offer"));
        }
        (pending.awaits_answer, pending.awaits_bulk) = (pending.kind == Kind::Put, true);
        let extents = extents.into_iter().map(Extent::Bytes);
        self.bulk_out.queue(extents, Purpose::Own(slot));
        Ok(())
    }

    pub fn on_done(&mut self, header: &Header, body: &[u8], tables: &mut Tables) -> Result<()> {
        let slot = tables.operations.answered(header.id.get(), self.link)?;
        let (pending, peer) = (&mut tables.operations[slot], self.peer);
        let fetches = pending.header.kind == kind::GET || pending.header.has(flag::FETCH);
        match header.code {
            0 if body.len() != if fetches { pending.length } else { 0 } => {
                return Err(violation("an answer of the wrong length"));
            }
            0 if fetches => Part::scatter(&pending.parts, body),
            0 => {}
            code if code == Refusal::Withdrawn as u8 => pending.outcome = Outcome::Cancelled,
            code => {
                let (kind, length, offset) = (pending.kind, pending.length, pending.header.offset);
                let (kind, why) = (format!("{kind:?}").to_lowercase(), Refusal::explain(code));
                let what = format!("{peer} refused the {kind} of {length} bytes");
                pending.blame(match code == Refusal::Unregistered as u8 {
                    true => error!(Remote, "{what}: {why}"),
                    false => error!(InvalidArgument, "{what} at offset {offset}: {why}"),
                });
            }
        }
        pending.awaits_answer = false;
        self.settle(slot, tables);
        Ok(())
    }
}

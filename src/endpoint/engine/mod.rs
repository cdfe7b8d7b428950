//! All that one context has under way. It makes no thread wait, and whoever holds it may drive it.

mod atomics;
mod bulk;
mod control;
mod link;
mod links;
mod mailbox;
mod operations;
mod serve;
mod session;
mod tables;

use std::sync::Arc;

use link::PeerLink;
use links::PeerLinks;
use mailbox::{Early, Mailbox};
use operations::{Holder, Operations, Slot, Stage};
use tables::Tables;

use super::backoff::Backoff;
use super::exposure::Exposures;
use super::local::LocalContext;
use super::sleep::{Need, PollSet};
use super::wire::{self, EARLY_COST, Header, flag, kind};
use super::{Access, Completion, Filter, Kind, Operation, Outcome, PeerContext, Region, Slice};
use crate::clock::Nanos;
use crate::error::{Error, Result, error};
use crate::locks::lock;
use crate::runtime::Connection;

/// While one link is awaited, the others are polled once in this many turns.
const TURNS_PER_ROUND: u32 = 16;

/// An operation to transmit, whose arguments have been checked.
pub struct Order<'a> {
    kind: Kind,
    header: Header,
    length: usize,
    slices: &'a [Slice<'a>],
    body: [&'a [u8]; 2],
    holder: Holder,
}

impl<'a> Order<'a> {
    pub fn new(kind: Kind, header: Header, length: usize, slices: &'a [Slice]) -> Self {
        Self {
            kind,
            header,
            length,
            slices,
            body: [&[]; 2],
            holder: Holder::Caller,
        }
    }

    pub fn carrying(self, body: [&'a [u8]; 2]) -> Self {
        Self { body, ..self }
    }

    pub fn injected(self) -> Self {
        let holder = Holder::Injected;
        Self { holder, ..self }
    }
}

pub struct Engine {
    // First, so that the lanes stop before the operations let go of their regions.
    links: PeerLinks,
    tables: Tables,
    turns: u32,
    /// The progress thread may be asleep, having seen the context as it is now.
    pub is_watched: bool,
    /// Its holder is in a wait that has come to sleeping.
    pub holder_sleeps: bool,
    /// Since when the holder's waits have been in vain, if nothing has happened since the last.
    pub idle_since: Option<Nanos>,
    /// What its holder's waits keep from one to the next.
    pub backoff: Backoff,
    pub poll_set: PollSet,
}

impl Engine {
    pub fn new(local: Arc<LocalContext>) -> Self {
        Self {
            links: PeerLinks::default(),
            tables: Tables {
                local,
                operations: Operations::new(),
                mailbox: Mailbox::default(),
                exposures: Exposures::default(),
                for_gpu: Vec::new(),
                scratch: Vec::new(),
            },
            turns: 0,
            is_watched: false,
            holder_sleeps: false,
            idle_since: None,
            backoff: Backoff::default(),
            poll_set: PollSet::default(),
        }
    }

    pub fn operations(&mut self) -> &mut Operations {
        &mut self.tables.operations
    }

    pub fn exposures(&mut self) -> &mut Exposures {
        &mut self.tables.exposures
    }

    fn link_to(&mut self, peer: PeerContext) -> Result<usize> {
        self.links.to(peer, &self.tables.local)
    }

    /// The link, if operations can begin on it.
    fn usable_link_to(&mut self, peer: PeerContext) -> Result<usize> {
        let index = self.link_to(peer)?;
        let link = self.links[index].as_ref().map_err(Error::clone)?;
        link.ending().map_or(Ok(index), |why| Err(lost(peer, why)))
    }

    fn with_link(&mut self, index: usize, visit: impl FnOnce(&mut PeerLink, &mut Tables)) {
        if let Ok(link) = &mut self.links[index] {
            visit(link, &mut self.tables);
            link.flush(&mut self.tables);
        }
    }

    fn enqueue(&mut self, slot: Slot, index: usize) {
        let pending = &mut self.tables.operations[slot];
        (pending.link, pending.header.id) = (Some(index), pending.id.into());
        let (header, is_injected) = (pending.header, pending.holder == Holder::Injected);
        if let Ok(link) = &mut self.links[index] {
            link.session.enqueue(slot, &header);
            if is_injected || !link.session.may_batch(&header) {
                link.flush(&mut self.tables);
            }
        }
    }

    /// There is room for it.
    pub fn transmit(&mut self, to: PeerContext, order: Order) -> Result<Operation> {
        let index = self.usable_link_to(to)?;
        let (slot, operation) = self.tables.operations.open(order.kind, Stage::Queued);
        let pending = &mut self.tables.operations[slot];
        (pending.holder, pending.peer, pending.length) = (order.holder, Some(to), order.length);
        (pending.header, pending.envelope) = (order.header, order.header.envelope());
        pending
            .parts
            .extend(order.slices.iter().filter_map(Slice::part));
        match order.header.kind {
            kind::OFFER | kind::PUT_OFFER => {
                let lengths = pending.parts.iter().map(|part| part.length);
                wire::write_lengths(lengths, &mut pending.body);
            }
            _ => (order.body.iter()).for_each(|bytes| pending.body.extend_from_slice(bytes)),
        }
        let body = match order.header.kind {
            kind::MESSAGE | kind::PUT => order.length,
            _ => pending.body.len(),
        };
        pending.header.body = (body as u32).into();
        self.enqueue(slot, index);
        self.idle_since = None;
        // Else a caller that never waits would learn of no answer and no refund.
        self.turns = self.turns.wrapping_add(1);
        if self.turns.is_multiple_of(4 * TURNS_PER_ROUND) {
            self.advance(None);
        }
        Ok(operation)
    }

    /// There is room for it.
    pub fn receive(&mut self, filter: Filter, into: &[Slice]) -> Result<Operation> {
        let link = filter.source.map(|peer| self.link_to(peer)).transpose()?;
        let (slot, operation) = self.tables.operations.open(Kind::Receive, Stage::Posted);
        let pending = &mut self.tables.operations[slot];
        (pending.filter, pending.link, pending.peer) = (filter, link, filter.source);
        pending.parts.extend(into.iter().filter_map(Slice::part));
        if let Some(early) = self.tables.mailbox.take_message(&filter) {
            let (header, body) = (&early.header, &early.body);
            if self.links[early.link].is_ok() {
                self.with_link(early.link, |link, tables| {
                    link.session.deliver(slot, header, body, tables)
                });
            } else {
                serve::deliver_whole(slot, early.source, header, body, &mut self.tables);
            }
            self.tables.mailbox.recycle(early);
        } else if let Some(Err(why)) = link.map(|index| &self.links[index]) {
            self.tables.fail(slot, why.clone());
        } else {
            self.tables.mailbox.posted.push_back(slot);
        }
        Ok(operation)
    }

    pub fn cancel(&mut self, operation: Operation) -> Result<()> {
        let slot = self.tables.operations.held(operation)?;
        let pending = &mut self.tables.operations[slot];
        match (pending.stage, pending.link) {
            (Stage::Posted, _) => self.tables.mailbox.posted.retain(|&other| other != slot),
            (Stage::Queued, Some(index)) => {
                self.with_link(index, |link, _| link.session.dequeue(slot));
            }
            (Stage::Started, Some(index)) if pending.header.kind == kind::OFFER => {
                if pending.awaits_answer && !std::mem::replace(&mut pending.is_withdrawn, true) {
                    let withdrawal = Header::new(kind::WITHDRAW, pending.id);
                    self.with_link(index, |link, _| link.session.outbox.push(withdrawal, &[]));
                }
                return Ok(());
            }
            _ => return Ok(()),
        }
        self.tables.operations.finish_as(slot, Outcome::Cancelled);
        Ok(())
    }

    /// An offer stays, for its sender to withdraw.
    pub fn discard_early(&mut self, is_unwanted: impl Fn(u64) -> bool) {
        let fits = |Early { header, .. }: &Early| {
            header.kind == kind::MESSAGE && header.envelope().tag.is_some_and(&is_unwanted)
        };
        while let Some(early) = self.tables.mailbox.take_early(fits) {
            self.with_link(early.link, |link, _| link.session.free(early.header.cost()));
        }
    }

    /// For when its holder has gone.
    pub fn abandon(&mut self) {
        let operations = &mut self.tables.operations;
        for slot in operations.slots() {
            operations.detach_slot(slot);
        }
        for slot in self.tables.mailbox.posted.drain(..) {
            operations.finish_as(slot, Outcome::Cancelled);
        }
    }

    pub fn take_completion(&mut self) -> Option<Completion> {
        let (completion, link) = self.tables.operations.take_oldest()?;
        if let Some(index) = link {
            self.with_link(index, |link, _| link.session.free(EARLY_COST));
        }
        Some(completion)
    }

    /// Does what can be done now, and returns whether there was anything.
    pub fn advance(&mut self, awaited: Option<Operation>) -> bool {
        let mut worked = self.tables.local.bell.take_news() && self.take_news();
        let operations = &self.tables.operations;
        let awaited = awaited.and_then(|operation| operations.held(operation).ok());
        self.turns = self.turns.wrapping_add(1);
        match awaited.and_then(|slot| operations[slot].link) {
            Some(index) if !self.turns.is_multiple_of(TURNS_PER_ROUND) => {
                worked |= self.advance_link(index, awaited);
            }
            _ => {
                let mut place = 0;
                while let Some(index) = self.links.nth_living(place) {
                    worked |= self.advance_link(index, awaited);
                    // If it has failed, the next has taken its place.
                    place += usize::from(self.links[index].is_ok());
                }
            }
        }
        for slot in std::mem::take(&mut self.tables.for_gpu) {
            if let Err(why) = self.copy_to_gpu(slot) {
                self.tables.fail(slot, why);
            }
            worked = true;
        }
        if worked {
            self.idle_since = None;
        }
        worked
    }

    #[inline]
    fn advance_link(&mut self, index: usize, awaited: Option<Slot>) -> bool {
        let Ok(link) = &mut self.links[index] else {
            return false;
        };
        let peer = link.session.peer;
        link.advance(&mut self.tables, awaited)
            .unwrap_or_else(|why| {
                self.fail_link(index, lost(peer, &why));
                true
            })
    }

    /// Returns whether a peer has connected.
    fn take_news(&mut self) -> bool {
        let arrivals = std::mem::take(&mut *lock(&self.tables.local.arrivals));
        let any = !arrivals.is_empty();
        for arrival in arrivals {
            match self.link_to(arrival.from) {
                Ok(index) => self.with_link(index, |link, tables| {
                    link.attach(arrival.pipe, arrival.is_bulk, &tables.local)
                }),
                Err(why) => why.report(),
            }
        }
        self.links.sweep();
        any
    }

    /// Only a NIC can write there, so the receive becomes a get from this very context.
    fn copy_to_gpu(&mut self, slot: Slot) -> Result<()> {
        let LocalContext {
            endpoint, context, ..
        } = &*self.tables.local;
        let own = lock(&endpoint.table)
            .insert(&endpoint.address)
            .context(*context);
        let index = self.usable_link_to(own)?;
        let secret = u64::from_ne_bytes(crate::random::bytes()?);
        let pending = &mut self.tables.operations[slot];
        let copy = Region::holding(&pending.body)?;
        pending.parts = bulk::align(pending.parts.drain(..), &[copy.len()]);
        pending.header = Header::new(kind::GET_PULL, 0);
        (pending.header.flags, pending.header.label) = (flag::OWN, secret.into());
        self.tables.exposures.insert(secret, copy, Access::Read);
        self.enqueue(slot, index);
        Ok(())
    }

    /// Stops a link's lanes, and then fails all that needed it.
    fn fail_link(&mut self, index: usize, why: Error) {
        self.links.fail(index, why.clone());
        let tables = &mut self.tables;
        let Mailbox { posted, early, .. } = &mut tables.mailbox;
        early.retain(|early| early.link != index || early.header.kind == kind::MESSAGE);
        posted.retain(|&slot| tables.operations[slot].link != Some(index));
        for slot in tables.operations.slots() {
            let pending = &tables.operations[slot];
            let why = match (pending.stage, pending.kind) {
                _ if pending.link != Some(index) => continue,
                (Stage::Free | Stage::Finished, _) => continue,
                (Stage::Started, Kind::Atomic) => {
                    error!(
                        Remote,
                        "an atomic was carried out once or not at all: {why}"
                    )
                }
                _ => why.clone(),
            };
            tables.fail(slot, why);
        }
    }

    pub fn connections(&self, peer: PeerContext) -> impl Iterator<Item = &Connection> {
        let link = self
            .links
            .find(peer)
            .and_then(|index| self.links[index].as_ref().ok());
        let pipes = link.into_iter().flat_map(|link| link.pipes());
        pipes.map(|pipe| &pipe.connection)
    }

    pub fn watch(&self, poll_set: &mut PollSet) {
        self.links.living().for_each(|link| link.watch(poll_set));
        if !self.tables.for_gpu.is_empty() {
            poll_set.need(Need::Polling);
        }
    }

    pub fn is_receiving_bulk(&self) -> bool {
        self.links
            .living()
            .any(|link| link.session.bulk_in.is_flying())
    }

    pub fn owes_delivery(&self) -> bool {
        let mut links = self.links.living();
        links.any(|link| link.ending().is_none() && link.session.owes_delivery())
    }

    /// Closes its connections and lets go of all regions.
    pub fn close(&mut self) {
        lock(&self.tables.local.arrivals).clear();
        *self = Self::new(self.tables.local.clone());
    }
}

#[cold]
fn lost(peer: PeerContext, why: &Error) -> Error {
    error!(Remote, "{peer} is lost: {why}")
}

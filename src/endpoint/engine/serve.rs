//! What a context does with a peer's frames. All that they say is checked here.

use super::atomics;
use super::bulk::{Extent, Purpose, align};
use super::mailbox::Early;
use super::operations::{Slot, Stage};
use super::session::{Pull, Session};
use super::tables::Tables;
use crate::endpoint::region::Part;
use crate::endpoint::wire::{
    self, EARLY_COST, Header, Refusal, SLOT_BYTES, WINDOW, flag, kind, violation,
};
use crate::endpoint::{
    Access, Atomic, Completion, EARLY_BYTES, Kind, MAX_ATOMIC_BYTES, MAX_INJECT, MAX_PARTS,
    MAX_PENDING, Outcome, PeerContext,
};
use crate::error::{Result, error};

/// More frames or runs of extents than can wait for a peer that keeps to its limits.
const MAX_BACKLOG: usize = 2 * MAX_PENDING + 4 * WINDOW;

type Served<T> = std::result::Result<T, Refusal>;

impl Session {
    pub fn on_frames(&mut self, mut bytes: &[u8], tables: &mut Tables) -> Result<()> {
        while !bytes.is_empty() {
            let (header, body) = wire::split_frame(&mut bytes)?;
            self.held += header.cost();
            if self.held > EARLY_BYTES {
                return Err(violation("more early messages than it has room for"));
            }
            self.on_frame(header, body, tables)?;
        }
        self.free(0);
        let extents = self.bulk_in.backlog() + self.bulk_out.backlog();
        let backlog = (self.outbox.backlog().max(self.pulls.len())).max(extents / (2 * MAX_PARTS));
        if backlog > MAX_BACKLOG {
            return Err(violation("more operations than its window"));
        }
        Ok(())
    }

    fn on_frame(&mut self, header: &Header, body: &[u8], tables: &mut Tables) -> Result<()> {
        match header.kind {
            kind::WELCOME => self.is_welcome = true,
            kind::DIAL => self.is_asked_for_bulk = true,
            kind::REFUND => {
                let left = self.spent.checked_sub(header.length.get() as usize);
                self.spent = left.ok_or_else(|| violation("a refund of more than was spent"))?;
            }
            kind::MESSAGE | kind::OFFER => self.on_message(header, body, tables)?,
            kind::WITHDRAW => self.on_withdraw(header, tables),
            kind::PUT => self.on_put(header, body, tables),
            kind::PUT_OFFER => self.on_put_offer(header, body, tables)?,
            kind::GET => self.answer(header, tables, read),
            kind::GET_PULL => self.on_get_pull(header, body, tables)?,
            kind::ATOMIC => {
                self.answer(header, tables, |header, tables| apply(header, body, tables))
            }
            kind::PULL => self.on_pull(header, body, tables)?,
            kind::DONE => self.on_done(header, body, tables)?,
            _ => return Err(violation("a frame of an unknown kind")),
        }
        Ok(())
    }

    /// Refunds go in batches, unless the peer may be waiting for one.
    pub fn free(&mut self, cost: usize) {
        self.freed += cost;
        if self.freed >= EARLY_BYTES / 4 || self.freed > 0 && self.held + SLOT_BYTES > EARLY_BYTES {
            let mut refund = Header::new(kind::REFUND, 0);
            refund.length = (self.freed as u64).into();
            self.outbox.push(refund, &[]);
            self.held -= std::mem::take(&mut self.freed);
        }
    }

    fn on_message(&mut self, header: &Header, body: &[u8], tables: &mut Tables) -> Result<()> {
        if header.kind == kind::OFFER {
            wire::read_lengths(body, MAX_PARTS)?;
        }
        match (tables.mailbox).take_receive(&tables.operations, self.peer, header) {
            Some(slot) => self.deliver(slot, header, body, tables),
            None => tables.mailbox.hold(self.link, self.peer, header, body),
        }
        Ok(())
    }

    /// Gives a receive its message or offer.
    pub fn deliver(&mut self, slot: Slot, header: &Header, body: &[u8], tables: &mut Tables) {
        self.free(header.cost());
        if header.kind == kind::MESSAGE {
            return deliver_whole(slot, self.peer, header, body, tables);
        }
        // They were checked when they came.
        let lengths = wire::read_lengths(body, MAX_PARTS).unwrap_or_default();
        open_envelope(slot, self.peer, header, lengths.iter().sum(), tables);
        let pending = &mut tables.operations[slot];
        let extents = align(pending.parts.drain(..), &lengths);
        if extents.is_empty() {
            self.outbox.push(Header::done(header.id.get(), Ok(())), &[]);
            return tables.finish(slot);
        }
        (pending.link, pending.awaits_bulk) = (Some(self.link), true);
        self.pulls.push_back(Pull {
            header: Header::new(kind::PULL, header.id.get()),
            extents,
            purpose: Purpose::Own(slot),
        });
    }

    /// If a receive has taken the offer, the pull is its answer.
    fn on_withdraw(&mut self, header: &Header, tables: &mut Tables) {
        let is_offer = |early: &Early| {
            (early.link, early.header.kind, early.header.id) == (self.link, kind::OFFER, header.id)
        };
        if let Some(offer) = tables.mailbox.take_early(is_offer) {
            self.free(offer.header.cost());
            let answer = Header::done(header.id.get(), Err(Refusal::Withdrawn));
            self.outbox.push(answer, &[]);
        }
    }

    fn on_put(&mut self, header: &Header, body: &[u8], tables: &mut Tables) {
        let target = open_on_host(header, body.len() as u64, Access::Write, tables);
        let outcome = target.map(|target| Part::scatter(&[target], body));
        let data = header.envelope().data;
        self.end_put(header.id.get(), body.len(), data, outcome, tables);
    }

    fn on_put_offer(&mut self, header: &Header, body: &[u8], tables: &mut Tables) -> Result<()> {
        let lengths = wire::read_lengths(body, MAX_PARTS)?;
        let (id, length, data) = (
            header.id.get(),
            lengths.iter().sum(),
            header.envelope().data,
        );
        match open(header, length as u64, Access::Write, tables) {
            Ok(target) => self.pulls.push_back(Pull {
                header: Header::new(kind::PULL, id),
                extents: align([target], &lengths),
                purpose: Purpose::PeersPut { id, length, data },
            }),
            Err(refusal) => self.end_put(id, length, data, Err(refusal), tables),
        }
        Ok(())
    }

    pub fn end_put(
        &mut self,
        id: u64,
        length: usize,
        data: Option<u64>,
        outcome: Served<()>,
        tables: &mut Tables,
    ) {
        self.outbox.push(Header::done(id, outcome), &[]);
        tables.served(outcome.is_ok());
        match (data, outcome) {
            (None, _) => {}
            (Some(_), Err(_)) => self.free(EARLY_COST),
            (Some(_), Ok(())) => {
                let completion = Completion {
                    operation: None,
                    kind: Kind::PutArrived,
                    outcome: Outcome::Done,
                    length,
                    peer: Some(self.peer),
                    tag: None,
                    data,
                };
                tables.operations.notify(completion, Some(self.link));
            }
        }
    }

    fn on_get_pull(&mut self, header: &Header, body: &[u8], tables: &mut Tables) -> Result<()> {
        let lengths = wire::read_lengths(body, MAX_PARTS)?;
        let length: usize = lengths.iter().sum();
        let outcome = open(header, length as u64, Access::Read, tables).map(|source| {
            let extents = align([source], &lengths).into_iter().map(Extent::Bytes);
            let purpose = match header.has(flag::OWN) {
                true => Purpose::Nothing,
                false => Purpose::PeersGet,
            };
            self.bulk_out.queue(extents, purpose);
        });
        if outcome.is_err() {
            let extents = lengths.into_iter().map(Extent::Missing);
            self.bulk_out.queue(extents, Purpose::Nothing);
            tables.served(false);
        }
        self.outbox
            .push(Header::done(header.id.get(), outcome), &[]);
        Ok(())
    }

    /// `serve` leaves the body of the answer in the scratch space.
    fn answer(
        &mut self,
        header: &Header,
        tables: &mut Tables,
        serve: impl FnOnce(&Header, &mut Tables) -> Served<()>,
    ) {
        tables.scratch.clear();
        let outcome = serve(header, tables);
        let answer = Header::done(header.id.get(), outcome);
        self.outbox.push(answer, &tables.scratch);
        tables.served(outcome.is_ok());
    }
}

/// Gives a receive a message that came in its frame, even from a peer that has since gone.
pub fn deliver_whole(
    slot: Slot,
    source: PeerContext,
    header: &Header,
    body: &[u8],
    tables: &mut Tables,
) {
    open_envelope(slot, source, header, body.len(), tables);
    let pending = &mut tables.operations[slot];
    if !body.is_empty() && pending.parts.iter().any(Part::is_on_gpu) {
        pending.body.extend_from_slice(body);
        pending.link = None;
        return tables.for_gpu.push(slot);
    }
    Part::scatter(&pending.parts, body);
    tables.finish(slot);
}

fn open_envelope(
    slot: Slot,
    source: PeerContext,
    header: &Header,
    length: usize,
    tables: &mut Tables,
) {
    let pending = &mut tables.operations[slot];
    (pending.stage, pending.peer) = (Stage::Started, Some(source));
    (pending.envelope, pending.length) = (header.envelope(), length);
    let room: usize = pending.parts.iter().map(|part| part.length).sum();
    if length > room {
        pending.outcome = Outcome::Failed(error!(
            InvalidUsage,
            "a message of {length} bytes from {source} was cut to its receive of {room}"
        ));
    }
}

fn open(header: &Header, length: u64, needed: Access, tables: &Tables) -> Served<Part> {
    (tables.exposures).open(header.label.get(), header.offset.get(), length, needed)
}

fn open_on_host(header: &Header, length: u64, needed: Access, tables: &Tables) -> Served<Part> {
    let part = open(header, length, needed, tables)?;
    Some(part)
        .filter(|part| !part.is_on_gpu())
        .ok_or(Refusal::OnGpu)
}

fn read(header: &Header, tables: &mut Tables) -> Served<()> {
    let source = open_on_host(header, header.length.get(), Access::Read, tables)?;
    if source.length > MAX_INJECT {
        return Err(Refusal::Unsupported);
    }
    tables.scratch.resize(source.length, 0);
    Part::gather(&[source], &mut tables.scratch);
    Ok(())
}

fn apply(header: &Header, body: &[u8], tables: &mut Tables) -> Served<()> {
    let atomic = Atomic::from_code(header.code)
        .filter(|_| header.length.get() <= MAX_ATOMIC_BYTES as u64)
        .ok_or(Refusal::Unsupported)?;
    let needed = match (atomic, header.has(flag::FETCH)) {
        (Atomic::Read, _) => Access::Read,
        (_, true) => Access::ReadWrite,
        (_, false) => Access::Write,
    };
    let target = open(header, header.length.get(), needed, tables)?;
    atomics::execute(atomic, header.value, &target, body, &mut tables.scratch)?;
    if !header.has(flag::FETCH) {
        tables.scratch.clear();
    }
    Ok(())
}

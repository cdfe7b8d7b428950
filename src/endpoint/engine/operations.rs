//! A context's operations from their beginning until their completions are taken.

use std::collections::VecDeque;
use std::ops::{Index, IndexMut};

use crate::endpoint::region::Part;
use crate::endpoint::serial::next_serial;
use crate::endpoint::wire::{Header, violation};
use crate::endpoint::{
    Completion, Counter, Counts, Envelope, Filter, Kind, MAX_PENDING, Operation, Outcome,
    PeerContext,
};
use crate::error::{Error, ErrorKind, Result, error};

/// A place in the table.
pub type Slot = usize;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stage {
    Free,
    /// A receive that no message has matched.
    Posted,
    /// In its link's queue.
    Queued,
    Started,
    Finished,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Holder {
    Caller,
    Detached,
    /// It never had a handle.
    Injected,
}

pub struct Pending {
    /// A serial number above the slot.
    pub id: u64,
    pub stage: Stage,
    pub holder: Holder,
    pub kind: Kind,
    pub link: Option<usize>,
    pub peer: Option<PeerContext>,
    pub filter: Filter,
    pub envelope: Envelope,
    pub length: usize,
    /// The frame that starts it. The lists keep their room from one use of the slot to the next.
    pub header: Header,
    pub body: Vec<u8>,
    pub parts: Vec<Part>,
    pub awaits_answer: bool,
    pub awaits_bulk: bool,
    /// It takes a place in its link's window.
    pub in_window: bool,
    /// An offer whose peer has been asked to give it back.
    pub is_withdrawn: bool,
    pub outcome: Outcome,
    finished_as: u64,
}

impl Pending {
    /// Both ends may find fault with a transfer, in either order. What is only known as the peer's
    /// failure gives way to a cause.
    pub fn blame(&mut self, why: Error) {
        if !matches!(&self.outcome, Outcome::Failed(known) if known.kind() != ErrorKind::Remote) {
            self.outcome = Outcome::Failed(why);
        }
    }
}

/// A completion that holds no slot.
struct Notice {
    finished_as: u64,
    completion: Completion,
    /// The link whose room for early messages it takes.
    link: Option<usize>,
}

pub struct Operations {
    serial: u32,
    table: Vec<Pending>,
    free: Vec<Slot>,
    finished: VecDeque<Slot>,
    notices: VecDeque<Notice>,
    /// Orders the completions of both queues.
    finishes: u64,
    counts: [Counts; 3],
}

impl Operations {
    pub fn new() -> Self {
        Self {
            serial: next_serial(),
            table: Vec::new(),
            free: Vec::new(),
            finished: VecDeque::new(),
            notices: VecDeque::new(),
            finishes: 0,
            counts: Default::default(),
        }
    }

    pub fn has_room(&self) -> bool {
        !self.free.is_empty() || self.table.len() < MAX_PENDING
    }

    /// Whether any will free its slot without being waited for.
    pub fn has_detached(&self) -> bool {
        self.table.iter().any(|one| one.holder != Holder::Caller)
    }

    /// There is room.
    pub fn open(&mut self, kind: Kind, stage: Stage) -> (Slot, Operation) {
        let slot = self.free.pop().unwrap_or(self.table.len());
        let (id, body, parts) = match self.table.get_mut(slot) {
            Some(old) => (
                old.id.wrapping_add(MAX_PENDING as u64),
                std::mem::take(&mut old.body),
                std::mem::take(&mut old.parts),
            ),
            None => (slot as u64, Vec::new(), Vec::new()),
        };
        let pending = Pending {
            id,
            stage,
            holder: Holder::Caller,
            kind,
            link: None,
            peer: None,
            filter: Filter::PLAIN,
            envelope: Envelope::PLAIN,
            length: 0,
            header: Header::new(0, id),
            body,
            parts,
            awaits_answer: false,
            awaits_bulk: false,
            in_window: false,
            is_withdrawn: false,
            outcome: Outcome::Done,
            finished_as: 0,
        };
        match self.table.get_mut(slot) {
            Some(old) => *old = pending,
            None => self.table.push(pending),
        }
        let context = self.serial;
        (slot, Operation { context, id })
    }

    pub fn slots(&self) -> std::ops::Range<Slot> {
        0..self.table.len()
    }

    fn find(&self, id: u64, fits: impl FnOnce(&Pending) -> bool) -> Option<Slot> {
        let slot = id as usize % MAX_PENDING;
        let pending = self.table.get(slot)?;
        (pending.id == id && pending.stage != Stage::Free && fits(pending)).then_some(slot)
    }

    pub fn held(&self, operation: Operation) -> Result<Slot> {
        let is_held = |one: &Pending| one.holder == Holder::Caller;
        let slot = self.find(operation.id, is_held);
        slot.filter(|_| operation.context == self.serial)
            .ok_or_else(|| {
                error!(
                    InvalidArgument,
                    "the operation is another context's, or has been waited for or detached"
                )
            })
    }

    /// The operation that a frame from this link answers.
    pub fn answered(&self, id: u64, link: usize) -> Result<Slot> {
        self.find(id, |one| one.awaits_answer && one.link == Some(link))
            .ok_or_else(|| violation("an answer that nothing awaits"))
    }

    pub fn counts(&mut self, counter: Counter) -> &mut Counts {
        &mut self.counts[counter as usize]
    }

    pub fn count(&mut self, counter: Counter, succeeded: bool) {
        let Counts { successes, errors } = self.counts(counter);
        let count = if succeeded { successes } else { errors };
        *count = count.wrapping_add(1);
    }

    pub fn finish_as(&mut self, slot: Slot, outcome: Outcome) {
        self.table[slot].outcome = outcome;
        self.finish(slot);
    }

    /// Nothing touches its memory any more.
    pub fn finish(&mut self, slot: Slot) {
        self.finishes += 1;
        let pending = &mut self.table[slot];
        pending.parts.clear();
        pending.body.clear();
        (pending.awaits_answer, pending.awaits_bulk) = (false, false);
        (pending.stage, pending.finished_as) = (Stage::Finished, self.finishes);
        let counter = match pending.kind {
            Kind::Receive => Counter::Receive,
            _ => Counter::Transmit,
        };
        let (holder, succeeded) = (pending.holder, matches!(pending.outcome, Outcome::Done));
        self.count(counter, succeeded);
        match holder {
            Holder::Caller => self.finished.push_back(slot),
            _ => self.release_unheld(slot),
        }
    }

    fn release(&mut self, slot: Slot) -> Completion {
        self.free.push(slot);
        let pending = &mut self.table[slot];
        pending.stage = Stage::Free;
        let operation = Operation {
            context: self.serial,
            id: pending.id,
        };
        Completion {
            operation: (pending.holder != Holder::Injected).then_some(operation),
            kind: pending.kind,
            outcome: std::mem::replace(&mut pending.outcome, Outcome::Done),
            length: pending.length,
            peer: pending.peer,
            tag: pending.envelope.tag,
            data: pending.envelope.data,
        }
    }

    /// Failures that nobody takes are only counted once there are many.
    fn release_unheld(&mut self, slot: Slot) {
        let completion = self.release(slot);
        if matches!(completion.outcome, Outcome::Failed(_)) && self.notices.len() < MAX_PENDING {
            self.notify(completion, None);
        }
    }

    pub fn notify(&mut self, completion: Completion, link: Option<usize>) {
        self.finishes += 1;
        self.notices.push_back(Notice {
            finished_as: self.finishes,
            completion,
            link,
        });
    }

    fn unlist(&mut self, slot: Slot) {
        if let Some(place) = self.finished.iter().position(|&other| other == slot) {
            self.finished.remove(place);
        }
    }

    pub fn take(&mut self, operation: Operation) -> Result<Option<Completion>> {
        let slot = self.held(operation)?;
        Ok((self.table[slot].stage == Stage::Finished).then(|| {
            self.unlist(slot);
            self.release(slot)
        }))
    }

    /// With the link whose room it frees, if any.
    pub fn take_oldest(&mut self) -> Option<(Completion, Option<usize>)> {
        let finished = self.finished.front();
        let first = finished.map_or(u64::MAX, |&slot| self.table[slot].finished_as);
        match self
            .notices
            .pop_front_if(|notice| notice.finished_as < first)
        {
            Some(notice) => Some((notice.completion, notice.link)),
            None => (self.finished.pop_front()).map(|slot| (self.release(slot), None)),
        }
    }

    pub fn is_reusable(&self, operation: Operation) -> Result<bool> {
        let pending = &self.table[self.held(operation)?];
        Ok(pending.parts.is_empty() && !pending.awaits_bulk)
    }

    pub fn detach(&mut self, operation: Operation) -> Result<()> {
        self.held(operation).map(|slot| self.detach_slot(slot))
    }

    pub fn detach_slot(&mut self, slot: Slot) {
        let pending = &mut self.table[slot];
        if pending.holder == Holder::Caller {
            pending.holder = Holder::Detached;
            if pending.stage == Stage::Finished {
                self.unlist(slot);
                self.release_unheld(slot);
            }
        }
    }
}

impl Index<Slot> for Operations {
    type Output = Pending;

    fn index(&self, slot: Slot) -> &Pending {
        &self.table[slot]
    }
}

impl IndexMut<Slot> for Operations {
    fn index_mut(&mut self, slot: Slot) -> &mut Pending {
        &mut self.table[slot]
    }
}

//! Carries out a schedule, one step at a time, and can stop and go on at any wait.

use std::ops::Range;
use std::time::Duration;

use super::messenger::Messenger;
use super::schedule::{Algorithm, Merge, Part, Schedule, Step};
use super::wire::{self, Call, disagreement};
use crate::endpoint::{Completion, Envelope, Filter, MAX_INJECT, Operation, Outcome, Region};
use crate::error::{Error, Result, error};

/// A long vector is reduced in segments, which bounds the buffers and keeps them in the cache.
/// Segments grow with the group, so that each member's share stays worth sending.
const SEGMENT_BYTES_PER_MEMBER: usize = 512 << 10;
const SEGMENT_BYTES: Range<usize> = 1 << 20..256 << 20;

/// The caller's values, as bytes, and how two runs of them are combined into the first.
pub struct Vector<'a> {
    pub bytes: &'a mut [u8],
    pub combine: &'a mut dyn FnMut(&mut [u8], &[u8]),
}

/// Transfers use only these, so they may outlast the call that started them.
#[derive(Default)]
pub struct Buffers(Option<[Region; 2]>);

impl Buffers {
    fn reserve(&mut self, bytes: usize) -> Result<()> {
        if self.0.as_ref().is_none_or(|[own, _]| own.len() < bytes) {
            let bytes = bytes.next_power_of_two().max(4096);
            self.0 = Some([Region::new(bytes)?, Region::new(bytes)?]);
        }
        Ok(())
    }

    /// This member's segment, and what has come from a partner.
    fn regions(&mut self) -> &mut [Region; 2] {
        self.0.as_mut().expect("reserved when the collective began")
    }

    fn bytes(&mut self) -> Result<[&mut [u8]; 2]> {
        match self.regions().each_mut().map(Region::get_mut) {
            [Some(own), Some(incoming)] => Ok([own, incoming]),
            _ => Err(error!(Internal, "a finished transfer holds its buffer")),
        }
    }
}

pub type Attempt<T> = std::result::Result<T, StepError>;

pub enum StepError {
    /// A transfer with this rank failed.
    Lost(usize, Error),
    Other(Error),
}

impl From<Error> for StepError {
    fn from(error: Error) -> Self {
        Self::Other(error)
    }
}

/// A collective that has begun on this rank.
pub struct Collective {
    pub call: Call,
    stamp: u64,
    element_bytes: usize,
    segment_bytes: usize,
    /// Where in the vector the current segment starts.
    offset: usize,
    schedule: Schedule,
    /// Of the next step to start. Before step 0, the segment is copied in.
    index: usize,
    /// The step that has started and has not been merged.
    step: Option<Step>,
    sending: Option<Operation>,
    receiving: Option<Operation>,
    /// Stays set if the user's function panics, which leaves the segment half combined.
    is_combining: bool,
}

/// What a step needs of the group.
pub struct StepContext<'a> {
    pub messenger: &'a mut Messenger,
    pub group: super::Group,
    pub ranks: &'a [usize],
    pub buffers: &'a mut Buffers,
}

impl Collective {
    pub fn new(call: Call, sequence: u64, members: usize, me: usize) -> Self {
        let element_bytes = match call {
            Call::Allreduce { element_bytes, .. } => element_bytes,
            _ => 1,
        };
        let most = members * SEGMENT_BYTES_PER_MEMBER;
        let most = most.clamp(SEGMENT_BYTES.start, SEGMENT_BYTES.end);
        Self {
            call,
            stamp: call.stamp(sequence),
            element_bytes,
            segment_bytes: most - most % element_bytes,
            offset: 0,
            schedule: Schedule {
                algorithm: Algorithm::Dissemination,
                members,
                me,
                elements: 0,
            },
            index: 0,
            step: None,
            sending: None,
            receiving: None,
            is_combining: false,
        }
    }

    /// Gives up the transfers that are under way.
    pub fn abandon(self, messenger: &mut Messenger) {
        let operations = [self.sending, self.receiving].into_iter().flatten();
        operations.for_each(|operation| messenger.give_up(operation));
    }

    pub fn run(
        &mut self,
        on: &mut StepContext,
        vector: &mut Vector,
        patience: &mut dyn FnMut() -> Duration,
    ) -> Attempt<bool> {
        if self.is_combining {
            let rank = on.messenger.rank;
            return Err(error!(InvalidUsage, "rank {rank}'s reducing function panicked").into());
        }
        loop {
            if !self.finish_step(on, vector, patience)? {
                return Ok(false);
            }
            let segment = self.offset..vector.bytes.len().min(self.offset + self.segment_bytes);
            if self.index == 0 {
                self.load(on.buffers, &vector.bytes[segment.clone()])?;
            }
            if let Some(step) = self.schedule.step(self.index) {
                self.index += 1;
                self.start_step(on, step)?;
                continue;
            }
            if !segment.is_empty() {
                let [own, _] = on.buffers.bytes()?;
                vector.bytes[segment.clone()].copy_from_slice(&own[..segment.len()]);
            }
            (self.offset, self.index) = (segment.end, 0);
            if self.offset == vector.bytes.len() {
                return Ok(true);
            }
        }
    }

    fn load(&mut self, buffers: &mut Buffers, segment: &[u8]) -> Result<()> {
        buffers.reserve(segment.len())?;
        if let Call::Allreduce { reduction, .. } = self.call {
            let [own, _] = buffers.bytes()?;
            own[..segment.len()].copy_from_slice(segment);
            let schedule = &mut self.schedule;
            schedule.elements = segment.len() / self.element_bytes;
            schedule.algorithm =
                Algorithm::for_allreduce(schedule.members, segment.len(), reduction.is_some());
        }
        Ok(())
    }

    fn bytes_of(&self, part: &Part) -> Range<usize> {
        part.range.start * self.element_bytes..part.range.end * self.element_bytes
    }

    fn start_step(&mut self, on: &mut StepContext, step: Step) -> Attempt<()> {
        let StepContext {
            messenger, buffers, ..
        } = on;
        let tag = wire::tag(messenger.salt, on.group);
        if let Some(part) = &step.send {
            let (rank, range) = (on.ranks[part.member], self.bytes_of(part));
            let (to, envelope) = (
                messenger.peers[rank],
                Envelope::tagged(tag).with_data(self.stamp),
            );
            let sent = if range.is_empty() {
                messenger.context.inject(to, envelope, &[]).map(|()| None)
            } else if range.len() <= MAX_INJECT {
                let [own, _] = buffers.bytes()?;
                messenger
                    .context
                    .inject(to, envelope, &own[range])
                    .map(|_| None)
            } else {
                let [own, _] = buffers.regions();
                let sending = messenger.context.send(to, envelope, &[own.slice(range)]);
                sending.map(Some)
            };
            self.sending = sent.map_err(|cause| StepError::Lost(rank, cause))?;
        }
        if let Some((part, merge)) = &step.receive {
            let (rank, range) = (on.ranks[part.member], self.bytes_of(part));
            let filter = Filter::tagged(tag).sent_by(messenger.peers[rank]);
            let [own, incoming] = buffers.regions();
            let into = match merge {
                Merge::Replace => own.slice(range),
                _ => incoming.slice(0..range.len()),
            };
            let receiving = messenger.context.receive(filter, &[into]);
            self.receiving = Some(receiving.map_err(|cause| StepError::Lost(rank, cause))?);
        }
        self.step = Some(step);
        Ok(())
    }

    /// Whether no step is under way any more.
    fn finish_step(
        &mut self,
        on: &mut StepContext,
        vector: &mut Vector,
        patience: &mut dyn FnMut() -> Duration,
    ) -> Attempt<bool> {
        let Some(step) = self.step.clone() else {
            return Ok(true);
        };
        if let (Some(operation), Some((part, _))) = (self.receiving, &step.receive) {
            let Some(completion) = on.messenger.context.wait(operation, Some(patience()))? else {
                return Ok(false);
            };
            self.receiving = None;
            self.check(on, part, completion)?;
        }
        if let (Some(operation), Some(part)) = (self.sending, &step.send) {
            let Some(completion) = on.messenger.context.wait(operation, Some(patience()))? else {
                return Ok(false);
            };
            self.sending = None;
            let rank = on.ranks[part.member];
            (completion.into_result()).map_err(|cause| StepError::Lost(rank, cause))?;
        }
        if let Some((part, merge @ (Merge::Before | Merge::After))) = &step.receive {
            let range = self.bytes_of(part);
            let [own, incoming] = on.buffers.bytes()?;
            let (incoming, own) = (&mut incoming[..range.len()], &mut own[range]);
            self.is_combining = true;
            if *merge == Merge::Before {
                (vector.combine)(incoming, own);
                own.copy_from_slice(incoming);
            } else {
                (vector.combine)(own, incoming);
            }
            self.is_combining = false;
        }
        self.step = None;
        Ok(true)
    }

    fn check(&self, on: &StepContext, part: &Part, completion: Completion) -> Attempt<()> {
        let (group, me, rank) = (on.group, on.messenger.rank, on.ranks[part.member]);
        let is_foreign = completion.data.is_some_and(|stamp| stamp != self.stamp);
        let fits = completion.length == self.bytes_of(part).len();
        match (completion.outcome, self.call) {
            (Outcome::Done, _) if fits && !is_foreign => Ok(()),
            (Outcome::Failed(cause), _) if !is_foreign => Err(StepError::Lost(rank, cause)),
            (_, Call::Commit { .. }) => Err(disagreement(group, me, rank).into()),
            (_, call) => Err(StepError::Other(error!(
                InvalidUsage,
                "in {group}, rank {me} called {call}, but rank {rank} made another call or gave other arguments"
            ))),
        }
    }
}

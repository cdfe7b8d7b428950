//! One rank's record of a group.

use std::time::Duration;

use super::Group;
use super::collective::{Attempt, Buffers, Collective, StepContext, Vector};
use super::messenger::Messenger;
use super::schedule::neighbours;
use super::wire::Call;
use crate::error::{Error, Result, error};

pub struct Roster {
    pub group: Group,
    /// Ascending.
    pub ranks: Vec<usize>,
    /// Fixed when the commit begins.
    pub seal: Option<Seal>,
    /// Collectives that have ended here. The commit is the first.
    pub sequence: u64,
    pub pending: Option<Collective>,
    pub buffers: Buffers,
    /// The first collective that cannot end, and why. Earlier ones still may.
    first_failure: Option<(u64, Error)>,
    /// Whether this rank has told its neighbours of that.
    pub has_failed: bool,
}

#[derive(Clone, Copy)]
pub struct Seal {
    /// This rank's index in `ranks`.
    pub me: usize,
    pub membership: u64,
}

impl Roster {
    pub fn new(group: Group, ranks: Vec<usize>) -> Self {
        Self {
            group,
            ranks,
            seal: None,
            sequence: 0,
            pending: None,
            buffers: Buffers::default(),
            first_failure: None,
            has_failed: false,
        }
    }

    pub fn has(&self, rank: usize) -> bool {
        self.ranks.binary_search(&rank).is_ok()
    }

    /// The rank of the next member, unless there is no other.
    pub fn successor(&self) -> Option<usize> {
        let (me, count) = (self.seal?.me, self.ranks.len());
        (count > 1).then(|| self.ranks[(me + 1) % count])
    }

    /// The earliest failure counts, and of two for one collective the first that is known.
    pub fn fail_from(&mut self, sequence: u64, error: Error) {
        if self
            .first_failure
            .as_ref()
            .is_none_or(|(known, _)| sequence < *known)
        {
            self.first_failure = Some((sequence, error));
        }
    }

    /// Why the current collective cannot end.
    pub fn failure(&self) -> Option<&Error> {
        let (sequence, error) = self.first_failure.as_ref()?;
        (*sequence <= self.sequence).then_some(error)
    }

    /// Begins `call` or goes on with it. It stops, and says `false`, if one wait exceeds
    /// `patience`.
    pub fn advance(
        &mut self,
        messenger: &mut Messenger,
        (call, me): (Call, usize),
        vector: &mut Vector,
        patience: &mut dyn FnMut() -> Duration,
    ) -> Attempt<bool> {
        let (members, sequence) = (self.ranks.len(), self.sequence);
        let begin = || Collective::new(call, sequence, members, me);
        let collective = self.pending.get_or_insert_with(begin);
        let mut on = StepContext {
            messenger,
            group: self.group,
            ranks: &self.ranks,
            buffers: &mut self.buffers,
        };
        let is_done = members == 1 || collective.run(&mut on, vector, patience)?;
        if is_done {
            self.pending = None;
            self.sequence += 1;
        }
        Ok(is_done)
    }

    /// Tells all who might wait for this rank that its current collective will not end.
    pub fn withdraw(&mut self, messenger: &mut Messenger, error: &Error) {
        if let Some(collective) = self.pending.take() {
            collective.abandon(messenger);
        }
        self.fail_from(self.sequence, error.clone());
        self.has_failed = true;
        let Some(seal) = self.seal else { return };
        for member in neighbours(self.ranks.len(), seal.me) {
            messenger.tell_failure(self.ranks[member], self.group, self.sequence, error);
        }
    }

    /// Refuses a call that is out of turn, and changes nothing.
    pub fn admit(&self, call: Call) -> Result<Seal> {
        let group = self.group;
        if let (true, Some(error)) = (self.has_failed, self.failure()) {
            return Err(error.clone());
        }
        match (&self.pending, self.seal) {
            (Some(pending), _) if pending.call != call => Err(error!(
                InvalidUsage,
                "{group} cannot start {call}, because {} timed out and has to be called again",
                pending.call
            )),
            (_, Some(seal)) => Ok(seal),
            (_, None) => Err(error!(InvalidUsage, "{group} has not been committed")),
        }
    }
}

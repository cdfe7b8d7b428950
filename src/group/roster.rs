//! One rank's record of a group.

use super::Group;
use super::collective::{Buffers, Collective};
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
    doom: Option<(u64, Error)>,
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
            doom: None,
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
    pub fn doom(&mut self, sequence: u64, error: Error) {
        if self
            .doom
            .as_ref()
            .is_none_or(|(known, _)| sequence < *known)
        {
            self.doom = Some((sequence, error));
        }
    }

    /// Why the current collective cannot end.
    pub fn failure(&self) -> Option<&Error> {
        let (sequence, error) = self.doom.as_ref()?;
        (*sequence <= self.sequence).then_some(error)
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

pub fn disagreement(group: Group, one: usize, other: usize) -> Error {
    let (low, high) = (one.min(other), one.max(other));
    error!(
        InvalidUsage,
        "ranks {low} and {high} disagree about the members of {group}"
    )
}

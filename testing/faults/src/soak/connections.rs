//! The director's record of open connections, and its judgement of how each ends.

use std::collections::BTreeMap;
use std::fmt;

use anyhow::{Result, bail};

use super::protocol::{Carried, Id, Outcome, Spec};
use crate::{Cause, End};

/// A worker's number. A killed worker's successor takes the same.
pub type Rank = usize;

pub struct Entry {
    pub spec: Spec,
    /// Indexed by [`End`].
    pub ranks: [Rank; 2],
    /// Whether each half has been ordered, and has not yet ended.
    pub is_live: [bool; 2],
    pub halted_at: Vec<u64>,
    /// One end has gone without finishing, so the other may fail.
    may_fail: bool,
    /// A remote error that the other end has yet to explain.
    remote_error: Option<String>,
    finished_halves: u8,
    failed_to_connect: bool,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Totals {
    /// Connections that carried all their messages.
    pub finished: u64,
    /// Connections that lost an end to a kill or an early close.
    pub deserted: u64,
    /// Set-ups that a fault defeated.
    pub unconnected: u64,
    pub messages: u64,
    pub bytes: u64,
    pub fences: u64,
    pub faults: u64,
    pub kills: u64,
}

#[derive(Default)]
pub struct Connections {
    pub open: BTreeMap<Id, Entry>,
    pub totals: Totals,
}

impl Connections {
    /// The receiver has been ordered to listen.
    pub fn begin(&mut self, spec: Spec, ranks: [Rank; 2]) {
        let entry = Entry {
            spec,
            ranks,
            is_live: [false, true],
            halted_at: Vec::new(),
            may_fail: false,
            remote_error: None,
            finished_halves: 0,
            failed_to_connect: false,
        };
        self.open.insert(spec.id, entry);
    }

    /// Returns the rank of a receiver that may still be listening in vain.
    pub fn on_end(
        &mut self,
        id: Id,
        rank: Rank,
        outcome: Outcome,
        carried: Carried,
    ) -> Result<Option<Rank>> {
        self.totals.messages += carried.checked_messages;
        self.totals.bytes += carried.checked_bytes;
        self.totals.fences += carried.fences;
        let entry = self.open.get_mut(&id);
        match (outcome, entry) {
            (Outcome::Failed(failure), _) if failure.cause != Cause::RemoteError => {
                bail!("connection {id} at worker {rank}: {}", failure.text)
            }
            // The last words of a killed worker.
            (_, None) => return Ok(None),
            (Outcome::Failed(failure), Some(entry)) => entry.remote_error = Some(failure.text),
            (Outcome::Finished, Some(entry)) => entry.finished_halves += 1,
            (Outcome::ClosedEarly, Some(entry)) => entry.may_fail = true,
            (Outcome::NeverConnected(_), Some(entry)) => entry.failed_to_connect = true,
        }
        self.end_half(id, rank)
    }

    /// Returns the receivers that may still be listening in vain.
    pub fn on_kill(&mut self, rank: Rank) -> Result<Vec<(Id, Rank)>> {
        let mut affected = Vec::new();
        for (&id, entry) in &mut self.open {
            if entry.ranks.contains(&rank) {
                entry.may_fail = true;
                affected.push(id);
            }
        }
        let listeners = affected.into_iter().filter_map(|id| {
            let listener = self.end_half(id, rank).transpose()?;
            Some(listener.map(|listener| (id, listener)))
        });
        listeners.collect()
    }

    pub fn may_fail(&self, id: Id) -> bool {
        self.open.get(&id).is_none_or(|entry| entry.may_fail)
    }

    fn end_half(&mut self, id: Id, rank: Rank) -> Result<Option<Rank>> {
        let entry = self.open.get_mut(&id).expect("the caller has found it");
        entry.is_live[usize::from(entry.ranks[1] == rank)] = false;
        let receiver = End::Receiver as usize;
        if entry.is_live.contains(&true) {
            // A sender that has connected and closed still owes its receiver a connection.
            let in_vain = entry.is_live[receiver] && (entry.may_fail || entry.failed_to_connect);
            return Ok(in_vain.then_some(entry.ranks[receiver]));
        }
        match entry {
            Entry {
                finished_halves: 2, ..
            } => self.totals.finished += 1,
            Entry { may_fail: true, .. } => self.totals.deserted += 1,
            Entry {
                failed_to_connect: true,
                finished_halves: 0,
                ..
            } => self.totals.unconnected += 1,
            _ => bail!(
                "connection {id} from worker {} to {} failed though neither end left it: {}",
                entry.ranks[0],
                entry.ranks[1],
                entry
                    .remote_error
                    .as_deref()
                    .unwrap_or("it was not accepted")
            ),
        }
        self.open.remove(&id);
        Ok(None)
    }
}

impl fmt::Display for Totals {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "{} messages and {:.1} GB checked; connections: {} finished, {} deserted, {} not set up; \
             {} troubles, {} fences, {} workers killed",
            self.messages,
            self.bytes as f64 / 1e9,
            self.finished,
            self.deserted,
            self.unconnected,
            self.faults,
            self.fences,
            self.kills
        )
    }
}

//! The director's record of open connections, and its judgement of how each ends.

use std::collections::BTreeMap;
use std::fmt;

use anyhow::{Result, bail};

use super::protocol::{Carried, Id, Outcome, Terms};
use crate::{Cause, End};

/// A worker's place. A killed worker's successor takes the same.
pub type Seat = usize;

pub struct Entry {
    pub terms: Terms,
    /// Indexed by [`End`].
    pub seats: [Seat; 2],
    /// Whether each half has been ordered, and has not yet ended.
    pub is_live: [bool; 2],
    pub halted_at: Vec<u64>,
    /// One end has gone without finishing, so the other may fail.
    is_excused: bool,
    /// A remote error that the other end has yet to excuse.
    complaint: Option<String>,
    finished_halves: u8,
    failed_to_connect: bool,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Totals {
    /// Connections that carried all their messages.
    pub finished: u64,
    /// Connections that lost an end to a kill or a walk-out.
    pub deserted: u64,
    /// Set-ups that a trouble defeated.
    pub unconnected: u64,
    pub messages: u64,
    pub bytes: u64,
    pub fences: u64,
    pub troubles: u64,
    pub kills: u64,
}

#[derive(Default)]
pub struct Books {
    pub open: BTreeMap<Id, Entry>,
    pub totals: Totals,
}

impl Books {
    /// The receiver has been ordered to listen.
    pub fn begin(&mut self, terms: Terms, seats: [Seat; 2]) {
        let entry = Entry {
            terms,
            seats,
            is_live: [false, true],
            halted_at: Vec::new(),
            is_excused: false,
            complaint: None,
            finished_halves: 0,
            failed_to_connect: false,
        };
        self.open.insert(terms.id, entry);
    }

    /// Returns the seat of a receiver that may still be listening in vain.
    pub fn on_end(
        &mut self,
        id: Id,
        seat: Seat,
        outcome: Outcome,
        carried: Carried,
    ) -> Result<Option<Seat>> {
        self.totals.messages += carried.checked_messages;
        self.totals.bytes += carried.checked_bytes;
        self.totals.fences += carried.fences;
        let entry = self.open.get_mut(&id);
        match (outcome, entry) {
            (Outcome::Failed(failure), _) if failure.cause != Cause::RemoteError => {
                bail!("connection {id} at worker {seat}: {}", failure.text)
            }
            // The last words of a killed worker.
            (_, None) => return Ok(None),
            (Outcome::Failed(failure), Some(entry)) => entry.complaint = Some(failure.text),
            (Outcome::Finished, Some(entry)) => entry.finished_halves += 1,
            (Outcome::WalkedOut, Some(entry)) => entry.is_excused = true,
            (Outcome::NeverConnected(_), Some(entry)) => entry.failed_to_connect = true,
        }
        self.strike(id, seat)
    }

    /// Returns the receivers that may still be listening in vain.
    pub fn on_kill(&mut self, seat: Seat) -> Result<Vec<(Id, Seat)>> {
        let mut bereaved = Vec::new();
        for (&id, entry) in &mut self.open {
            if entry.seats.contains(&seat) {
                entry.is_excused = true;
                bereaved.push(id);
            }
        }
        let listeners = bereaved.into_iter().filter_map(|id| {
            let listener = self.strike(id, seat).transpose()?;
            Some(listener.map(|listener| (id, listener)))
        });
        listeners.collect()
    }

    pub fn is_excused(&self, id: Id) -> bool {
        self.open.get(&id).is_none_or(|entry| entry.is_excused)
    }

    fn strike(&mut self, id: Id, seat: Seat) -> Result<Option<Seat>> {
        let entry = self.open.get_mut(&id).expect("the caller has found it");
        entry.is_live[usize::from(entry.seats[1] == seat)] = false;
        let receiver = End::Receiver as usize;
        if entry.is_live.contains(&true) {
            // A sender that has connected and closed still owes its receiver a connection.
            let in_vain = entry.is_live[receiver] && (entry.is_excused || entry.failed_to_connect);
            return Ok(in_vain.then_some(entry.seats[receiver]));
        }
        match entry {
            Entry {
                finished_halves: 2, ..
            } => self.totals.finished += 1,
            Entry {
                is_excused: true, ..
            } => self.totals.deserted += 1,
            Entry {
                failed_to_connect: true,
                finished_halves: 0,
                ..
            } => self.totals.unconnected += 1,
            _ => bail!(
                "connection {id} from worker {} to {} failed though neither end left it: {}",
                entry.seats[0],
                entry.seats[1],
                entry.complaint.as_deref().unwrap_or("it was not accepted")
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
            self.troubles,
            self.fences,
            self.kills
        )
    }
}

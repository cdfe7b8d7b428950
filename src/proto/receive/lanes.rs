//! The receiver's part in each lane's life. It may ask for a fence, but the sender leads.

use super::Receiver;
use crate::clock::Nanos;
use crate::error::{Error, Result};
use crate::proto::lane_table::Phase;
use crate::proto::note::{CreditSet, LaneId, Note};
use crate::proto::retry::Repeat;
use crate::proto::transport::{Occasion, ReceiveLanes};
use crate::proto::wiring::RECEIVER;

impl<L: ReceiveLanes> Receiver<L> {
    /// A lane that is not wanted has carried nothing, and is dropped.
    pub(super) fn on_built(&mut self, id: LaneId, lane: L::Lane, now: Nanos) {
        let table = &self.common.table;
        // The sender moves on from a lane that was up only after it has our count.
        let is_successor = id.lane < self.common.lanes.count()
            && id.epoch > table.id(id.lane).epoch
            && !matches!(table[id.lane].phase(), Phase::Up | Phase::Stopping);
        if !is_successor || self.common.ended.is_some() {
            return;
        }
        // Failures of the old life must not be taken for the new one's.
        self.take_failures(now);
        self.common.stop(id.lane);
        self.common.table.begin_life(id, Phase::Probing, now);
        let arrivals = &mut self.ledger.lanes[id.lane];
        arrivals.earlier = arrivals.pieces;
        self.common.lanes.install(id, lane);
        let table = &self.common.table;
        // The first of these is all that this end may hear of the fault.
        if table.taken().shared_with(table.standbys()).len() == 1
            && table.standbys().contains(id.lane)
        {
            self.common.raise_alarm(now);
        }
    }

    pub(super) fn on_note(&mut self, note: Note, now: Nanos) {
        let phase = note.subject().and_then(|id| self.common.table.phase_of(id));
        match (note, phase) {
            (Note::Goodbye(parting), _) => {
                let error = self.common.on_goodbye(parting);
                self.end_soon(error, now);
            }
            (Note::Farewell, _) => self.common.on_farewell(),
            _ if self.common.ended.is_some() => {}
            (Note::Open(id), Some(Phase::Probing)) => self.common.open(id.lane, 0, now),
            (Note::Abandon(id), Some(Phase::Probing | Phase::Suspected)) => {
                self.common.stop(id.lane);
                self.common.table.enter(id.lane, Phase::Down, now);
            }
            (Note::Want(serial, lanes), _) => {
                let lanes = lanes.min(self.common.config.wiring.own_places());
                (self.grant).on_want(&mut self.common.share, serial, lanes, now);
                self.common.say(self.grant.note(&self.common.share));
            }
            (Note::Heeded(serial), _) if serial == self.unfit.0 => self.unfit.1 = None,
            (Note::Fence(id, _), Some(Phase::Down)) => self.say_count(id.lane),
            (Note::Fence(id, held), Some(Phase::Probing | Phase::Up | Phase::Suspected)) => {
                self.on_fence(id.lane, held, now)
            }
            _ => {}
        }
    }

    fn suspect(&mut self, lane: usize, now: Nanos) {
        if matches!(self.common.table[lane].phase(), Phase::Probing | Phase::Up) {
            self.common.table.enter(lane, Phase::Suspected, now);
        }
    }

    /// The sender's end has stopped, so one more poll finds every piece that it can have heard of.
    fn on_fence(&mut self, lane: usize, held: CreditSet, now: Nanos) {
        self.suspect(lane, now);
        self.poll();
        if self.common.ended.is_none() {
            self.credits.on_fence(lane, held);
            self.common.begin_fence(lane, now);
        }
    }

    /// Only now can no late write land, so only now may anything be sent again.
    pub(super) fn on_stopped(&mut self, id: LaneId, outcome: Result<()>, now: Nanos) {
        if self.common.on_stopped(id, outcome) {
            self.common.table.enter(id.lane, Phase::Down, now);
            let is_given_back = self.common.table.spares().contains(id.lane);
            self.common.table[id.lane].fences += u32::from(!is_given_back);
            self.credits.recover(id.lane, self.ledger.next_credit());
            self.say_count(id.lane);
        }
    }

    /// The pieces that have arrived in the lane's present life.
    fn count(&self, lane: usize) -> u64 {
        self.ledger.lanes[lane].pieces - self.ledger.lanes[lane].earlier
    }

    fn say_count(&mut self, lane: usize) {
        let note = Note::Count(self.common.table.id(lane), self.count(lane));
        self.common.say(note);
    }

    fn end_soon(&mut self, error: Error, now: Nanos) {
        self.pending_end.get_or_insert((error, now + L::PATIENCE));
    }

    fn take_failures(&mut self, now: Nanos) {
        while let Some(failure) = self.common.take_failure() {
            let matters = failure.fatal || self.common.table[failure.lane].phase() == Phase::Up;
            match self.common.unrecoverable(&failure).filter(|_| matters) {
                Some(error) => self.end_soon(error, now),
                None => self.suspect(failure.lane, now),
            }
        }
    }

    /// The lanes have been polled since `now` was read.
    pub(super) fn tend_lanes(&mut self, now: Nanos) {
        self.take_failures(now);
        match &self.pending_end {
            _ if self.common.ended.is_some() => {}
            Some((error, deadline)) if now >= *deadline => {
                self.common.break_down(error.clone());
            }
            Some(_) => self.common.wake_soon(now),
            None => self.watch(now),
        }
        if self.common.is_goodbye_due(now) {
            for lane in 0..self.common.table.known() {
                let note = Note::Final(self.common.table.id(lane), self.count(lane));
                self.common.say(note);
            }
            self.common.say_goodbye();
        }
    }

    fn review_width(&mut self, now: Nanos) {
        let common = &mut self.common;
        let pieces = self.ledger.lanes.iter().map(|lane| lane.pieces).sum();
        self.grant.review(&mut common.share, pieces, now);
        if (self.grant.repeat.as_mut()).is_some_and(|repeat| common.is_due(repeat, now)) {
            common.say(self.grant.note(&common.share));
        }
        common.table.set_width(common.share.lanes());
    }

    /// Only this end sees its ports go down.
    fn review_members(&mut self, now: Nanos) {
        let before = self.common.unfit(RECEIVER);
        for lane in self.common.review_members(now).iter() {
            self.suspect(lane, now);
        }
        let (unfit, (serial, repeat)) = (self.common.unfit(RECEIVER), &mut self.unfit);
        if unfit != before {
            (*serial, *repeat) = (*serial + 1, Some(Repeat::default()));
        }
        if (repeat.as_mut()).is_some_and(|repeat| self.common.is_due(repeat, now)) {
            self.common.say(Note::Unfit(*serial, unfit));
        }
        self.common.tell_of_ports(now);
    }

    fn watch(&mut self, now: Nanos) {
        self.review_members(now);
        self.reply(Occasion::Last);
        let (up, next_credit) = (self.common.table.up(), self.ledger.next_credit());
        (self.credits).review(&mut self.common.lanes, up, next_credit, now);
        self.review_width(now);
        let health = self.common.examine(now, |_, _| 0);
        // A sender that waits for a lost credit has nothing in flight to show it the fault.
        if up.is_empty() || health.silent != up {
            self.doubt = Repeat::default();
        } else if self.doubt.is_due(now) {
            let silence = up.iter().map(|lane| self.common.silent_for(lane, now));
            self.common.say(Note::Doubt(silence.min().unwrap_or(0)));
        }
        for lane in health.suspects.iter() {
            // The lane stays up, since the sender may know that it is only slow.
            if now >= self.common.table[lane].repeat.due {
                self.common.table[lane].repeat.due = now + L::PATIENCE / 4;
                let silence = self.common.silent_for(lane, now);
                self.common
                    .say(Note::Suspect(self.common.table.id(lane), silence));
            }
        }
        health.volunteer.inspect(|&lane| self.suspect(lane, now));
        // Whether the paths are dead while the set-up socket works is for the sender to find.
        if let Some(error) = self.common.hopeless(now, None) {
            self.common.break_down(error);
            return;
        }
        for lane in 0..self.common.table.known() {
            match self.common.table[lane].phase() {
                Phase::Probing => self.common.repeat(lane, now, |_, id| Note::Ready(id)),
                Phase::Suspected => self
                    .common
                    .repeat(lane, now, |_, id| Note::Suspect(id, Nanos::MAX)),
                _ => {}
            }
        }
    }
}

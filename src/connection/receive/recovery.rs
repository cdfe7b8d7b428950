//! The receiver's part in each lane's life. It may ask for a fence, but the sender leads.

use super::Receiver;
use crate::clock::Nanos;
use crate::connection::pacing::Repeat;
use crate::connection::{Input, Output};
use crate::error::Error;
use crate::transport::{CreditSet, LaneFailure, LaneId, Note, ReceiveLanes};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
enum Phase {
    /// Pieces may come, but the sender has not yet said that it passed its probe.
    Fresh,
    Open,
    /// It carries no more credits, but its pieces still count: stopping it may lose completions,
    /// and the sender could yet hear that those pieces arrived.
    Suspected,
    /// Both ends have stopped it, so its count is final.
    #[default]
    Fenced,
}

#[derive(Clone, Copy, Default)]
pub struct Life {
    /// 0 before the first.
    epoch: u32,
    phase: Phase,

    /// Pieces that the lane's earlier lives delivered.
    earlier: u64,
    repeat: Repeat,
}

impl<L: ReceiveLanes> Receiver<L> {
    pub(super) fn take_input(&mut self, input: Input<L::Lane>) {
        match input {
            Input::Link(link) => self.common.on_link(link),
            Input::Note(note) if self.common.is_ours(&note) => self.on_note(note),
            Input::Built(id, lane, _) if self.common.ended.is_none() && self.can_succeed(id) => {
                self.begin_life(id, Phase::Fresh);
                self.common.lanes.install(id, lane);
            }
            Input::Built(_, lane, _) => self.common.outputs.push(Output::Discard(lane)),
            Input::Note(_) | Input::BuildFailed(..) => {}
        }
    }

    /// The sender moves on from an open lane only after it has our count.
    fn can_succeed(&self, id: LaneId) -> bool {
        self.lives
            .get(id.lane)
            .is_some_and(|life| id.epoch > life.epoch && life.phase != Phase::Open)
    }

    fn begin_life(&mut self, id: LaneId, phase: Phase) {
        // Failures of the old life must not be taken for the new one's.
        self.take_failures();
        self.common.discard(id.lane);
        self.common.lane_count = self.common.lane_count.max(id.lane + 1);
        let earlier = self.ledger.lanes[id.lane].pieces;
        self.lives[id.lane] = Life {
            epoch: id.epoch,
            phase,
            earlier,
            ..Life::default()
        };
    }

    fn count(&self, lane: usize) -> (LaneId, u64) {
        let life = &self.lives[lane];
        (
            LaneId {
                lane,
                epoch: life.epoch,
            },
            self.ledger.lanes[lane].pieces - life.earlier,
        )
    }

    fn on_note(&mut self, note: Note) {
        let now = self.common.lanes.now();
        match note {
            Note::Goodbye(parting) => {
                let error = self.common.on_goodbye(parting);
                self.foresee(error, now);
            }
            Note::Farewell => self.common.on_farewell(),
            _ if self.common.ended.is_some() => {}
            Note::Open(id)
                if self.lives[id.lane].epoch == id.epoch
                    && self.lives[id.lane].phase == Phase::Fresh =>
            {
                self.lives[id.lane].phase = Phase::Open;
                let stats = &mut self.ledger.lanes[id.lane];
                stats.recoveries += u32::from(stats.recoveries < stats.fences);
                self.common.up.insert(id.lane);
                self.common.watchdog.admit(id.lane, now);
            }
            Note::Fence(id, credits) => self.on_fence(id, &credits),
            _ => {}
        }
    }

    fn on_fence(&mut self, id: LaneId, credits: &CreditSet) {
        if self.can_succeed(id) {
            self.begin_life(id, Phase::Suspected);
        }
        if self.lives[id.lane].epoch != id.epoch {
            return;
        }
        if self.lives[id.lane].phase != Phase::Fenced {
            self.suspect(id.lane);
            // The sender's side is gone, so one more poll finds every piece that it can have heard of.
            self.advance_out_of_line();
            if self.common.ended.is_some() {
                return;
            }
            self.common.lanes.stop(id.lane);
            self.lives[id.lane].phase = Phase::Fenced;
            self.ledger.lanes[id.lane].fences += 1;
            self.credits
                .recover(id.lane, credits, self.ledger.next_credit);
        }
        let (id, pieces) = self.count(id.lane);
        self.common.say(Note::Count(id, pieces));
    }

    fn suspect(&mut self, lane: usize) {
        let life = &mut self.lives[lane];
        if matches!(life.phase, Phase::Fresh | Phase::Open) {
            (life.phase, life.repeat) = (Phase::Suspected, Repeat::default());
            self.common.up.remove(lane);
        }
    }

    fn foresee(&mut self, error: Error, now: Nanos) {
        self.doom.get_or_insert((error, now + L::PATIENCE));
    }

    fn take_failures(&mut self) {
        while self.common.ended.is_none()
            && let Some(LaneFailure {
                lane,
                evidence,
                fatal,
            }) = self.common.take_failure()
        {
            let matters = fatal || self.lives[lane].phase == Phase::Open;
            match self
                .common
                .unrecoverable(lane, &evidence, fatal)
                .filter(|_| matters)
            {
                Some(error) => self.foresee(error, self.common.lanes.now()),
                None => self.suspect(lane),
            }
        }
    }

    /// The lanes have been polled since `now` was read.
    pub(super) fn tend_lanes(&mut self, now: Nanos) {
        self.take_failures();
        match &self.doom {
            _ if self.common.ended.is_some() => {}
            Some((error, deadline)) if now >= *deadline => {
                drop(self.common.break_down(error.clone()))
            }
            Some((_, deadline)) => self.common.wake_by(*deadline),
            None => self.watch(now),
        }
        if self.common.ended.is_some() {
            let counts: Vec<_> = (0..self.lives.len()).map(|lane| self.count(lane)).collect();
            self.common.take_leave(
                now,
                counts
                    .into_iter()
                    .map(|(id, pieces)| Note::Final(id, pieces)),
            );
        }
    }

    fn watch(&mut self, now: Nanos) {
        self.credits
            .flush(&mut self.common.lanes, self.common.up, true);
        self.credits.review(
            &mut self.common.lanes,
            self.common.up,
            self.ledger.next_credit,
            now,
        );
        let health = self.common.examine(now, |_| 0);
        health.suspects.iter().for_each(|lane| self.suspect(lane));
        // Whether the paths are dead while the set-up socket works is for the sender to find.
        if let Some(error) = self.common.hopeless(now, false, "") {
            self.common.break_down(error);
            return;
        }
        for (lane, life) in self.lives.iter_mut().enumerate() {
            let id = LaneId {
                lane,
                epoch: life.epoch,
            };
            match life.phase {
                Phase::Fresh => self
                    .common
                    .repeat(&mut life.repeat, now, |_| Note::Ready(id)),
                Phase::Suspected => {
                    self.common
                        .repeat(&mut life.repeat, now, |_| Note::Suspect(id));
                }
                _ => {}
            }
        }
    }
}

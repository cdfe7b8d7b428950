//! The sender's part in a fence, in order. `lanes` finds the suspect, and `traffic` resends.

use super::Sender;
use crate::clock::{MILLISECOND, Nanos, SECOND};
use crate::error::{Error, Result, error};
use crate::proto::common::Health;
use crate::proto::lane_table::Phase;
use crate::proto::note::{CreditSet, LaneId, Note, Parting};
use crate::proto::retry::backoff;
use crate::proto::transport::{LaneFailure, Matcher, SendLanes};
use crate::telemetry::bulletin;

/// A replacement that is fenced sooner than this is flapping.
pub const STABLE: Nanos = 10 * SECOND;

/// The longest that a flapping lane is kept down.
const HOLD_DOWN_LIMIT: Nanos = 16 * SECOND;

impl<L: SendLanes> Sender<L> {
    /// Begins by stopping this end of a lane that is up.
    pub(super) fn fence(&mut self, lane: usize, evidence: String, now: Nanos) {
        let failure = LaneFailure {
            lane,
            evidence,
            fatal: false,
        };
        if let Some(error) = self.common.unrecoverable(&failure) {
            self.common.break_down(error);
            return;
        }
        let state = &mut self.common.table[lane];
        let has_drained = state.phase() == Phase::Draining && self.traffic.pieces_on(lane) == 0;
        let has_flapped = state.lead.is_faulty && !has_drained && now < state.since() + STABLE;
        state.lead.flaps = if has_flapped { state.lead.flaps + 1 } else { 0 };
        (state.lead.is_faulty, state.evidence) = (!has_drained, failure.evidence);
        if !has_drained {
            (self.common.flows(lane)).on_fault(self.common.table[lane].ends.label, now);
        }
        self.common.begin_fence(lane, now);
        self.update_scheduler();
    }

    pub(super) fn on_stopped(&mut self, id: LaneId, outcome: Result<()>, now: Nanos) {
        if self.common.on_stopped(id, outcome) {
            self.common.table.enter(id.lane, Phase::Fencing, now);
        }
        self.accept_final_counts(now);
    }

    /// Asks for the count until it comes, and says which credits are here.
    pub(super) fn say_fence(&mut self, lane: usize, now: Nanos) {
        let next = self.traffic.matcher.next_credit();
        self.common.repeat(lane, now, |lanes, id| {
            let mut credit = Default::default();
            let held = CreditSet::new(next, |number| lanes.credit(number, &mut credit));
            Note::Fence(id, held)
        });
    }

    /// A lane delivers in order, so the count names exactly the pieces that are missing. This tick
    /// sends them again.
    pub(super) fn on_count(&mut self, lane: usize, pieces: u64, now: Nanos) {
        let name = &self.common.config.name;
        if let Err([known, posted]) = self.traffic.accept_count(lane, pieces, now) {
            self.common.break_down(error!(
                Remote,
                "{name}: the peer counts {pieces} pieces on lane {lane}, but {known} were acknowledged and \
                 {posted} sent; its NIC may have lost data"
            ));
            return;
        }
        let has_lost = self.traffic.pieces_on(lane) > 0;
        let resent = self.traffic.evacuate(lane);
        if has_lost {
            let delivered = self.traffic.delivered_pieces();
            let earlier = self.last_loss.replace((delivered, lane));
            let is_in_vain = earlier.is_some_and(|(then, _)| then == delivered);
            let since = &mut self.common.starved_since;
            *since = is_in_vain.then(|| since.unwrap_or(now));
        }
        self.common.table.enter(lane, Phase::Down, now);
        let is_spare = self.common.table.spares().contains(lane);
        let is_standby = self.common.table.standbys().contains(lane);
        let state = &mut self.common.table[lane];
        state.lead.due = match state.lead.flaps {
            0 => now,
            flaps => now + backoff(50 * MILLISECOND, flaps, HOLD_DOWN_LIMIT),
        };
        if !state.lead.is_faulty {
            if !is_spare {
                log::info!(
                    "{name}: lane {lane} stays slow, and is replaced in the hope of another path"
                );
            }
            return;
        }
        state.fences += 1;
        state.lead.is_told = !self.standby.is_called() || is_standby;
        self.traffic.scheduler.on_fault(now);
        let (ends, evidence) = (&state.ends.words, &state.evidence);
        // A NIC that has failed gets a line of its own, for all of its connections.
        if state.lead.is_told
            && self.common.fitness.places.contains(lane)
            && bulletin::is_newly_broken(name, now)
        {
            log::warn!(
                "{name}: a path has failed, and lane {lane} was fenced: {evidence}; other lanes carry on"
            );
        }
        let level = if state.lead.is_told {
            log::Level::Info
        } else {
            log::Level::Debug
        };
        log::log!(
            level,
            "{name}: lane {lane} ({ends}) was fenced: {evidence}; {resent} bytes go again on other lanes, \
             and it will be replaced"
        );
    }

    /// The error, if lanes have been replaced for the outage timeout and no piece has arrived.
    pub(super) fn starved(&self, health: &Health) -> Option<Error> {
        let (delivered, lane) = self.last_loss.filter(|_| !health.silent.is_empty())?;
        let evidence = &self.common.table[lane].evidence;
        (delivered == self.traffic.delivered_pieces()).then(|| self.common.starvation(evidence))?
    }

    /// The receiver's goodbye is a fence of every lane, after which nothing is sent again.
    pub(super) fn on_goodbye(&mut self, parting: Parting, now: Nanos) {
        if self.common.ended.is_some() {
            self.common.on_goodbye(parting);
            return;
        }
        // On a lane the goodbye can overtake the counts. It will be repeated.
        let is_settled = |lane: usize| {
            self.traffic.pieces_on(lane) == 0 || self.common.table[lane].lead.final_count.is_some()
        };
        if (0..self.common.table.known()).all(is_settled) {
            let error = self.common.on_goodbye(parting);
            self.traffic.poll::<false>(&mut self.common.lanes);
            self.common.break_down(error);
            self.accept_final_counts(now);
        }
    }

    /// Finishes the sends whose acknowledgement was lost, once no lane can read them.
    fn accept_final_counts(&mut self, now: Nanos) {
        if !self.common.has_stopped() {
            return;
        }
        for lane in 0..self.common.table.known() {
            if let Some((epoch, pieces)) = self.common.table[lane].lead.final_count
                && epoch == self.common.table.id(lane).epoch
            {
                // More may have been acknowledged than the receiver had polled, or the lane was
                // already settled by a fence.
                let _ = self.traffic.accept_count(lane, pieces, now);
            }
        }
    }
}

//! A fresh lane, from its build until it has passed its probe or is abandoned.

use super::builds::RETRY_LIMIT;
use super::standby::CHECK_PACE;
use super::{FailedBuilds, Sender};
use crate::clock::{MILLISECOND, Nanos, SECOND};
use crate::error::Error;
use crate::limits::NARROW_PACKET;
use crate::proto::events::Ends;
use crate::proto::lane_table::Phase;
use crate::proto::note::{LaneId, Note};
use crate::proto::retry::backoff;
use crate::proto::transport::SendLanes;

/// So many failed attempts in a row are worth a line in the log.
const PERSISTENT_FAILURES: u32 = 6;

/// After so many scouts have failed, the next get twice as long: the paths may only be long.
const MISSES_PER_DOUBLING: u32 = 24;

impl<L: SendLanes> Sender<L> {
    /// A lane that is not wanted has carried nothing, and is dropped.
    pub(super) fn on_built(&mut self, id: LaneId, lane: L::Lane, ends: Ends, now: Nanos) {
        if self.common.table.phase_of(id) != Some(Phase::Building) || self.common.ended.is_some() {
            return;
        }
        self.common.lanes.install(id, lane);
        self.common.lanes.probe(id.lane, true);
        self.common.table.enter(id.lane, Phase::Probing, now);
        let state = &mut self.common.table[id.lane];
        let longest = SECOND.max(4 * L::PATIENCE);
        // Beside one that waits its full time, many short tries find a path sooner.
        let timeout = match (&state.lead.attempt, self.stranded) {
            (Some(attempt), Some(stranded)) if attempt.is_hedge => {
                backoff(L::ATTEMPT, stranded.misses / MISSES_PER_DOUBLING, longest)
            }
            _ => backoff(4 * L::PATIENCE, state.lead.failures, longest),
        };
        (state.lead.due, state.ends) = (now + timeout, ends);
    }

    pub(super) fn on_build_failed(&mut self, id: LaneId, why: &Error, now: Nanos) {
        self.common.on_build_failed(why, now);
        if self.common.table.phase_of(id) == Some(Phase::Building) {
            self.abandon(id.lane, why.to_string(), now);
            let failed = self
                .failed_builds
                .iter_mut()
                .filter(|it| it.lane == id.lane);
            failed.for_each(|it| it.is_shortage = why.is_shortage());
        }
    }

    /// A probe is a small packet, then a full one. If only the first arrives, the path's MTU is
    /// smaller than the ports'.
    pub(super) fn watch_probe(&mut self, lane: usize, now: Nanos) {
        let (pulse, since) = (
            self.common.lanes.pulse(lane),
            self.common.table[lane].since(),
        );
        let lead = &mut self.common.table[lane].lead;
        let Some(attempt) = &mut lead.attempt else {
            return;
        };
        if pulse.heard != 0 && !std::mem::replace(&mut attempt.is_heard, true) {
            lead.due = now + (2 * L::PATIENCE).max(8 * now.saturating_sub(since));
        }
        match pulse.waiting {
            false if attempt.is_ready => self.on_passed(lane, now),
            false => {}
            true if attempt.passed_at.is_some() && now < lead.due => {}
            true if now < lead.due => {
                attempt.waited = now.saturating_sub(since);
                self.common.wake_soon(now)
            }
            true if attempt.is_heard && attempt.passed_at.is_none() => {
                self.common.flows(lane).on_full_probe_lost(now);
                let evidence =
                    "a small packet arrived but a full one did not, as under a wrong MTU";
                self.give_up(lane, evidence.into(), now);
            }
            true => self.give_up(lane, "a probe got no answer".into(), now),
        }
    }

    /// A lane that may not be opened yet is probed again and again.
    fn on_passed(&mut self, lane: usize, now: Nanos) {
        let attempt = self.common.table[lane].lead.attempt.as_ref();
        let passed_at = attempt.and_then(|it| it.passed_at).unwrap_or(now);
        let opens_at = self.opening_time(lane, passed_at);
        let lead = &mut self.common.table[lane].lead;
        let Some(attempt) = lead.attempt.as_mut().filter(|_| now < opens_at) else {
            return self.open(lane, now);
        };
        if attempt.passed_at.replace(passed_at).is_none() {
            attempt.checked_at = now;
        } else if now >= attempt.checked_at + CHECK_PACE {
            (attempt.checked_at, lead.due) = (now, now + 4 * L::PATIENCE.max(attempt.waited));
            self.common.lanes.probe(lane, false);
        }
        self.common.wake_by(opens_at);
    }

    fn open(&mut self, lane: usize, now: Nanos) {
        let (id, state) = (self.common.table.id(lane), &mut self.common.table[lane]);
        let attempt = state.lead.attempt.take().unwrap_or_default();
        state.lead.failures = 0;
        let (state, name) = (&self.common.table[lane], &self.common.config.name);
        if state.recoveries < state.fences && state.lead.is_told {
            log::info!("{name}: lane {lane} is back");
        }
        let flows = self.common.flows(lane);
        flows.on_heard(state.ends.label, state.since());
        if !attempt.is_narrow {
            flows.on_full_probe_passed();
        } else if flows.should_tell_of_mtu() {
            log::warn!(
                "{name}: the path drops full-sized packets ({}), so new lanes send {NARROW_PACKET} \
                 bytes at a time, which is slower; check the MTU of the switches between",
                state.ends.words
            );
        }
        self.common.say(Note::Open(id));
        self.common.open(lane, attempt.waited, now);
        self.update_scheduler();
        match self.common.table.standbys().contains(lane) {
            true => self.on_standby_opened(now),
            false => self.dismiss_standbys(now),
        }
    }

    /// A lane that was never up needs no fence.
    pub(super) fn discard(&mut self, lane: usize, now: Nanos) {
        self.common.lanes.on_fence(lane);
        self.common.stop(lane);
        self.common.table.enter(lane, Phase::Down, now);
        self.common.table[lane].lead.attempt = None;
        self.common.say(Note::Abandon(self.common.table.id(lane)));
    }

    pub(super) fn abandon(&mut self, lane: usize, evidence: String, now: Nanos) {
        self.discard(lane, now);
        let is_spare = self.common.table.spares().contains(lane);
        let state = &mut self.common.table[lane];
        state.lead.due = now + backoff(10 * MILLISECOND, state.lead.failures, RETRY_LIMIT);
        state.lead.failures += 1;
        if state.lead.failures == PERSISTENT_FAILURES && !is_spare && !self.standby.is_called() {
            let name = &self.common.config.name;
            log::info!("{name}: lane {lane} cannot be built yet: {evidence}");
        }
        state.evidence = evidence;
        // While the own lanes are tried too, theirs are the failures to go by.
        if self.common.table.standbys().contains(lane) && !self.has_no_port() {
            return;
        }
        self.stranded.iter_mut().for_each(|it| it.misses += 1);
        self.failed_builds = Some(FailedBuilds {
            first: self.failed_builds.map_or(now, |failed| failed.first),
            latest: now,
            lane,
            is_shortage: false,
        });
    }
}

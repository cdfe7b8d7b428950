//! The life of each lane, which the sender leads: building it, probing it and watching it.

use super::fence::STABLE;
use super::{FailedBuilds, Sender};
use crate::clock::{MILLISECOND, Nanos, SECOND};
use crate::error::{Error, Result, error};
use crate::proto::common::Health;
use crate::proto::events::{Output, SocketState};
use crate::proto::lane_table::{LaneState, Phase};
use crate::proto::note::{LaneId, Note};
use crate::proto::retry::backoff;
use crate::proto::transport::SendLanes;

/// What a queue pair sends in one turn on a slow path.
const LARGEST_PACKET: u32 = 4096;

/// The longest wait between attempts on a dead path.
const RETRY_LIMIT: Nanos = 500 * MILLISECOND;

/// The same, for a spare lane that is not in use. What it lacks may be descriptors.
const SPARE_RETRY: Nanos = 10 * SECOND;

/// How long a new connection tries for a first lane.
const NEVER_WORKED: Nanos = 3 * SECOND;

/// So many failed attempts in a row are worth a line in the log.
const PERSISTENT_FAILURES: u32 = 6;

impl<L: SendLanes> Sender<L> {
    /// Set-up is over once each lane is up or has failed, and one is up.
    pub(super) fn try_establish(&mut self) -> Result<bool> {
        self.common.check()?;
        let (table, name) = (&self.common.table, &self.common.config.name);
        let (count, up) = (table.in_use(), table.up());
        if (0..count).any(|lane| !up.contains(lane) && table[lane].lead.failures == 0) {
            return Ok(false);
        }
        let down = count - up.len();
        self.is_established = down < count;
        if let Some(failed) = self.failed_builds.filter(|_| down > 0) {
            let evidence = &table[failed.lane].evidence;
            if self.is_established {
                log::warn!(
                    "{name}: starting without {down} of {count} lanes, which are still being tried: {evidence}"
                );
            } else if failed.latest - failed.first >= NEVER_WORKED {
                return Err(self.common.break_down(error!(
                    Remote,
                    "{name}: set-up works, but no lane ever has: {evidence}; check the route between \
                     these addresses, the switches' MTU, and NCCL_IB_GID_INDEX or NCCL_SOCKET_IFNAME"
                )));
            }
        }
        Ok(self.is_established)
    }

    /// After a lane has come up or been fenced. The scheduler itself retires one that drains.
    pub(super) fn update_scheduler(&mut self) {
        let up = self.common.table.in_phase(Phase::Up);
        self.traffic.scheduler.set_lanes(up);
    }

    /// A lane that is not wanted has carried nothing, and is dropped.
    pub(super) fn on_built(&mut self, id: LaneId, lane: L::Lane, ends: String, now: Nanos) {
        if self.common.table.phase_of(id) != Some(Phase::Building) || self.common.ended.is_some() {
            return;
        }
        self.common.lanes.install(id, lane);
        self.common.lanes.probe(id.lane, true);
        self.common.table.enter(id.lane, Phase::Probing, now);
        let state = &mut self.common.table[id.lane];
        let timeout = backoff(
            4 * L::PATIENCE,
            state.lead.failures,
            SECOND.max(4 * L::PATIENCE),
        );
        (state.lead.due, state.lead.is_ready, state.ends) = (now + timeout, false, ends);
    }

    pub(super) fn on_build_failed(&mut self, id: LaneId, why: &Error, now: Nanos) {
        if self.common.table.phase_of(id) == Some(Phase::Building) {
            self.abandon(id.lane, why.to_string(), now);
        }
    }

    pub(super) fn on_note(&mut self, note: Note, now: Nanos) {
        let table = &mut self.common.table;
        match (note, note.subject().and_then(|id| table.phase_of(id))) {
            (Note::Final(id, pieces), _) if id.lane < table.in_use() => {
                table[id.lane].lead.final_count = Some((id.epoch, pieces))
            }
            (Note::Goodbye(parting), _) => self.on_goodbye(parting, now),
            (Note::Farewell, _) => self.common.on_farewell(),
            _ if self.common.ended.is_some() => {}
            (Note::Ready(id), Some(Phase::Probing)) => table[id.lane].lead.is_ready = true,
            (Note::Ready(id), Some(Phase::Up | Phase::Draining)) => self.common.say(Note::Open(id)),
            (Note::Suspect(id, silence), Some(_))
                if silence >= self.reverse_leeway(id.lane, now) =>
            {
                self.give_up(id.lane, "the receiver found it dead".into(), now)
            }
            (Note::Count(id, pieces), Some(Phase::Fencing)) => self.on_count(id.lane, pieces, now),
            _ => {}
        }
    }

    /// How long the receiver may hear nothing on a lane that is only slow. Its small writes take turns
    /// with whatever else is on the path, and only this end knows how fast that is.
    fn reverse_leeway(&self, lane: usize, now: Nanos) -> Nanos {
        let for_a_packet = self.traffic.scheduler.longest_time(lane, LARGEST_PACKET);
        for_a_packet.max(self.common.leeway_for_queues(lane, now))
    }

    fn give_up(&mut self, lane: usize, evidence: String, now: Nanos) {
        let state = &self.common.table[lane];
        match state.phase() {
            Phase::Probing => self.abandon(lane, format!("{evidence} ({})", state.ends), now),
            Phase::Up | Phase::Draining => self.fence(lane, evidence, now),
            _ => {}
        }
    }

    /// A lane that was never up needs no fence.
    fn abandon(&mut self, lane: usize, evidence: String, now: Nanos) {
        self.common.stop(lane);
        self.common.table.enter(lane, Phase::Down, now);
        let state = &mut self.common.table[lane];
        state.lead.due = now + backoff(10 * MILLISECOND, state.lead.failures, RETRY_LIMIT);
        state.lead.failures += 1;
        if state.lead.failures == PERSISTENT_FAILURES {
            let name = &self.common.config.name;
            log::info!("{name}: lane {lane} cannot be rebuilt yet: {evidence}");
        }
        state.evidence = evidence;
        self.failed_builds = Some(FailedBuilds {
            first: self.failed_builds.map_or(now, |failed| failed.first),
            latest: now,
            lane,
        });
    }

    /// The lanes have been polled since `now` was read.
    pub(super) fn tend_lanes(&mut self, now: Nanos) {
        self.take_failures(now);
        if self.common.ended.is_none() {
            self.watch(now);
            self.take_failures(now);
        }
        if self.common.ended.is_none() {
            (0..self.common.table.in_use()).for_each(|lane| self.step(lane, now));
            self.traffic.resend(&mut self.common.lanes, now);
            self.start_builds(now);
        }
    }

    fn take_failures(&mut self, now: Nanos) {
        while let Some(failure) = self.common.take_failure() {
            match self
                .common
                .unrecoverable(&failure)
                .filter(|_| failure.fatal)
            {
                Some(error) => drop(self.common.break_down(error)),
                None => self.give_up(failure.lane, failure.evidence, now),
            }
        }
    }

    fn watch(&mut self, now: Nanos) {
        // A lane that keeps being fenced may only be slower than we think.
        let leeway = |lane, state: &LaneState| self.traffic.leeway(lane) << state.lead.flaps.min(8);
        let health = self.common.examine(now, leeway);
        for lane in health.suspects.iter().chain(health.volunteer) {
            self.give_up(lane, self.common.silence_evidence(lane, now), now);
        }
        if self.common.ended.is_some() {
            return;
        }
        let wanted = self.follow_advice(&health, now);
        self.reschedule_builds(&health, wanted, now);
        let recent = (self.failed_builds).filter(|failed| now < failed.latest + STABLE);
        if let Some(error) = self.common.hopeless(now, recent.map(|failed| failed.lane)) {
            self.common.break_down(error);
        }
    }

    /// The scheduler may want a slow lane replaced, or more lanes. Returns how many it wants.
    fn follow_advice(&mut self, health: &Health, now: Nanos) -> usize {
        let (scheduler, common) = (&mut self.traffic.scheduler, &mut self.common);
        let permit =
            || common.socket == SocketState::Up && common.config.rebuilds.try_spend_spare(now);
        if let Some(lane) = scheduler.retire_slow_lane(now, permit) {
            common.table.enter(lane, Phase::Draining, now);
            common.table[lane].lead.is_paid = true;
        }
        let wanted = scheduler.widen(health.waiting, now, permit);
        if wanted > common.table.in_use() {
            let name = &common.config.name;
            log::info!("{name}: its lanes are full, so {wanted} are tried");
            common.table.widen(wanted);
            self.traffic.widen(wanted);
        }
        wanted
    }

    fn reschedule_builds(&mut self, health: &Health, wanted: usize, now: Nanos) {
        for lane in self.common.table.in_phase(Phase::Down).iter() {
            let state = &mut self.common.table[lane];
            let (since, lead) = (state.since(), &mut state.lead);
            if lane >= wanted && lead.failures > 0 {
                lead.due = since + SPARE_RETRY;
            }
            if health.port_event && lead.flaps == 0 {
                lead.due = now;
            } else if health.outage {
                // Even a flapping lane is better than none.
                lead.due = lead.due.min(since + RETRY_LIMIT);
            }
        }
    }

    fn step(&mut self, lane: usize, now: Nanos) {
        let state = &self.common.table[lane];
        match state.phase() {
            Phase::Probing => match self.common.lanes.pulse(lane).waiting {
                true if now >= state.lead.due => {
                    self.give_up(lane, "a probe got no answer".into(), now)
                }
                true => self.common.wake_soon(now),
                false if state.lead.is_ready => self.open(lane, now),
                false => {}
            },
            Phase::Draining if self.traffic.pieces_on(lane) == 0 => {
                self.fence(lane, String::new(), now)
            }
            Phase::Fencing => self.say_fence(lane, now),
            _ => {}
        }
    }

    fn open(&mut self, lane: usize, now: Nanos) {
        let id = self.common.table.id(lane);
        if self.is_established && id.epoch > 1 {
            log::info!("{}: lane {lane} is back", self.common.config.name);
        }
        self.common.table[lane].lead.failures = 0;
        self.common.say(Note::Open(id));
        self.common.open(lane, now);
        self.update_scheduler();
    }

    /// Longest overdue first, so that no lane keeps the budget from the others.
    fn start_builds(&mut self, now: Nanos) {
        let common = &mut self.common;
        loop {
            let down = common.table.in_phase(Phase::Down).iter();
            let Some((due, lane)) = down.map(|lane| (common.table[lane].lead.due, lane)).min()
            else {
                return;
            };
            if due > now {
                return common.wake_by(due);
            }
            let is_trying = (common.table.iter())
                .any(|state| matches!(state.phase(), Phase::Building | Phase::Probing));
            // A connection that stands still may always try one lane.
            let is_free = std::mem::take(&mut common.table[lane].lead.is_paid)
                || !self.is_established
                || common.is_in_outage() && !is_trying;
            if !is_free && !common.config.rebuilds.try_spend(now) {
                return;
            }
            let epoch = common.table.id(lane).epoch + 1;
            let id = LaneId { lane, epoch };
            common.table.begin_life(id, Phase::Building, now);
            common.outputs.push(Output::Build(id));
        }
    }
}

//! The life of each lane, which the sender leads. This file watches those that are up. `builds`
//! asks for new ones, `standby` for those on other NICs, `probe` tries them, and `fence` ends them.

use super::Sender;
use super::fence::STABLE;
use crate::clock::{Nanos, SECOND};
use crate::error::{Result, error};
use crate::proto::common::Health;
use crate::proto::events::SocketState;
use crate::proto::lane_table::{LaneState, Phase};
use crate::proto::note::Note;
use crate::proto::transport::SendLanes;
use crate::proto::wiring::RECEIVER;

/// What a queue pair sends in one turn on a slow path.
const LARGEST_PACKET: u32 = 4096;

/// How long a new connection tries for a first lane.
const NEVER_WORKED: Nanos = 4 * SECOND;

impl<L: SendLanes> Sender<L> {
    /// Set-up is over once it has as many lanes as it starts with. Fewer will do if the rest have failed.
    pub(super) fn try_establish(&mut self) -> Result<bool> {
        self.common.check()?;
        let (table, name) = (&self.common.table, &self.common.config.name);
        let (count, up) = (table.width, table.up());
        let down = match self.common.borrowed().is_empty() {
            true => count.saturating_sub(up.len()),
            false => 0,
        };
        let is_untried = |lane: usize| !up.contains(lane) && table[lane].lead.failures == 0;
        if down > 0 && (0..count).any(is_untried) {
            return Ok(false);
        }
        self.is_established = !up.is_empty();
        if let Some(failed) = self.failed_builds.filter(|_| down > 0) {
            let evidence = &table[failed.lane].evidence;
            if self.is_established {
                log::warn!(
                    "{name}: starting without {down} of {count} lanes, which are still being tried: {evidence}"
                );
            } else if failed.latest - failed.first >= NEVER_WORKED {
                let error = match failed.is_shortage {
                    true => error!(System, "{name}: no lane can be built: {evidence}"),
                    false => error!(
                        Remote,
                        "{name}: set-up works, but no lane ever has: {evidence}; check the route between \
                         these addresses, the switches' MTU, and NCCL_IB_GID_INDEX or NCCL_SOCKET_IFNAME"
                    ),
                };
                return Err(self.common.break_down(error));
            }
        }
        Ok(self.is_established)
    }

    /// After a lane has come up or been fenced. The scheduler itself retires one that drains.
    pub(super) fn update_scheduler(&mut self) {
        let up = self.common.table.in_phase(Phase::Up);
        self.traffic.scheduler.set_lanes(up);
    }

    pub(super) fn on_note(&mut self, note: Note, now: Nanos) {
        let table = &mut self.common.table;
        match (note, note.subject().and_then(|id| table.phase_of(id))) {
            (Note::Final(id, pieces), _) if id.lane < table.known() => {
                table[id.lane].lead.final_count = Some((id.epoch, pieces))
            }
            (Note::Goodbye(parting), _) => self.on_goodbye(parting, now),
            (Note::Farewell, _) => self.common.on_farewell(),
            _ if self.common.ended.is_some() => {}
            (Note::Ready(id), Some(Phase::Building | Phase::Probing)) => {
                (table[id.lane].lead.attempt.iter_mut()).for_each(|it| it.is_ready = true)
            }
            (Note::Ready(id), Some(Phase::Up | Phase::Draining)) => self.common.say(Note::Open(id)),
            (Note::Ready(id) | Note::Suspect(id, _), _) if table.is_over(id) => {
                self.common.say(Note::Abandon(id))
            }
            (Note::Suspect(id, silence), Some(_))
                if silence >= self.reverse_leeway(id.lane, silence, now) =>
            {
                self.give_up(id.lane, "the receiver found it dead".into(), now)
            }
            (Note::Doubt(silence), _) => {
                self.common.is_doubted = true;
                self.standby.doubted_since = now.saturating_sub(silence);
            }
            (Note::Unfit(serial, members), _) => {
                if serial > self.heeded {
                    self.heeded = serial;
                    self.common.set_unfit(RECEIVER, members, now);
                }
                self.common.say(Note::Heeded(serial));
            }
            (Note::Count(id, pieces), Some(Phase::Fencing)) => self.on_count(id.lane, pieces, now),
            (Note::Allow(serial, lanes), _)
                if (self.bid).on_allow(&mut self.common.share, serial, lanes, now) =>
            {
                self.set_width(self.common.share.lanes())
            }
            _ => {}
        }
    }

    /// How long the receiver may hear nothing on a lane that is only slow. Its small writes take turns
    /// with whatever else is on the path, and only this end knows how fast that is.
    fn reverse_leeway(&self, lane: usize, silence: Nanos, now: Nanos) -> Nanos {
        let for_a_packet = self.traffic.scheduler.longest_time(lane, LARGEST_PACKET);
        let leeway = for_a_packet.max(self.common.leeway_for_queues(lane, now));
        (self.common.flows(0).crowd).shorten(leeway, now.saturating_sub(silence))
    }

    pub(super) fn give_up(&mut self, lane: usize, evidence: String, now: Nanos) {
        let state = &self.common.table[lane];
        match state.phase() {
            Phase::Probing => self.abandon(lane, format!("{evidence} ({})", state.ends.words), now),
            Phase::Up | Phase::Draining => self.fence(lane, evidence, now),
            _ => {}
        }
    }

    /// The lanes have been polled since `now` was read.
    pub(super) fn tend_lanes(&mut self, now: Nanos) {
        self.take_failures(now);
        for lane in self.common.review_members(now).iter() {
            self.give_up(lane, "its port went down".into(), now);
        }
        let Some(health) = self.common.ended.is_none().then(|| self.watch(now)) else {
            return;
        };
        self.take_failures(now);
        if self.common.ended.is_none() {
            if self.has_own_lane(&health) {
                self.dismiss_standbys(now);
            }
            (0..self.common.table.known()).for_each(|lane| self.step(lane, now));
            self.traffic.resend(&mut self.common.lanes, now);
            self.review_lanes(&health, now);
            self.review_standbys(&health, now);
            self.start_builds(now);
            self.common.tell_of_ports(now);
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

    fn watch(&mut self, now: Nanos) -> Health {
        // A lane that keeps being fenced may only be slower than we think.
        let leeway = |lane, state: &LaneState| self.traffic.leeway(lane) << state.lead.flaps.min(8);
        let health = self.common.examine(now, leeway);
        for lane in health.suspects.iter().chain(health.volunteer) {
            self.give_up(lane, self.common.silence_evidence(lane, now), now);
        }
        if self.common.ended.is_none() {
            self.follow_advice(&health, now);
            // Such a lane has passed its probe, and waits only for a peer that may be stopped.
            let awaits_peer =
                |it: &LaneState| it.phase() == Phase::Probing && now > it.lead.due + SECOND;
            let has_path = self.common.table.iter().any(awaits_peer);
            let recent = (self.failed_builds).filter(|it| now < it.latest + STABLE && !has_path);
            let hopeless = self.common.hopeless(now, recent.map(|failed| failed.lane));
            if let Some(error) = hopeless.or_else(|| self.starved(&health)) {
                self.common.break_down(error);
            }
        }
        health
    }

    /// The scheduler may want a slow lane replaced, or another number of lanes.
    fn follow_advice(&mut self, health: &Health, now: Nanos) {
        let pieces = self.traffic.delivered_pieces();
        let (scheduler, common) = (&mut self.traffic.scheduler, &mut self.common);
        let permit =
            || common.socket == SocketState::Up && common.config.rebuilds.try_spend_spare(now);
        if let Some(lane) = scheduler.retire_slow_lane(now, permit) {
            common.table.enter(lane, Phase::Draining, now);
            common.table[lane].lead.is_paid = true;
        }
        let wanted = scheduler.widen(health.waiting, pieces, now, permit);
        (self.bid).review(&mut common.share, wanted, scheduler.busy_time(), now);
        if (self.bid.repeat.as_mut()).is_some_and(|repeat| common.is_due(repeat, now)) {
            common.say(self.bid.note(&common.share));
        }
        self.set_width(self.common.table.width.min(self.common.share.lanes()));
    }

    fn step(&mut self, lane: usize, now: Nanos) {
        match self.common.table[lane].phase() {
            Phase::Probing => self.watch_probe(lane, now),
            Phase::Draining if self.traffic.pieces_on(lane) == 0 => {
                self.fence(lane, String::new(), now)
            }
            Phase::Fencing => self.say_fence(lane, now),
            _ => {}
        }
    }
}

//! Which lanes the sender builds and gives back, and when.
//!
//! A connection is *stranded* while it has no lane that is known to work, as it is at first. It then
//! tries *scouts*: fresh lanes, in spare places if need be. One that gets through shows that the
//! silent lanes are dead and not merely paused, and takes their traffic.

use std::sync::Arc;

use super::Sender;
use super::fence::STABLE;
use crate::clock::{MILLISECOND, Nanos, SECOND};
use crate::lane_set::LaneSet;
use crate::proto::common::Health;
use crate::proto::events::{Order, Output};
use crate::proto::lane_table::{Attempt, Phase};
use crate::proto::note::LaneId;
use crate::proto::transport::SendLanes;

/// The longest wait between attempts on a dead path.
pub const RETRY_LIMIT: Nanos = 500 * MILLISECOND;

/// The most scouts at once, and how many begin where no flow is known to work.
const SCOUTS: usize = 8;
const BLIND_SCOUTS: usize = 2;

/// After so long of scouting in vain all paths are probably dead, and one scout at a time will do.
const HURRY: Nanos = 2 * SECOND;

/// Between two scouts in one place, so that a build which fails at once is no busy loop.
const SCOUT_PACE: Nanos = 10 * MILLISECOND;

/// A lane that has come up is not given back sooner, so congestion does not make scouts come and go.
const TENURE: Nanos = SECOND;

#[derive(Clone, Copy)]
pub struct Stranded {
    /// From when a flow that got through says something of the fault.
    since: Nanos,
    /// When a scout first failed or was late.
    missed_at: Option<Nanos>,
    pub misses: u32,
}

impl<L: SendLanes> Sender<L> {
    pub(super) fn review_lanes(&mut self, health: &Health, now: Nanos) {
        let table = &self.common.table;
        let (up, spares) = (table.up(), table.spares());
        self.stranded = up.without(health.silent).is_empty().then(|| {
            let silence = up.iter().map(|lane| self.common.silent_for(lane, now));
            self.stranded.unwrap_or(Stranded {
                since: now - silence.min().unwrap_or(0),
                missed_at: None,
                misses: 0,
            })
        });
        if self.stranded.is_none() {
            self.common.share.hold_scouts(0, now);
            for lane in spares.without(up).iter() {
                self.call_off(lane, now);
            }
        }
        if health.silent.is_empty() {
            self.give_back(now);
        }
        for lane in self.common.table.in_phase(Phase::Down).iter() {
            let lead = &mut self.common.table[lane].lead;
            if health.port_event && lead.flaps == 0 {
                lead.due = now;
            }
        }
    }

    fn call_off(&mut self, lane: usize, now: Nanos) {
        if self.common.table[lane].lead.attempt.is_some() {
            self.discard(lane, now);
        }
        self.common.table[lane].lead.failures = 0;
    }

    /// Spare lanes stay for as long as they stand in for others.
    fn give_back(&mut self, now: Nanos) {
        let table = &mut self.common.table;
        let up = table.in_phase(Phase::Up);
        for lane in up.without(up.lowest(table.width)).iter() {
            if now >= table[lane].since() + TENURE {
                table.enter(lane, Phase::Draining, now);
                self.traffic.scheduler.set_lanes(table.in_phase(Phase::Up));
            }
        }
    }

    pub(super) fn start_builds(&mut self, now: Nanos) {
        if self.stranded.is_some() && self.is_under_way() {
            self.send_scouts(now);
        }
        // Longest overdue first, so that no lane keeps the rate limit from the others.
        loop {
            let table = &mut self.common.table;
            let down = table.in_phase(Phase::Down).without(table.spares()).iter();
            let Some((due, lane)) = down.map(|lane| (table[lane].lead.due, lane)).min() else {
                return;
            };
            if due > now {
                return self.common.wake_by(due);
            }
            let is_free = std::mem::take(&mut table[lane].lead.is_paid) || !self.is_established;
            if !is_free && !self.common.config.rebuilds.try_spend(now) {
                return;
            }
            // After a fault, the first lanes of a new connection keep to what has worked since.
            let fault_at = self.common.flows(lane).fault_at();
            let is_wary = !self.is_established && fault_at > 0 && now < fault_at + STABLE;
            let label = is_wary.then(|| self.common.flows(lane).working_since(fault_at));
            self.build(lane, label.flatten(), false, now);
        }
    }

    /// Whether its first lanes have been asked for.
    fn is_under_way(&self) -> bool {
        self.common.table.id(0).epoch > 0
    }

    /// Neither the rate limit nor a lane's back-off holds these back.
    fn send_scouts(&mut self, now: Nanos) {
        let (out, wanted) = self.scouts_wanted(now);
        let wanted = self.common.share.hold_scouts(wanted, now);
        let Some(stranded) = self.stranded else {
            return;
        };
        let is_late = stranded.missed_at.is_some_and(|at| now >= at + HURRY);
        for nth in out..wanted {
            let table = &self.common.table;
            let free_at = |lane: usize| match self.failed_builds {
                Some(failed) if is_late => failed.latest + RETRY_LIMIT / 2,
                _ if table[lane].lead.failures > 0 => table[lane].since() + SCOUT_PACE,
                _ => 0,
            };
            let down = table.down().iter();
            // The fewest failures first, so that every member of a fused device gets its turn.
            let places = down.map(|lane| (free_at(lane).max(now), table[lane].lead.failures, lane));
            let Some((due, _, lane)) = places.min() else {
                return;
            };
            if due > now {
                return self.common.wake_by(due);
            }
            // What is known may be wrong, so every second scout tries a new flow.
            let label =
                (nth % 2 == 0).then(|| self.common.flows(lane).working_since(stranded.since));
            self.build(lane, label.flatten(), nth > 0, now);
        }
    }

    /// How many are out, and how many should be.
    fn scouts_wanted(&mut self, now: Nanos) -> (usize, usize) {
        let (mut out, mut is_late, mut is_answered) = (0, false, false);
        for state in self.common.table.iter() {
            let Some(attempt) = state.lead.attempt.as_ref().filter(|it| it.is_urgent) else {
                continue;
            };
            out += 1;
            is_answered |= attempt.has_passed;
            is_late |= state.phase() == Phase::Probing && now >= state.since() + L::ATTEMPT;
        }
        let Some(stranded) = &mut self.stranded else {
            return (out, 0);
        };
        if is_late || stranded.misses > 0 {
            stranded.missed_at.get_or_insert(now);
        }
        let knows_a_flow = || self.common.flows(0).working_since(stranded.since).is_some();
        let wanted = match stranded.missed_at {
            // The path works, and it is the peer's process that takes its time.
            _ if is_answered => out,
            Some(missed_at) if now < missed_at + HURRY => SCOUTS,
            None if self.is_established && !knows_a_flow() => BLIND_SCOUTS,
            _ => 1,
        };
        (out, wanted)
    }

    fn build(&mut self, lane: usize, label: Option<u32>, is_hedge: bool, now: Nanos) {
        let is_narrow = self.common.flows(lane).is_narrow(now);
        let (table, is_urgent) = (&mut self.common.table, self.stranded.is_some());
        let epoch = table.id(lane).epoch + 1;
        let (id, ticket) = (LaneId { lane, epoch }, Arc::new(()));
        table.begin_life(id, Phase::Building, now);
        self.common.outputs.push(Output::Build(Order {
            id,
            label,
            is_narrow,
            is_urgent,
            ticket: Arc::downgrade(&ticket),
        }));
        table[lane].lead.attempt = Some(Attempt {
            is_urgent,
            is_hedge,
            is_narrow,
            _ticket: ticket,
            ..Attempt::default()
        });
        self.traffic.widen(table.known());
    }

    /// The lanes that it has taken on lately need not wait for the rate limit: the budget bounds them.
    pub(super) fn set_width(&mut self, width: usize) {
        let table = &mut self.common.table;
        for lane in LaneSet::all(width)
            .without(LaneSet::all(table.width))
            .iter()
        {
            (table[lane].lead.is_paid, table[lane].lead.due) = (true, 0);
        }
        table.set_width(width);
        self.traffic.widen(table.known());
    }
}

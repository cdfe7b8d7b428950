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
use crate::proto::lane_table::{Attempt, LaneState, Phase};
use crate::proto::note::LaneId;
use crate::proto::transport::SendLanes;

/// The longest wait between attempts on a dead path.
pub const RETRY_LIMIT: Nanos = 500 * MILLISECOND;

/// The most scouts at once.
const SCOUTS: usize = 8;

/// After so long of scouting in vain all paths are probably dead, and one scout at a time will do.
const HURRY: Nanos = 2 * SECOND;

/// Between two scouts in one place, so that a build which fails at once is no busy loop.
const SCOUT_PACE: Nanos = 10 * MILLISECOND;

/// A lane that has come up is not given back sooner, so congestion does not make scouts come and go.
const TENURE: Nanos = SECOND;

#[derive(Clone, Copy)]
pub struct Stranded {
    /// From when a flow that got through says something of the fault.
    pub since: Nanos,
    /// When the second round of scouts left.
    missed_at: Option<Nanos>,
    /// The rounds that have had fresh labels, and those that have had known ones.
    rounds: [u32; 2],
    /// The scouts that have failed.
    pub misses: u32,
}

impl Stranded {
    /// Whether a fresh lane has been tried in vain.
    pub fn has_missed(&self) -> bool {
        self.missed_at.is_some() || self.misses > 0
    }
}

impl<L: SendLanes> Sender<L> {
    pub(super) fn review_lanes(&mut self, health: &Health, now: Nanos) {
        let table = &self.common.table;
        let (up, spares) = (table.up(), table.spares().without(table.standbys()));
        self.stranded = up.without(health.silent).is_empty().then(|| {
            let silence = up.iter().map(|lane| self.common.silent_for(lane, now));
            self.stranded.unwrap_or(Stranded {
                since: now - silence.min().unwrap_or(0),
                missed_at: None,
                rounds: [0; 2],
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

    pub(super) fn call_off(&mut self, lane: usize, now: Nanos) {
        if self.common.table[lane].lead.attempt.is_some() {
            self.discard(lane, now);
        }
        self.common.table[lane].lead.failures = 0;
    }

    /// Spare lanes stay for as long as they stand in for others.
    fn give_back(&mut self, now: Nanos) {
        let table = &self.common.table;
        let up = table.in_phase(Phase::Up).without(table.standbys());
        for lane in up.without(up.lowest(table.width)).iter() {
            if now >= self.common.table[lane].since() + TENURE {
                self.drain(lane, now);
            }
        }
    }

    pub(super) fn drain(&mut self, lane: usize, now: Nanos) {
        self.common.table.enter(lane, Phase::Draining, now);
        self.update_scheduler();
    }

    /// The own places without a lane. Set-up tries even unfit ones, so as to say why they fail.
    fn vacancies(&self) -> LaneSet {
        match self.is_established {
            true => (self.common.table.down()).shared_with(self.common.fitness.places),
            false => self.common.table.down(),
        }
    }

    pub(super) fn start_builds(&mut self, now: Nanos) {
        if let Some(stranded) = self.stranded.filter(|_| self.is_under_way()) {
            self.send_scouts(stranded, now);
        }
        // Longest overdue first, so that no lane keeps the rate limit from the others.
        loop {
            let (vacancies, table) = (self.vacancies(), &mut self.common.table);
            let down = vacancies.shared_with(LaneSet::all(table.width)).iter();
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
            self.build(lane, label.flatten(), Attempt::default(), now);
        }
    }

    /// Whether its first lanes have been asked for.
    fn is_under_way(&self) -> bool {
        self.common.table.id(0).epoch > 0
    }

    /// A round leaves when all that are out are late, and is twice the size of the last. Neither the rate
    /// limit nor a lane's back-off holds it back.
    fn send_scouts(&mut self, mut stranded: Stranded, now: Nanos) {
        let Some(out) = self.late_scouts(now) else {
            return;
        };
        let is_first = out == 0 && stranded.misses == 0;
        let is_hurried = is_first || now < *stranded.missed_at.get_or_insert(now) + HURRY;
        let is_known = self.common.flows(0).working_since(stranded.since).is_some();
        let round = &mut stranded.rounds[usize::from(is_known)];
        // A label that is known to work needs no second try beside it.
        let first_round = if is_known { 1 } else { 2 };
        let wanted = match is_hurried {
            true => SCOUTS.min(out + (first_round << (*round).min(SCOUTS.ilog2()))),
            false => 1,
        };
        let mut has_sent = false;
        for nth in out..self.common.share.hold_scouts(wanted, now) {
            let Some(lane) = self.free_place(is_hurried, now) else {
                break;
            };
            let flows = self.common.flows(lane);
            // What is known may be wrong, so of a larger round some try new flows.
            let label = (nth < out + 2)
                .then(|| flows.working_since(stranded.since))
                .flatten();
            let _pass = flows.blind_pass().filter(|_| label.is_none());
            if label.is_none() && _pass.is_none() {
                self.common.wake_soon(now);
                break;
            }
            let scout = Attempt {
                is_hedge: nth > 0,
                _pass,
                ..Attempt::default()
            };
            self.build(lane, label, scout, now);
            has_sent = true;
        }
        if has_sent && is_hurried {
            *round += 1;
            self.common.config.rebuilds.exhaust(now);
        }
        self.stranded = Some(stranded);
    }

    /// How many are out, unless one may yet get through in time.
    fn late_scouts(&self, now: Nanos) -> Option<usize> {
        let own = (self.common.table.iter()).take(self.common.config.wiring.own_places());
        let mut scouts = own.filter_map(|state| {
            state.lead.attempt.as_ref().filter(|it| it.is_urgent)?;
            Some(Self::is_late(state, now))
        });
        scouts.try_fold(0, |count, is_late| is_late.then_some(count + 1))
    }

    /// Whether a fresh lane's probe should have been answered by now.
    pub(super) fn is_late(state: &LaneState, now: Nanos) -> bool {
        let is_unanswered = state.lead.attempt.as_ref().is_some_and(|it| !it.is_heard);
        is_unanswered && state.phase() == Phase::Probing && now >= state.since() + L::ATTEMPT
    }

    /// The one with the fewest failures, so that every member of a fused device gets its turn.
    fn free_place(&mut self, is_hurried: bool, now: Nanos) -> Option<usize> {
        let table = &self.common.table;
        let free_at = |lane: usize| match self.failed_builds {
            Some(failed) if !is_hurried => failed.latest + RETRY_LIMIT / 2,
            _ if table[lane].lead.failures > 0 => table[lane].since() + SCOUT_PACE,
            _ => 0,
        };
        let place = |lane| (free_at(lane).max(now), table[lane].lead.failures, lane);
        let (due, _, lane) = self.vacancies().iter().map(place).min()?;
        if due > now {
            self.common.wake_by(due);
        }
        (due == now).then_some(lane)
    }

    pub(super) fn build(&mut self, lane: usize, label: Option<u32>, attempt: Attempt, now: Nanos) {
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
            is_first: !self.is_established,
            ticket: Arc::downgrade(&ticket),
        }));
        table[lane].lead.attempt = Some(Attempt {
            is_urgent,
            is_narrow,
            _ticket: ticket,
            ..attempt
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

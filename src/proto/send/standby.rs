//! When a connection borrows standby NICs, and when it goes back to its own.
//!
//! A standby's lane is built, probed and fenced like any other. Only the time at which a lane that
//! has passed its probe is opened differs: a standby's waits until the own lanes are given up, and an
//! own lane then waits until it has been steady.

use super::Sender;
use super::builds::RETRY_LIMIT;
use crate::clock::{MILLISECOND, Nanos, SECOND};
use crate::lane_set::LaneSet;
use crate::proto::common::{Common, Health, WARNING_DELAY};
use crate::proto::lane_table::{Attempt, Phase};
use crate::proto::retry::backoff;
use crate::proto::transport::SendLanes;
use crate::proto::wiring::{RECEIVER, SENDER};

/// How long an own lane must answer before it takes the traffic back. It doubles with each relapse.
const STEADY: [Nanos; 2] = [2 * SECOND, 64 * SECOND];

/// A NIC that fails again this soon after its return has relapsed.
const PROBATION: Nanos = 60 * SECOND;

/// Between the probes of a lane that waits to be opened.
pub const CHECK_PACE: Nanos = 100 * MILLISECOND;

/// A pause is over, and its NIC has the traffic back, well within this time.
const LONG_LOAN: Nanos = 5 * SECOND;

#[derive(Default)]
pub struct Standby {
    loan: Option<Loan>,
    returned_at: Option<Nanos>,
    relapses: u32,
    /// Places that this loan builds only if nothing else works.
    shunned: LaneSet,
    /// Since when the receiver had heard nothing, at its last `Doubt`.
    pub doubted_since: Nanos,
}

#[derive(Clone, Copy)]
struct Loan {
    /// When the own lanes fell silent, and when standbys were first asked for.
    since: Nanos,
    called_at: Nanos,
    /// A standby's lane has been opened.
    has_moved: bool,
}

impl Standby {
    pub fn is_called(&self) -> bool {
        self.loan.is_some()
    }
}

impl<L: SendLanes> Sender<L> {
    /// After so much silence standbys are built, and after twice as much they take over.
    const CALL: Nanos = L::PATIENCE * 5 / 4;

    pub(super) fn review_standbys(&mut self, health: &Health, now: Nanos) {
        let table = &self.common.table;
        if table.standbys().is_empty() || self.has_own_lane(health) {
            return;
        }
        let own = table.up().without(table.standbys());
        if self.standby.loan.is_none() {
            self.standby.loan = self.lost_since(own, now).map(|since| Loan {
                since,
                called_at: now,
                has_moved: false,
            });
        }
        if let Some(loan) = self.standby.loan {
            self.shun_doubtful_ways();
            self.staff_rails(loan, health.silent, now);
            self.tell_of_loan(loan, now);
        }
    }

    pub(super) fn has_own_lane(&self, health: &Health) -> bool {
        let table = &self.common.table;
        !table
            .up()
            .without(table.standbys())
            .without(health.silent)
            .is_empty()
    }

    pub(super) fn has_no_port(&self) -> bool {
        (self.common.fitness.places)
            .without(self.common.table.standbys())
            .is_empty()
    }

    /// Slow firmware, a slow peer or a shortage is no sign of a dead NIC. Only what is sent in vain is.
    fn lost_since(&mut self, own: LaneSet, now: Nanos) -> Option<Nanos> {
        if self.has_no_port() {
            return Some(now);
        }
        let is_short =
            (self.failed_builds).is_some_and(|it| it.is_shortage && now < it.latest + SECOND);
        let stranded = self.stranded.filter(|_| !is_short)?;
        let are_overdue = !own.is_empty() && own.without(self.common.overdue).is_empty();
        self.common.wake_soon(now);
        let recent = |time: Nanos| Some(time).filter(|&it| it > 0 && now < it + 4 * Self::CALL);
        let alarm = recent(self.common.config.alarm.raised_at());
        if let Some(alarm) = alarm.filter(|_| !own.is_empty()) {
            return Some(stranded.since.min(alarm.saturating_sub(Self::CALL)));
        }
        let since = recent(self.standby.doubted_since)
            .unwrap_or(now)
            .min(stranded.since);
        let is_lost = now >= since + Self::CALL && (stranded.has_missed() || are_overdue);
        is_lost
            .then(|| self.common.raise_alarm(now))
            .map(|()| since)
    }

    /// A way on which one end stays is no better if that end may be the broken one.
    fn shun_doubtful_ways(&mut self) {
        let Common {
            table,
            config,
            fitness,
            ..
        } = &self.common;
        let is_mending = self.is_mending();
        let is_doubtful = |&lane: &usize| {
            let has_moved = |side| config.wiring.has_moved(lane, side);
            let has_failed = matches!(table[lane].phase(), Phase::Stopping | Phase::Fencing);
            !(has_moved(SENDER) && has_moved(RECEIVER))
                && (is_mending || has_failed || !fitness.places.contains(lane))
        };
        let doubtful = table.standbys().iter().filter(is_doubtful);
        doubtful.for_each(|lane| self.standby.shunned.insert(lane));
    }

    /// Whether an own lane answers again.
    fn is_mending(&self) -> bool {
        let own = (self.common.table.iter()).take(self.common.config.wiring.own_places());
        (own.filter_map(|state| state.lead.attempt.as_ref()))
            .any(|attempt| attempt.passed_at.is_some())
    }

    /// Each rail gets the two lanes of its best way. Firmware is slow and the stall lasts until any is
    /// up, so one has a start: that for which both ends move, since it needs no route between rails and
    /// no word of who is broken.
    fn staff_rails(&mut self, loan: Loan, silent: LaneSet, now: Nanos) {
        let Common {
            table,
            config,
            fitness,
            ..
        } = &self.common;
        let wiring = &config.wiring;
        let rails = wiring.rails().map(|it| it.shared_with(fitness.places));
        let mut rails = Vec::from_iter(rails.filter(|it| !it.is_empty()));
        if let Some(first) = rails
            .first()
            .and_then(|it| it.iter().filter(|&it| !wiring.is_twin(it)).last())
            && now < loan.called_at + 2 * L::PATIENCE
            && table[first].lead.failures == 0
            && !Self::is_late(&table[first], now)
        {
            rails = vec![LaneSet::from_iter([first])];
        }
        let (mut wanted, mut surplus) = (Vec::new(), Vec::new());
        for rail in rails {
            let working = table.in_phase(Phase::Up).shared_with(rail).without(silent);
            let best = working.iter().next();
            let is_best =
                |lane: usize| best.is_some_and(|it| wiring.places[it] == wiring.places[lane]);
            let is_worth = |&lane: &usize| match best {
                _ if is_best(lane) => true,
                _ if wiring.is_twin(lane) => false,
                _ if self.standby.shunned.contains(lane) => self.stranded.is_some(),
                // A way that is better than one which works gets one try.
                Some(best) => lane < best && table[lane].lead.failures == 0,
                None => true,
            };
            wanted.extend(rail.without(table.taken()).iter().filter(is_worth));
            surplus.extend(working.iter().filter(|&lane| !is_best(lane)));
        }
        if now < loan.called_at + 2 * L::PATIENCE {
            self.common.wake_soon(now);
        }
        wanted
            .into_iter()
            .for_each(|lane| self.build_standby(lane, now));
        surplus.into_iter().for_each(|lane| self.drain(lane, now));
    }

    /// While another lane carries the traffic, it leaves the budgets to the own lanes' return.
    fn build_standby(&mut self, lane: usize, now: Nanos) {
        let (state, config) = (&self.common.table[lane], &self.common.config);
        let (is_urgent, failures) = (self.stranded.is_some(), state.lead.failures);
        let due = match is_urgent || failures == 0 {
            true => state.lead.due,
            false => state.since() + backoff(RETRY_LIMIT, failures, STEADY[1]),
        };
        let may_spend = || match is_urgent {
            true => failures == 0 || config.rebuilds.try_spend(now),
            false => {
                config.budget.room(now) > 0
                    && (failures == 0 || config.rebuilds.try_spend_spare(now))
            }
        };
        if due > now {
            self.common.wake_by(due);
        } else if may_spend() {
            self.build(lane, None, Attempt::default(), now);
        }
    }

    /// An own lane works.
    pub(super) fn dismiss_standbys(&mut self, now: Nanos) {
        let Some(loan) = self.standby.loan.take() else {
            return;
        };
        self.standby.shunned = LaneSet::EMPTY;
        if loan.has_moved {
            self.standby.returned_at = Some(now);
        }
        for lane in self.common.table.standbys().iter() {
            self.call_off(lane, now);
            self.common.table[lane].lead.due = 0;
            if self.common.table[lane].phase() == Phase::Up {
                self.drain(lane, now);
            }
        }
    }

    /// When a lane that has passed its probes since `passed_at` may be opened.
    pub(super) fn opening_time(&self, lane: usize, passed_at: Nanos) -> Nanos {
        let table = &self.common.table;
        let is_served = !table
            .in_phase(Phase::Up)
            .shared_with(table.standbys())
            .is_empty();
        match (self.standby.loan, table.standbys().contains(lane)) {
            (Some(loan), true) if !self.has_no_port() => loan.since + 2 * Self::CALL,
            (Some(_), false) if is_served && self.stranded.is_none() => {
                passed_at + backoff(STEADY[0], self.standby.relapses, STEADY[1])
            }
            _ => 0,
        }
    }

    /// A standby has got through where the own lanes have not.
    pub(super) fn on_standby_opened(&mut self, now: Nanos) {
        let Standby {
            loan,
            returned_at,
            relapses,
            ..
        } = &mut self.standby;
        if loan
            .as_mut()
            .is_some_and(|it| !std::mem::replace(&mut it.has_moved, true))
        {
            let has_relapsed = returned_at.is_some_and(|then| now < then + PROBATION);
            *relapses = if has_relapsed { *relapses + 1 } else { 0 };
            let table = &self.common.table;
            for lane in table.up().without(table.standbys()).iter() {
                self.fence(lane, self.common.silence_evidence(lane, now), now);
            }
        }
    }

    /// Each end tells of its own ports. Of silence, the lanes that work show whose fault it is.
    fn tell_of_loan(&mut self, loan: Loan, now: Nanos) {
        let is_mending = self.is_mending();
        let common = &mut self.common;
        let borrowed = common.borrowed();
        if borrowed.is_empty() || common.is_down(SENDER) {
            return;
        } else if common.is_down(RECEIVER) {
            return common.tell_of_device(RECEIVER, "went down", now);
        }
        let delay = if is_mending { LONG_LOAN } else { WARNING_DELAY };
        // A port that has just come up has yet to be probed.
        if now < loan.since.max(common.fitness.changed_at) + delay {
            return;
        }
        let wiring = &common.config.wiring;
        let has_moved = |&side: &usize| borrowed.iter().all(|lane| wiring.has_moved(lane, side));
        let moved = Vec::from_iter([SENDER, RECEIVER].into_iter().filter(has_moved));
        match moved[..] {
            [side] => common.tell_of_device(side, "has gone silent", now),
            _ => common.tell_of_rail(now),
        }
    }
}

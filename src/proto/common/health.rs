//! Which lanes are to be suspected, and when there is no more hope of any.

use super::{Common, Config, Health};
use crate::clock::{MILLISECOND, Nanos, SECOND};
use crate::error::{Error, Result, error};
use crate::lane_set::LaneSet;
use crate::limits::SOCKET_SILENCE;
use crate::proto::events::SocketState;
use crate::proto::lane_table::LaneState;
use crate::proto::transport::{LaneFailure, Lanes};
use crate::telemetry::bulletin;

/// A peer that no lane has reached for so long draws a warning.
const BLOCKED: Nanos = 2 * SECOND;

/// How long after a port event lanes get less patience.
const ALERT: Nanos = 200 * MILLISECOND;

/// Between probes of idle lanes while a lane or the set-up socket is down.
const SWEEP: Nanos = SECOND;

impl<L: Lanes> Common<L> {
    /// Fails a working lane at the next tick, as its NIC might.
    pub fn kill(&mut self, lane: usize) -> Result<()> {
        self.check()?;
        let (name, count) = (&self.config.name, self.table.listed());
        if lane >= count {
            return Err(error!(
                InvalidArgument,
                "{name}: there is no lane {lane}, only {count} lanes"
            ));
        } else if !self.table.up().contains(lane) {
            return Err(error!(InvalidUsage, "{name}: lane {lane} is already down"));
        }
        self.killed.insert(lane);
        Ok(())
    }

    /// A half that has ended has no use for them.
    pub(in crate::proto) fn take_failure(&mut self) -> Option<LaneFailure> {
        if self.ended.is_some() {
            while self.lanes.take_failure().is_some() {}
            return None;
        }
        let Some(lane) = self.killed.iter().next() else {
            let mut failure = self.lanes.take_failure()?;
            // A standby that has just been barred may lack a key that other members have. Word of
            // that comes long before its lane has failed a few times.
            let is_standby = self.table.standbys().contains(failure.lane);
            failure.fatal &= !is_standby || self.table[failure.lane].lead.flaps >= 3;
            return Some(failure);
        };
        self.killed.remove(lane);
        Some(LaneFailure {
            lane,
            evidence: "a drill killed it".into(),
            fatal: false,
        })
    }

    pub(in crate::proto) fn on_socket(&mut self, state: SocketState) {
        if std::mem::replace(&mut self.socket, state) != state {
            self.swept_at = 0;
        }
    }

    pub(super) fn patience(&self, now: Nanos) -> Nanos {
        if now < self.alert_until {
            L::PATIENCE / 4
        } else {
            L::PATIENCE
        }
    }

    /// The lanes must have been polled since `now` was read. `leeway` is how long a lane may be
    /// silent because of what it carries.
    pub(in crate::proto) fn examine(
        &mut self,
        now: Nanos,
        leeway: impl Fn(usize, &LaneState) -> Nanos,
    ) -> Health {
        let changes = self.lanes.port_changes();
        let port_event = std::mem::replace(&mut self.port_changes, changes) != changes;
        if port_event {
            (self.alert_until, self.swept_at) = (now + ALERT, 0);
        }
        let is_whole = self.table.is_whole();
        // Idle lanes say nothing by themselves, and now it matters whether any of them works.
        let in_doubt =
            port_event || self.socket != SocketState::Up || !is_whole || !self.overdue.is_empty();
        // Another connection's fault may lie on their paths too.
        self.is_doubted |= (self.config.flows.iter()).any(|it| it.fault_at() > self.last_tick);
        self.is_doubted |= self.config.alarm.raised_at() > self.last_tick;
        let pace = if self.is_doubted { L::PATIENCE } else { SWEEP };
        if (in_doubt || self.is_doubted) && now >= self.swept_at + pace {
            (self.table.up().iter()).for_each(|lane| self.lanes.probe(lane, false));
            (self.swept_at, self.is_doubted) = (now, false);
        } else if self.is_doubted {
            self.wake_by(self.swept_at + pace);
        }

        let patience = self.patience(now);
        // If the peer has gone, what a lane carries no longer excuses its silence.
        let excused = self.socket != SocketState::Gone;
        let leeway = |lane| {
            if excused {
                leeway(lane, &self.table[lane]) / (L::PATIENCE / patience)
            } else {
                0
            }
        };
        let lanes = (self.table.up(), &self.config.flows[0].crowd);
        let findings = self
            .watchdog
            .check(&mut self.lanes, lanes, now, patience, leeway);
        if !findings.waiting.is_empty() {
            self.wake_soon(now);
        }
        for lane in findings.heard.iter() {
            (self.flows(lane)).on_heard(self.table[lane].ends.label, self.last_tick);
        }
        self.overdue = findings.overdue;
        let outage = self.table.up().without(findings.overdue).is_empty();
        self.outage_since = outage.then(|| self.outage_since.unwrap_or(now));
        self.tell_if_blocked(
            outage && self.table.has_been_up() && !self.seems_gone(),
            now,
        );

        // Scouts need places. The last lane is kept, unless it is the only one there can be.
        let needs_place = self.table.down().len() < 2 && self.table.up().len() > 1;
        let is_standby = |lane| self.table.standbys().contains(lane);
        let volunteer =
            (findings.volunteer).filter(|&it| is_whole || needs_place || is_standby(it));
        let may_fence = self.config.failover;
        Health {
            suspects: if may_fence {
                findings.dead
            } else {
                LaneSet::EMPTY
            },
            volunteer: volunteer.filter(|_| may_fence),
            waiting: findings.waiting,
            silent: findings.silent,
            port_event: port_event || self.fitness.changed_at > self.last_tick,
        }
    }

    /// A peer that dies with unread data resets its socket, and is given up only after many refusals.
    pub(in crate::proto) fn seems_gone(&self) -> bool {
        self.socket == SocketState::Gone
            || self.socket == SocketState::Refused && self.outage_since.is_some()
    }

    /// One warning serves all connections with the peer, and one line ends it.
    fn tell_if_blocked(&mut self, is_blocked: bool, now: Nanos) {
        let Config { peer, wiring, .. } = &self.config;
        if !is_blocked {
            if let Some((_, true)) = self.blocked.take()
                && bulletin::is_newly_mended(peer, now)
            {
                log::info!("{peer} can be reached again");
            }
            return;
        }
        let (since, is_told) = self.blocked.get_or_insert((now, false));
        *is_told |= now >= *since + BLOCKED;
        if *is_told && bulletin::is_newly_broken(peer, now) {
            let [own, theirs] = [self.side, 1 - self.side].map(|side| &wiring.ends[side].device);
            log::warn!(
                "{peer} is blocked: nothing has passed between its {theirs} and this {own} for {} s; run `braid why`",
                (now - *since) / SECOND
            );
        }
    }

    pub(in crate::proto) fn blocked_for(&self, now: Nanos) -> Option<Nanos> {
        self.blocked.map(|(since, _)| now.saturating_sub(since))
    }

    /// Has its idle lanes probed, so that a fault on them shows.
    pub fn doubt(&mut self) {
        self.is_doubted = true;
    }

    /// Whether a lane that is up has long had no answer, or has lost its port.
    pub(in crate::proto) fn is_mute(&self, lane: usize) -> bool {
        let member = self.config.wiring.places[lane][self.side];
        self.unfit(self.side) >> member & 1 != 0
            || self.overdue.contains(lane) && self.silent_for(lane, L::now()) >= SECOND
    }

    pub(in crate::proto) fn silent_for(&self, lane: usize, now: Nanos) -> Nanos {
        self.watchdog.silent_for(lane, now)
    }

    pub(in crate::proto) fn leeway_for_queues(&self, lane: usize, now: Nanos) -> Nanos {
        self.watchdog.leeway(lane, self.patience(now))
    }

    pub(in crate::proto) fn silence_evidence(&self, lane: usize, now: Nanos) -> String {
        format!(
            "nothing was acknowledged for {} ms",
            self.silent_for(lane, now) / MILLISECOND
        )
    }

    /// The error, if no lane works and there is no more hope of one. A peer that merely does not
    /// answer may be stopped in a debugger, so `failing`, a lane that lately could not be built, must
    /// show that the paths are dead.
    pub(in crate::proto) fn hopeless(
        &mut self,
        now: Nanos,
        failing: Option<usize>,
    ) -> Option<Error> {
        let since = self.outage_since.as_mut()?;
        // Without failover nothing is attempted, and only silence makes an outage.
        let (attempts_fail, evidence) = match self.config.failover {
            true => (
                failing.is_some(),
                failing.map_or("", |lane| &self.table[lane].evidence),
            ),
            false => (true, "nothing is acknowledged"),
        };
        if self.socket == SocketState::Up && !attempts_fail {
            // Waiting for the peer is no outage, but the socket may be dead and not yet know it.
            let doubt = SOCKET_SILENCE.min(self.config.outage_timeout / 2);
            *since = now.saturating_sub(doubt).max(*since);
        }
        let lasted = now.saturating_sub(*since);
        let (name, seconds) = (&self.config.name, lasted / SECOND);
        match self.socket {
            SocketState::Gone => Some(error!(
                Remote,
                "{name}: the peer has gone without a goodbye: its set-up socket is closed and \
                 no lane answers; look in the peer's log for why it exited"
            )),
            _ if lasted < self.config.outage_timeout => None,
            SocketState::Lost | SocketState::Refused => Some(error!(
                Remote,
                "{name}: no lane has worked for {seconds} s and the peer's machine cannot be reached; \
                 check that it is up and its links are, or raise NCCL_BRAID_OUTAGE_TIMEOUT"
            )),
            SocketState::Up => attempts_fail.then(|| {
                error!(
                    Remote,
                    "{name}: no lane has worked for {seconds} s, though the peer answers on the set-up \
                     socket; last: {evidence}; check both ports and the switches between, or raise \
                     NCCL_BRAID_OUTAGE_TIMEOUT"
                )
            }),
        }
    }

    /// The error, if fresh lanes have passed their probes and then died for too long.
    pub(in crate::proto) fn starvation(&self, evidence: &str) -> Option<Error> {
        let lasted = self.ticked_at - self.starved_since?;
        let (name, seconds) = (&self.config.name, lasted / SECOND);
        (lasted >= self.config.outage_timeout).then(|| {
            error!(
                Remote,
                "{name}: no payload has arrived for {seconds} s, though new lanes pass their probes; \
                 last: {evidence}; check the switches between, or raise NCCL_BRAID_OUTAGE_TIMEOUT"
            )
        })
    }

    /// The error for a lane's failure, unless another lane can take over.
    pub(in crate::proto) fn unrecoverable(&self, failure: &LaneFailure) -> Option<Error> {
        let (name, LaneFailure { lane, evidence, .. }) = (&self.config.name, failure);
        if failure.fatal {
            Some(error!(
                Remote,
                "{name}: lane {lane} failed: {evidence}; another lane would fail alike, so check that \
                 no buffer was freed or deregistered while in use"
            ))
        } else {
            let remedy = "with NCCL_BRAID_FAILOVER=1 another lane would take over";
            (!self.config.failover)
                .then(|| error!(Remote, "{name}: lane {lane} failed: {evidence}; {remedy}"))
        }
    }
}

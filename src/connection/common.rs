//! What both halves do alike: watch lanes, speak to the peer, and end.

use super::allowance::Allowance;
use super::pacing::Repeat;
use super::silence::Watchdog;
use super::{Config, Link, Output};
use crate::clock::{MILLISECOND, Nanos, SECOND};
use crate::error::{Error, ErrorKind, Result, error};
use crate::lane_set::LaneSet;
use crate::limits::SOCKET_SILENCE;
use crate::transport::{LaneFailure, Lanes, Note, Parting};

/// Between upkeeps of a half with nothing in flight.
pub const IDLE_PACE: Nanos = 100 * MILLISECOND;

/// How long after a port event lanes get less patience.
const ALERT: Nanos = 200 * MILLISECOND;

/// Between probes of idle lanes while a lane or the set-up socket is down.
const SWEEP: Nanos = SECOND;

/// An upkeep is never this late in a process that is running.
const STOPPED: Nanos = SECOND;

/// How long a goodbye is repeated.
const LINGER: Nanos = 10 * SECOND;

struct Goodbye {
    parting: Parting,
    repeat: Repeat,
    deadline: Nanos,
}

/// What a look at the lanes found.
#[derive(Default)]
pub struct Health {
    /// Lanes to fence.
    pub suspects: LaneSet,
    /// Lanes with something in flight.
    pub waiting: LaneSet,
    /// No lane is known to work.
    pub outage: bool,
    pub port_event: bool,
}

pub struct Common<L: Lanes> {
    pub(super) lanes: L,
    pub allowance: Allowance,
    /// Why nothing more can be started. Once it is set, no lane touches the host's memory.
    pub(super) ended: Option<Error>,
    /// Lanes that have passed their probe and are not being fenced.
    pub(super) up: LaneSet,
    /// The lanes after so many are spare, and have never been built.
    pub(super) lane_count: usize,
    pub(super) config: Config,
    pub(super) link: Link,
    pub(super) watchdog: Watchdog,
    pub outputs: Vec<Output<L::Lane>>,
    /// The time by which the upkeep in progress wants the next.
    next_upkeep: Nanos,
    overdue: LaneSet,
    /// Lanes that a drill has killed, and that upkeep has yet to hear of.
    killed: LaneSet,
    outage_since: Option<Nanos>,
    port_changes: u64,
    alert_until: Nanos,
    next_sweep: Nanos,
    note_lane: usize,
    goodbye: Option<Goodbye>,
    peer_has_left: bool,
    /// A host, at either end, closed it before anything else ended it.
    was_closed: bool,
}

impl<L: Lanes> Common<L> {
    pub(super) fn new(lanes: L, config: Config) -> Self {
        Self {
            allowance: Allowance::revoked(lanes.now()),
            ended: None,
            up: LaneSet::EMPTY,
            lane_count: lanes.count() - config.spare_lanes,
            config,
            link: Link::Up,
            watchdog: Watchdog::new(lanes.count()),
            outputs: Vec::new(),
            next_upkeep: 0,
            overdue: LaneSet::EMPTY,
            killed: LaneSet::EMPTY,
            outage_since: None,
            port_changes: lanes.port_changes(),
            alert_until: 0,
            next_sweep: 0,
            note_lane: 0,
            goodbye: None,
            peer_has_left: false,
            was_closed: false,
            lanes,
        }
    }

    pub fn lane_count(&self) -> usize {
        self.lane_count
    }

    #[inline]
    pub fn check(&self) -> Result<()> {
        self.ended
            .as_ref()
            .map_or(Ok(()), |error| Err(error.clone()))
    }

    /// Why it ended, unless that is only that a host closed it.
    pub fn failure(&self) -> Option<&Error> {
        self.ended.as_ref().filter(|_| !self.was_closed)
    }

    pub fn sockets(&self) -> Option<&[libc::pollfd]> {
        self.lanes.sockets()
    }

    /// Fails a working lane at the next upkeep, as its NIC might.
    pub fn kill(&mut self, lane: usize) -> Result<()> {
        self.check()?;
        let (name, count) = (&self.config.name, self.lane_count);
        if lane >= count {
            return Err(error!(
                InvalidArgument,
                "{name}: there is no lane {lane}, only {count} lanes"
            ));
        } else if !self.up.contains(lane) {
            return Err(error!(InvalidUsage, "{name}: lane {lane} is already down"));
        }
        self.killed.insert(lane);
        Ok(())
    }

    pub(super) fn take_failure(&mut self) -> Option<LaneFailure> {
        let Some(lane) = self.killed.iter().next() else {
            return self.lanes.take_failure();
        };
        self.killed.remove(lane);
        Some(LaneFailure {
            lane,
            evidence: "a drill killed it".into(),
            fatal: false,
        })
    }

    /// Ends a call that has checked everything. `is_clear` is the half's own word on a usual post.
    #[inline(always)]
    pub(super) fn renew_allowance(&mut self, is_clear: impl FnOnce(&Self) -> bool) {
        if !L::COPIES {
            let posts = self.ended.is_none() && !self.lanes.has_failures() && is_clear(self);
            self.allowance.renew(posts, self.lanes.can_glance());
        }
    }

    /// Whether the half has ended and has nothing more to say.
    pub fn is_finished(&self) -> bool {
        self.ended.is_some() && self.goodbye.is_none()
    }

    pub(super) fn begin_upkeep(&mut self) -> Nanos {
        self.allowance.revoke();
        self.lanes.check_ports();
        let now = self.lanes.now();
        // This process was stopped. It tried nothing meanwhile, so that time counts towards no limit.
        let missed = now.saturating_sub(self.next_upkeep);
        if missed > STOPPED {
            self.outage_since = self.outage_since.map(|since| now.min(since + missed));
            if let Some(goodbye) = &mut self.goodbye {
                goodbye.deadline = (goodbye.deadline + missed).min(now + LINGER);
            }
        }
        self.next_upkeep = now + IDLE_PACE;
        now
    }

    pub(super) fn wake_by(&mut self, time: Nanos) {
        self.next_upkeep = self.next_upkeep.min(time);
    }

    /// For something that only polling will show.
    pub(super) fn wake_soon(&mut self, now: Nanos) {
        self.wake_by(now + (self.patience(now) / 8).min(10 * MILLISECOND));
    }

    pub(super) fn end_upkeep(&self) -> Nanos {
        self.next_upkeep
    }

    /// Says a note on the set-up socket and on a lane, since either may have failed.
    pub(super) fn say(&mut self, note: Note) {
        self.outputs.push(Output::Note(note));
        let about_fresh_lane = matches!(note, Note::Ready(_) | Note::Open(_));
        if about_fresh_lane && self.link == Link::Up {
            return;
        }
        let healthy = self.up.without(self.overdue).next_from(self.note_lane);
        if let Some(lane) = healthy.or(self.up.next_from(self.note_lane)) {
            self.lanes.send_note(lane, &note);
            self.note_lane = lane + 1;
        }
    }

    /// Says a note that awaits an answer, if it is time to.
    pub(super) fn repeat(
        &mut self,
        repeat: &mut Repeat,
        now: Nanos,
        note: impl FnOnce(&Self) -> Note,
    ) {
        if repeat.is_due(now) {
            self.say(note(self));
        }
        self.wake_by(repeat.due);
    }

    pub(super) fn take_lane_notes(&mut self) -> Vec<Note> {
        let mut notes = Vec::new();
        self.lanes.take_notes(&mut notes);
        notes
    }

    pub(super) fn is_ours(&self, note: &Note) -> bool {
        note.subject().is_none_or(|id| id.lane < self.lanes.count())
    }

    pub(super) fn discard(&mut self, lane: usize) {
        self.outputs
            .extend(self.lanes.remove(lane).map(Output::Discard));
    }

    pub(super) fn on_link(&mut self, link: Link) {
        if std::mem::replace(&mut self.link, link) != link {
            self.next_sweep = 0;
        }
    }

    fn patience(&self, now: Nanos) -> Nanos {
        if now < self.alert_until {
            L::PATIENCE / 4
        } else {
            L::PATIENCE
        }
    }

    /// The lanes must have been polled since `now` was read. `allowance` is how much longer than
    /// usual a lane may be silent.
    pub(super) fn examine(&mut self, now: Nanos, allowance: impl Fn(usize) -> Nanos) -> Health {
        let changes = self.lanes.port_changes();
        let port_event = std::mem::replace(&mut self.port_changes, changes) != changes;
        if port_event {
            (self.alert_until, self.next_sweep) = (now + ALERT, 0);
        }
        let all_up = self.up.len() == self.lane_count;
        // Idle lanes say nothing by themselves, and now it matters whether any of them works.
        let in_doubt = port_event || self.link != Link::Up || !all_up || !self.overdue.is_empty();
        if in_doubt && now >= self.next_sweep {
            self.up
                .iter()
                .for_each(|lane| self.lanes.probe(lane, false));
            self.next_sweep = now + SWEEP;
        }

        let patience = self.patience(now);
        // If the peer has gone, what a lane carries no longer excuses its silence.
        let excused = self.link != Link::Refused;
        let allowance = |lane| {
            if excused {
                allowance(lane) / (L::PATIENCE / patience)
            } else {
                0
            }
        };
        let findings = self
            .watchdog
            .check(&mut self.lanes, self.up, now, patience, allowance);
        if !findings.waiting.is_empty() {
            self.wake_soon(now);
        }
        self.overdue = findings.overdue;
        let outage = self.up.without(findings.overdue).is_empty();
        self.outage_since = outage.then(|| self.outage_since.unwrap_or(now));

        let mut suspects = findings.dead;
        if let Some(lane) = findings.volunteer.filter(|_| all_up) {
            suspects.insert(lane);
        }
        Health {
            suspects: if self.config.failover {
                suspects
            } else {
                LaneSet::EMPTY
            },
            waiting: findings.waiting,
            outage,
            port_event,
        }
    }

    pub(super) fn is_in_outage(&self) -> bool {
        self.outage_since.is_some()
    }

    pub(super) fn silence_evidence(&self, lane: usize, now: Nanos) -> String {
        format!(
            "nothing was acknowledged for {} ms",
            self.watchdog.silent_for(lane, now) / MILLISECOND
        )
    }

    /// The error, if no lane works and there is no more hope of one. A peer that merely does not
    /// answer may be stopped in a debugger, so `attempts_fail` must show that the paths are dead.
    pub(super) fn hopeless(
        &mut self,
        now: Nanos,
        attempts_fail: bool,
        evidence: &str,
    ) -> Option<Error> {
        let since = self.outage_since.as_mut()?;
        // Without failover nothing is attempted, and only silence makes an outage.
        let (attempts_fail, evidence) = match self.config.failover {
            true => (attempts_fail, evidence),
            false => (true, "nothing is acknowledged"),
        };
        if self.link == Link::Up && !attempts_fail {
            // Waiting for the peer is no outage, but the socket may be dead and not yet know it.
            let doubt = SOCKET_SILENCE.min(self.config.outage_timeout / 2);
            *since = now.saturating_sub(doubt).max(*since);
        }
        let lasted = now.saturating_sub(*since);
        let (name, seconds) = (&self.config.name, lasted / SECOND);
        match self.link {
            Link::Refused => Some(error!(
                Remote,
                "{name}: the peer has gone without a goodbye: its machine refuses the connection and \
                 no lane answers; look in the peer's log for why it exited"
            )),
            _ if lasted < self.config.outage_timeout => None,
            Link::Lost => Some(error!(
                Remote,
                "{name}: no lane has worked for {seconds} s and the peer's machine cannot be reached; \
                 check that it is up and its links are, or raise NCCL_BRAID_OUTAGE_TIMEOUT"
            )),
            Link::Up => attempts_fail.then(|| {
                error!(
                    Remote,
                    "{name}: no lane has worked for {seconds} s, though the peer answers on the set-up \
                     socket; last: {evidence}; check both ports and the switches between, or raise \
                     NCCL_BRAID_OUTAGE_TIMEOUT"
                )
            }),
        }
    }

    /// The error for a lane's failure, unless another lane can take over.
    pub(super) fn unrecoverable(&self, lane: usize, evidence: &str, fatal: bool) -> Option<Error> {
        let name = &self.config.name;
        if fatal {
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

    pub(super) fn aborted(&self) -> Error {
        let name = &self.config.name;
        error!(
            InvalidUsage,
            "{name}: aborted, because memory was deregistered while a transfer used it"
        )
    }

    /// Answers the peer's goodbye, and returns the error for what can now never finish.
    pub(super) fn on_goodbye(&mut self, parting: Parting) -> Error {
        self.say(Note::Farewell);
        self.on_farewell();
        self.was_closed |= self.ended.is_none() && parting == Parting::Closed;
        let name = &self.config.name;
        match parting {
            Parting::Closed => error!(Remote, "{name}: the peer has closed the connection"),
            Parting::Failed(ErrorKind::InvalidUsage) => error!(
                InvalidUsage,
                "{name}: a message was longer than its receive; the peer's log has the sizes"
            ),
            Parting::Failed(_) => error!(
                Remote,
                "{name}: the peer's end has failed; its log says why"
            ),
        }
    }

    pub(super) fn on_farewell(&mut self) {
        (self.peer_has_left, self.goodbye) = (true, None);
    }

    /// Ends the half and stops every lane before it returns.
    #[cold]
    pub(super) fn fail(&mut self, error: Error, parting: Parting) -> Error {
        self.up = LaneSet::EMPTY;
        (0..self.lanes.count()).for_each(|lane| drop(self.lanes.remove(lane)));
        self.end(error, parting)
    }

    /// Ends a half that has nothing in flight. Its lanes stay, to carry the goodbye.
    pub(super) fn end(&mut self, error: Error, parting: Parting) -> Error {
        self.was_closed |= self.ended.is_none() && parting == Parting::Closed;
        self.allowance.revoke();
        if self.ended.is_none() && !self.peer_has_left {
            let deadline = self.lanes.now() + LINGER;
            self.goodbye = Some(Goodbye {
                parting,
                repeat: Repeat::default(),
                deadline,
            });
        }
        self.ended.get_or_insert(error).clone()
    }

    #[cold]
    pub(super) fn break_down(&mut self, error: Error) -> Error {
        let parting = Parting::Failed(error.kind());
        self.fail(error, parting)
    }

    pub(super) fn closed(&self) -> Error {
        error!(
            InvalidUsage,
            "{}: the connection is closed", self.config.name
        )
    }

    /// The upkeep of a half that has ended. `finals` go before each goodbye.
    pub(super) fn take_leave(&mut self, now: Nanos, finals: impl Iterator<Item = Note>) {
        while self.lanes.take_failure().is_some() {}
        self.goodbye
            .take_if(|goodbye| now >= goodbye.deadline || self.link == Link::Refused);
        let Some(goodbye) = &mut self.goodbye else {
            return;
        };
        let (due, parting) = (goodbye.repeat.is_due(now), goodbye.parting);
        self.next_upkeep = self.next_upkeep.min(goodbye.repeat.due);
        if due {
            finals
                .chain([Note::Goodbye(parting)])
                .for_each(|note| self.say(note));
        }
    }
}

#[cold]
pub fn too_long(name: &str, sent: u32, room: u32) -> Error {
    error!(
        InvalidUsage,
        "{name}: a message of {sent} bytes is longer than its receive of {room}; check that all ranks \
         agree on the collective's size and on NCCL_PROTO and NCCL_ALGO"
    )
}

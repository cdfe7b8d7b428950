//! What both halves do alike. This file times their ticks, speaks to the peer and moves lanes in and
//! out; `health` judges the lanes, `nics` follows the ports, and `ending` ends the half.

mod ending;
mod health;
mod nics;

use std::sync::{Arc, OnceLock};

use nics::Fitness;
pub use nics::WARNING_DELAY;

use super::alarm::Alarm;
use super::budget::{Budget, Share};
use super::events::{Output, SocketState};
use super::flows::Flows;
use super::lane_table::{LaneTable, Phase};
use super::note::{LaneId, Note, Parting};
use super::retry::{RebuildBudget, Repeat};
use super::silence::Watchdog;
use super::transport::Lanes;
use super::wiring::Wiring;
use crate::clock::{MILLISECOND, Nanos, SECOND};
use crate::error::{Error, Result, error};
use crate::lane_set::LaneSet;

/// Between ticks of a half with nothing in flight.
const IDLE_PACE: Nanos = 100 * MILLISECOND;

/// A tick is never this late in a process that is running.
const STOPPED: Nanos = SECOND;

#[derive(Clone)]
pub struct Config {
    /// Both ends, for log lines.
    pub name: String,
    /// The peer's rank and host, likewise.
    pub peer: String,
    pub failover: bool,
    /// It starts with so many, and keeps them. Other places are filled on demand.
    pub first_lanes: usize,
    pub outage_timeout: Nanos,
    pub rebuilds: Arc<RebuildBudget>,
    pub budget: Arc<Budget>,
    pub alarm: Arc<Alarm>,
    pub wiring: Wiring,
    /// One for each pair of members, which the own lanes take in turn.
    pub flows: Vec<Arc<Flows>>,
    /// For the warning, should this end's standbys be none or all down.
    pub why_no_standby: &'static str,
}

#[cfg(any(test, feature = "fuzzing"))]
impl Config {
    /// For a connection that shares nothing with others.
    pub fn alone(name: &str, first_lanes: usize, places: usize) -> Self {
        Self {
            name: name.into(),
            peer: "the peer".into(),
            failover: true,
            first_lanes,
            outage_timeout: 300 * SECOND,
            rebuilds: Arc::default(),
            budget: Budget::new(1 << 17, 1),
            alarm: Arc::default(),
            wiring: Wiring::plain(places, [0, 0]),
            flows: vec![Flows::new(false)],
            why_no_standby: "it is alone",
        }
    }
}

/// What a look at the lanes found.
pub struct Health {
    /// Lanes that have been silent for too long while another got through.
    pub suspects: LaneSet,
    /// One to replace because all are silent, so that a fresh lane is the only probe left.
    pub volunteer: Option<usize>,
    /// Lanes with something in flight.
    pub waiting: LaneSet,
    /// Those of them that have had no answer for a while, be they dead, paused or slow.
    pub silent: LaneSet,
    pub port_event: bool,
}

/// A goodbye that has not been answered.
#[derive(Clone, Copy)]
struct Goodbye {
    parting: Parting,
    repeat: Repeat,
    deadline: Nanos,
}

pub struct Common<L: Lanes> {
    pub lanes: L,
    pub table: LaneTable,
    pub outputs: Vec<Output<L::Lane>>,
    /// Why nothing more can be started.
    pub(super) ended: Option<Error>,
    pub config: Config,
    pub(super) side: usize,
    pub(super) fitness: Fitness,
    /// What standbys' lanes learn says nothing of the own paths.
    standby_flows: OnceLock<Arc<Flows>>,
    pub(super) share: Share,
    pub(super) socket: SocketState,
    /// Something says that its idle lanes may be dead.
    pub(super) is_doubted: bool,
    /// Its host always has receives posted, so a request's age says nothing of the peer.
    pub is_endpoint: bool,
    /// Since when its fences have been in vain, if they have.
    pub(super) starved_since: Option<Nanos>,
    /// Each `Stop` that no `Stopped` has answered.
    stops: usize,
    /// A lane could not be stopped, and may still touch memory.
    stop_failure: Option<Error>,
    watchdog: Watchdog,
    /// When the tick in progress began, and the one before.
    ticked_at: Nanos,
    last_tick: Nanos,
    /// The time by which the tick in progress wants the next.
    next_tick: Nanos,
    pub(super) overdue: LaneSet,
    /// Lanes that a drill has killed, and that no tick has heard of yet.
    killed: LaneSet,
    outage_since: Option<Nanos>,
    /// Since when no lane has been answered, and whether this half has had the log told so.
    blocked: Option<(Nanos, bool)>,
    port_changes: u64,
    alert_until: Nanos,
    swept_at: Nanos,
    note_lane: usize,
    goodbye: Option<Goodbye>,
    peer_has_left: bool,
    /// A host, at either end, closed it before anything else ended it.
    was_closed: bool,
}

impl<L: Lanes> Common<L> {
    pub(super) fn new(lanes: L, config: Config, side: usize) -> Self {
        Self {
            table: LaneTable::new(
                lanes.count(),
                config.wiring.own_places(),
                config.first_lanes,
            ),
            side,
            fitness: Fitness::new(lanes.count()),
            standby_flows: OnceLock::new(),
            outputs: Vec::new(),
            ended: None,
            share: Share::new(config.budget.clone(), config.first_lanes),
            config,
            socket: SocketState::Up,
            is_doubted: false,
            is_endpoint: false,
            starved_since: None,
            stops: 0,
            stop_failure: None,
            watchdog: Watchdog::new(lanes.count()),
            ticked_at: 0,
            last_tick: 0,
            next_tick: 0,
            overdue: LaneSet::EMPTY,
            killed: LaneSet::EMPTY,
            outage_since: None,
            blocked: None,
            port_changes: lanes.port_changes(),
            alert_until: 0,
            swept_at: 0,
            note_lane: 0,
            goodbye: None,
            peer_has_left: false,
            was_closed: false,
            lanes,
        }
    }

    #[inline]
    pub(super) fn needs_tick(&self) -> bool {
        self.lanes.has_failures() || !self.outputs.is_empty()
    }

    pub(super) fn flows(&self, lane: usize) -> &Flows {
        match self.table.standbys().contains(lane) {
            true => self.standby_flows.get_or_init(|| Flows::new(false)),
            false => &self.config.flows[lane % self.config.flows.len()],
        }
    }

    /// Whether all is well, it has no lane to give back, and the last tick found nothing in flight.
    pub fn is_at_rest(&self) -> bool {
        self.ended.is_none()
            && self.socket == SocketState::Up
            && self.table.up() == LaneSet::all(self.share.first())
            && self.table.width == self.share.first()
            && self.next_tick == self.ticked_at + IDLE_PACE
    }

    pub(super) fn begin_tick(&mut self, now: Nanos) {
        self.lanes.on_tick();
        // This process was stopped. It tried nothing meanwhile, so that time counts towards no limit.
        let missed = now.saturating_sub(self.next_tick);
        if missed > STOPPED {
            for since in [&mut self.outage_since, &mut self.starved_since] {
                *since = since.map(|since| now.min(since + missed));
            }
            self.postpone_goodbye(missed, now);
        }
        self.last_tick = std::mem::replace(&mut self.ticked_at, now);
        self.next_tick = now + IDLE_PACE;
    }

    pub(super) fn wake_by(&mut self, time: Nanos) {
        self.next_tick = self.next_tick.min(time);
    }

    /// For something that only polling will show.
    pub(super) fn wake_soon(&mut self, now: Nanos) {
        self.wake_by(now + (self.patience(now) / 8).min(10 * MILLISECOND));
    }

    pub(super) fn next_tick(&self) -> Nanos {
        self.next_tick
    }

    /// Says a note on the set-up socket and on a lane, since either may have failed.
    pub(super) fn say(&mut self, note: Note) {
        self.outputs.push(Output::Note(note));
        if !note.is_pressing() && self.socket == SocketState::Up {
            return;
        }
        let up = self.table.up();
        let healthy = up.shared_with(self.fitness.places).without(self.overdue);
        let healthy = healthy.next_from(self.note_lane);
        if let Some(lane) = healthy.or(up.next_from(self.note_lane)) {
            self.lanes.send_note(lane, &note);
            self.note_lane = lane + 1;
        }
    }

    /// Whether it is time to say again a note that awaits an answer.
    pub(super) fn is_due(&mut self, repeat: &mut Repeat, now: Nanos) -> bool {
        let is_due = repeat.is_due(now);
        self.wake_by(repeat.due);
        is_due
    }

    /// Says the note of a lane's phase, if it is time to.
    pub(super) fn repeat(
        &mut self,
        lane: usize,
        now: Nanos,
        note: impl FnOnce(&L, LaneId) -> Note,
    ) {
        if self.table[lane].repeat.is_due(now) {
            self.say(note(&self.lanes, self.table.id(lane)));
        }
        self.wake_by(self.table[lane].repeat.due);
    }

    pub(super) fn take_lane_notes(&mut self) -> Vec<Note> {
        let mut notes = Vec::new();
        self.lanes.take_notes(&mut notes);
        notes
    }

    pub(super) fn on_build_failed(&self, why: &Error, now: Nanos) {
        if why.is_shortage() {
            self.share.on_shortage(now);
        }
    }

    /// The lane has passed its probe, for which it has `waited` at least so long.
    pub(super) fn open(&mut self, lane: usize, waited: Nanos, now: Nanos) {
        self.table.enter(lane, Phase::Up, now);
        self.watchdog.admit(lane, waited, now);
        let state = &mut self.table[lane];
        state.recoveries += u32::from(state.recoveries < state.fences);
    }

    pub(super) fn begin_fence(&mut self, lane: usize, now: Nanos) {
        self.table.enter(lane, Phase::Stopping, now);
        self.lanes.on_fence(lane);
        self.stop(lane);
    }

    /// Stopping a queue pair waits for firmware, so it is left to the control plane.
    pub(super) fn stop(&mut self, lane: usize) {
        if let Some(removed) = self.lanes.remove(lane) {
            (self.outputs).push(Output::Stop(self.table.id(lane), removed));
            self.stops += 1;
        }
    }

    /// Returns whether a fence can now go on.
    pub(super) fn on_stopped(&mut self, id: LaneId, outcome: Result<()>) -> bool {
        self.stops -= 1;
        if let Err(why) = outcome {
            let error = error!(
                System,
                "{}: lane {} cannot be stopped: {why}; the NIC may still use this connection's \
                 buffers, so do not use them again, and see the kernel's log",
                self.config.name,
                id.lane
            );
            error.report();
            self.stop_failure.get_or_insert(error.clone());
            self.break_down(error);
        }
        self.table.phase_of(id) == Some(Phase::Stopping)
    }
}

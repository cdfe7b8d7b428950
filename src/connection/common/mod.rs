//! What both halves do alike. This file paces their upkeep and speaks to the peer.

mod ending;
mod health;

use ending::Goodbye;
pub use ending::too_long;

use super::allowance::Allowance;
use super::pacing::Repeat;
use super::silence::Watchdog;
use super::{Config, Link, Output};
use crate::clock::{MILLISECOND, Nanos, SECOND};
use crate::error::Error;
use crate::lane_set::LaneSet;
use crate::transport::{Lanes, Note};

/// Between upkeeps of a half with nothing in flight.
const IDLE_PACE: Nanos = 100 * MILLISECOND;

/// An upkeep is never this late in a process that is running.
const STOPPED: Nanos = SECOND;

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

    pub fn sockets(&self) -> Option<&[libc::pollfd]> {
        self.lanes.sockets()
    }

    /// Ends a call that has checked everything. `is_clear` is the half's own word on a usual post.
    #[inline(always)]
    pub(super) fn renew_allowance(&mut self, is_clear: impl FnOnce(&Self) -> bool) {
        if !L::COPIES {
            let posts = self.ended.is_none() && !self.lanes.has_failures() && is_clear(self);
            self.allowance.renew(posts, self.lanes.can_glance());
        }
    }

    pub(super) fn begin_upkeep(&mut self) -> Nanos {
        self.allowance.revoke();
        self.lanes.begin_upkeep();
        let now = self.lanes.now();
        // This process was stopped. It tried nothing meanwhile, so that time counts towards no limit.
        let missed = now.saturating_sub(self.next_upkeep);
        if missed > STOPPED {
            self.outage_since = self.outage_since.map(|since| now.min(since + missed));
            if let Some(goodbye) = &mut self.goodbye {
                goodbye.postpone(missed, now);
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
}

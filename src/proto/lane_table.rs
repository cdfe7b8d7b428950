//! The state of each lane. It is kept nowhere else: the scheduler and telemetry follow this table.
//!
//! ```text
//!            sender                               receiver
//!   Down -> Building -> Probing    <-- Ready --   Probing
//!                       Up         --- Open -->   Up
//!                                  <- Suspect -   Suspected
//!                       Stopping
//!                       Fencing    --- Fence ->   Stopping
//!                       Down       <-- Count --   Down
//! ```
//!
//! A lane that has been up may have delivered pieces whose acknowledgement was lost, into buffers
//! that now hold something else. So nothing on it is sent again until it has been *fenced*: both
//! ends have stopped it, the sender first, and the receiver has counted what arrived. One that fails
//! its probe has carried nothing, and goes straight back to `Down` with an `Abandon`.
//!
//! The first `width` lanes are kept up. The places after them are *spare*: a lane there is a scout,
//! stands in for one that is down, or is being given back. Last come the places of [standby
//! NICs](super::wiring).
//!
//! To stop a lane, a half takes it out of its transport and emits `Output::Stop`. The control plane
//! closes the stream or has a builder destroy the queue pair, and answers `Input::Stopped`.

use std::ops::{Index, IndexMut};
use std::sync::Arc;

use super::events::Ends;
use super::note::LaneId;
use super::retry::Repeat;
use crate::clock::Nanos;
use crate::lane_set::LaneSet;
use crate::telemetry::LaneStats;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Phase {
    #[default]
    Down,
    Building,
    Probing,
    Up,
    /// Up, but slow or spare. It gets no new piece, and is fenced as soon as it has none in flight.
    Draining,
    /// It carries no more credits, but its pieces still count: the sender could yet hear that they
    /// arrived.
    Suspected,
    Stopping,
    Fencing,
}

/// A lane that is being built or probed.
#[derive(Clone, Default)]
pub struct Attempt {
    /// It was begun while the connection was stranded, and then beside another such.
    pub is_urgent: bool,
    pub is_hedge: bool,
    pub is_narrow: bool,
    /// The small packet of its probe has arrived.
    pub is_heard: bool,
    /// How long its probe was seen to be in flight.
    pub waited: Nanos,
    /// The receiver has said `Ready`.
    pub is_ready: bool,
    /// When it first passed, and was last probed, if it has to wait before it is opened.
    pub passed_at: Option<Nanos>,
    pub checked_at: Nanos,
    /// Its order is wanted until this is dropped.
    pub _ticket: Arc<()>,
    /// If it is a scout with a fresh label.
    pub _pass: Option<Arc<()>>,
}

/// What only the sender keeps of a lane, since it leads.
#[derive(Clone, Default)]
pub struct Lead {
    /// While it is down, when to build it. While it is probed, when to give up.
    pub due: Nanos,
    pub attempt: Option<Attempt>,
    /// Attempts in a row that came to nothing.
    pub failures: u32,
    /// Replacements in a row that did not last.
    pub flaps: u32,
    /// Its last fence was for a fault, and not merely to find a better path.
    pub is_faulty: bool,
    /// The rate limit does not apply to its next life.
    pub is_paid: bool,
    /// The log has been told of that fault, and not merely of its NIC's.
    pub is_told: bool,
    /// The epoch and the count that the receiver had when it ended.
    pub final_count: Option<(u32, u64)>,
}

#[derive(Clone, Default)]
pub struct LaneState {
    /// 0 before the first.
    epoch: u32,
    phase: Phase,
    since: Nanos,
    /// For the note that this phase says until it is answered.
    pub repeat: Repeat,
    pub fences: u32,
    pub recoveries: u32,
    pub ends: Ends,
    /// Why it was last given up.
    pub evidence: String,
    pub lead: Lead,
}

impl LaneState {
    pub fn phase(&self) -> Phase {
        self.phase
    }

    /// When its phase began.
    pub fn since(&self) -> Nanos {
        self.since
    }
}

pub struct LaneTable {
    lanes: Box<[LaneState]>,
    pub width: usize,
    /// The lanes after so many have never been wanted, and those after `listed` never up.
    known: usize,
    listed: usize,
    /// The lanes that are `Up` or `Draining`, for the data path.
    up: LaneSet,
    standbys: LaneSet,
    has_been_up: bool,
}

impl LaneTable {
    pub fn new(places: usize, own_places: usize, width: usize) -> Self {
        Self {
            lanes: vec![LaneState::default(); places].into(),
            width,
            known: width,
            listed: width,
            up: LaneSet::EMPTY,
            has_been_up: false,
            standbys: LaneSet::all(places).without(LaneSet::all(own_places)),
        }
    }

    pub fn known(&self) -> usize {
        self.known
    }

    /// How many a user is shown.
    pub fn listed(&self) -> usize {
        self.listed
    }

    pub fn set_width(&mut self, width: usize) {
        (self.width, self.known) = (width, self.known.max(width));
    }

    /// Those that are known.
    pub fn iter(&self) -> impl Iterator<Item = &LaneState> {
        self.lanes[..self.known].iter()
    }

    /// The known ones, standbys' included.
    pub fn spares(&self) -> LaneSet {
        LaneSet::all(self.known).without(LaneSet::all(self.width))
    }

    pub fn has_been_up(&self) -> bool {
        self.has_been_up
    }

    pub fn standbys(&self) -> LaneSet {
        self.standbys
    }

    /// Every place that has a lane.
    pub fn taken(&self) -> LaneSet {
        LaneSet::all(self.known).without(self.in_phase(Phase::Down))
    }

    /// Every own place that has none.
    pub fn down(&self) -> LaneSet {
        (LaneSet::all(self.lanes.len()).without(self.standbys)).without(self.taken())
    }

    /// Whether none is down but spare ones.
    pub fn is_whole(&self) -> bool {
        LaneSet::all(self.width).without(self.up).is_empty()
    }

    #[inline]
    pub fn up(&self) -> LaneSet {
        self.up
    }

    pub fn in_phase(&self, phase: Phase) -> LaneSet {
        let lanes = 0..self.known;
        lanes.filter(|&lane| self[lane].phase == phase).collect()
    }

    pub fn id(&self, lane: usize) -> LaneId {
        let epoch = self[lane].epoch;
        LaneId { lane, epoch }
    }

    /// `None` unless that is the present life of a lane.
    pub fn phase_of(&self, id: LaneId) -> Option<Phase> {
        let state = self.lanes.get(id.lane)?;
        (state.epoch == id.epoch).then_some(state.phase)
    }

    /// Whether that life of a lane has been abandoned, or fenced to the end.
    pub fn is_over(&self, id: LaneId) -> bool {
        self.lanes.get(id.lane).is_some_and(|state| {
            state.epoch > id.epoch || state.epoch == id.epoch && state.phase == Phase::Down
        })
    }

    pub fn begin_life(&mut self, id: LaneId, phase: Phase, now: Nanos) {
        self.known = self.known.max(id.lane + 1);
        self[id.lane].epoch = id.epoch;
        self.enter(id.lane, phase, now);
    }

    pub fn enter(&mut self, lane: usize, phase: Phase, now: Nanos) {
        let state = &mut self[lane];
        (state.phase, state.repeat) = (phase, Repeat::default());
        // Draining goes on with the time for which it has been up.
        if phase != Phase::Draining {
            state.since = now;
        }
        match phase {
            Phase::Up | Phase::Draining => {
                self.up.insert(lane);
                self.has_been_up = true;
                self.listed = self.listed.max(lane + 1);
            }
            _ => self.up.remove(lane),
        }
    }

    /// Without what it has carried.
    pub fn stats(&self, lane: usize) -> LaneStats {
        LaneStats {
            up: self.up.contains(lane),
            spare: !self.up.contains(lane) && lane >= self.width,
            standby: self.standbys.contains(lane),
            fences: self[lane].fences,
            recoveries: self[lane].recoveries,
            ..LaneStats::default()
        }
    }
}

impl Index<usize> for LaneTable {
    type Output = LaneState;

    fn index(&self, lane: usize) -> &LaneState {
        &self.lanes[lane]
    }
}

impl IndexMut<usize> for LaneTable {
    fn index_mut(&mut self, lane: usize) -> &mut LaneState {
        &mut self.lanes[lane]
    }
}

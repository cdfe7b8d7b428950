//! The `adaptive` policy: a message is shared out so that the lanes will finish it together.
//!
//! The loop corrects itself, because a lane's backlog is known and only its rate is believed. A lane
//! that is slower than believed keeps more of what it was given, and so is given less. None holds
//! more than a bounded time of work, and the rest waits for whichever makes room. A belief that
//! keeps a lane out of use expires. The loop keeps no verdict of its own from one message to the next.

use arrayvec::ArrayVec;

use super::cut::Cut;
use super::cutter::{Cutter, OVERHEAD, PIECE_TIME};
use super::facts::LaneFacts;
use super::forecast::{Forecast, float};
use super::meter::{Load, Meter, RATE_SAMPLE_BYTES};
use super::placement::Rotation;
use super::rate::UNKNOWN_RATE;
use crate::clock::Nanos;
use crate::lane_set::LaneSet;
use crate::limits::{CUT_ALIGNMENT, MAX_MESSAGE, MAX_PIECES};

/// Lanes weighed at once, so that a message's cost does not grow with the lanes.
const CANDIDATES: usize = 16;

/// What is to be placed: the last `left` bytes of a message.
#[derive(Clone, Copy)]
pub struct Rest {
    pub size: u32,
    pub left: u32,
    /// None of its pieces is in flight.
    pub is_idle: bool,
}

/// What the usable lanes can do together. It is worked out anew every second round.
#[derive(Clone, Copy, Default)]
struct Outlook {
    /// The sum of their rates, and the best, which an unmeasured lane is taken to have.
    total: f64,
    assumed: f64,
    /// The shortest.
    latency: f64,
    /// The smallest piece that is worth cutting.
    least: u32,
    uses: usize,
}

pub struct Adaptive {
    /// What one more piece costs the two hosts.
    piece_cost: f64,
    smallest_piece: u32,
    horizon: Nanos,
    rotation: Rotation,
    outlook: Outlook,
}

impl Adaptive {
    pub fn new(facts: &LaneFacts) -> Self {
        Self {
            piece_cost: float(facts.piece_cost),
            horizon: facts.horizon,
            smallest_piece: facts
                .smallest_piece
                .max(2 * RATE_SAMPLE_BYTES)
                .next_multiple_of(CUT_ALIGNMENT),
            rotation: Rotation::default(),
            outlook: Outlook::default(),
        }
    }

    /// Any other message goes whole and at once.
    #[inline]
    pub fn may_cut(&self, size: u32) -> bool {
        size / 2 >= self.smallest_piece
    }

    /// Whether a message may go whole on a lane that its transport favours.
    pub fn may_favour(&self, meter: &Meter, size: u32) -> bool {
        let is_quick = |rate: f64| f64::from(size) <= rate * float(4 * PIECE_TIME);
        !self.may_cut(size) || meter.rate.get().is_some_and(is_quick)
    }

    pub fn on_lanes_changed(&mut self) {
        self.outlook.uses = 0;
    }

    /// Adds as many of the next pieces as the lanes have room for.
    #[inline]
    pub fn place(
        &mut self,
        rest: Rest,
        meters: &mut [Meter],
        load: &Load,
        usable: LaneSet,
        now: Nanos,
        cuts: &mut Vec<Cut>,
    ) {
        if self.outlook.uses == 0 {
            self.outlook = self.survey(meters, load, usable);
        }
        self.outlook.uses -= 1;
        let Outlook {
            total,
            assumed,
            latency,
            least,
            ..
        } = self.outlook;
        // Half, since some pieces are shorter.
        let countable = rest.size.div_ceil(MAX_PIECES / 2);
        let mut cutter = Cutter {
            cuts,
            left: rest.left,
            least: least.max(countable.next_multiple_of(CUT_ALIGNMENT)),
            horizon: self.horizon,
            must_start: rest.is_idle,
            may_wait: self.may_cut(rest.size),
        };
        let turn = usize::from(self.rotation.next(usable));
        let next = Forecast::of(turn, &meters[turn], assumed, load, now);

        // Whole messages cost less. One may be late if more are sure to keep the other lanes busy, and
        // if the burst has been so long that its end hardly suffers.
        let queued = float(load.queued_bytes) / total;
        let slack = (queued / 2.0).min(OVERHEAD * float(now.saturating_sub(load.busy_since)));
        let if_shared = queued.max(latency) + f64::from(rest.left) / total + self.piece_cost;
        if next.finish(rest.left) <= if_shared + slack {
            cutter.give(&next, &meters[turn], rest.left);
        } else {
            let lanes = usable.iter_from(turn).take(CANDIDATES);
            let lanes = lanes.map(|lane| Forecast::of(lane, &meters[lane], assumed, load, now));
            let mut lanes: ArrayVec<_, CANDIDATES> = lanes.collect();
            cutter.share_out(&mut lanes, meters, load);
        }
    }

    fn survey(&self, meters: &[Meter], load: &Load, usable: LaneSet) -> Outlook {
        let meters = || usable.iter().map(|lane| &meters[lane]);
        let rates = || meters().map(|meter| meter.rate.get());
        let assumed = rates().flatten().reduce(f64::max).unwrap_or(UNKNOWN_RATE);
        let total: f64 = rates().map(|rate| rate.unwrap_or(assumed)).sum();
        // A piece has to save more time than it costs.
        let least =
            ((self.piece_cost * total) as u32).clamp(self.smallest_piece, MAX_MESSAGE as u32);
        let latencies = meters().map(|meter| meter.latency_within(load));
        Outlook {
            total,
            assumed,
            latency: float(latencies.min().unwrap_or(0)),
            least: least.next_multiple_of(CUT_ALIGNMENT),
            uses: 2 * usable.len(),
        }
    }
}

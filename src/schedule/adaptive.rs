//! The `adaptive` policy: a message is shared out so that the lanes will finish it together.
//!
//! The loop corrects itself, because a lane's backlog is known and only its rate is believed. A lane
//! that is slower than believed keeps more of what it was given, and so is given less. None holds
//! more than a bounded time of work, and the rest waits for whichever makes room. A belief that
//! keeps a lane out of use expires.

use arrayvec::ArrayVec;

use super::cut::Cut;
use super::cutter::{Cutter, OVERHEAD, PIECE_TIME};
use super::facts::LaneFacts;
use super::forecast::{Forecast, float};
use super::meter::{Evidence, Load, Meter, RATE_SAMPLE_BYTES};
use super::payoff::Payoff;
use super::placement::Timing;
use super::rate::UNKNOWN_RATE;
use super::round::Round;
use crate::clock::Nanos;
use crate::lane_set::LaneSet;
use crate::limits::{CUT_ALIGNMENT, MAX_MESSAGE, MAX_PIECES, SLOW};

/// Lanes weighed at once, so that a message's cost does not grow with the lanes.
const CANDIDATES: usize = 16;

const ROUNDS: u32 = 4;

/// What is to be placed: the last `left` bytes of a message.
#[derive(Clone, Copy)]
pub struct Rest {
    pub size: u32,
    pub left: u32,
    /// None of its pieces is in flight.
    pub is_idle: bool,
}

/// What the usable lanes can do together. It is worked out anew in each round of the lanes, or after
/// [`ROUNDS`] of whole messages, which depend on it less.
#[derive(Clone, Copy, Default)]
struct Outlook {
    /// The sum of their rates, and the best, which an unmeasured lane is taken to have.
    total: f64,
    assumed: f64,
    /// The shortest.
    latency: f64,
    /// The smallest piece that is worth cutting.
    least: u32,
    uses: u32,
}

pub struct Adaptive {
    /// What one more piece costs two hosts that have nothing else to do, and these hosts.
    least_cost: Nanos,
    piece_cost: f64,
    smallest_piece: u32,
    horizon: Nanos,
    round: Round,
    outlook: Outlook,
    payoff: Payoff,
}

impl Adaptive {
    pub fn new(facts: &LaneFacts) -> Self {
        Self {
            least_cost: facts.piece_cost,
            piece_cost: float(facts.piece_cost),
            horizon: facts.horizon,
            smallest_piece: facts
                .smallest_piece
                .max(2 * RATE_SAMPLE_BYTES)
                .next_multiple_of(CUT_ALIGNMENT),
            round: Round::EMPTY,
            outlook: Outlook::default(),
            payoff: Payoff::default(),
        }
    }

    /// Any other message goes whole and at once.
    #[inline]
    pub fn may_cut(&self, size: u32) -> bool {
        size / 2 >= self.smallest_piece
    }

    /// Whether a message may go whole on a lane that its transport favours.
    pub fn may_favour(&self, meter: &Meter, size: u32) -> bool {
        let is_quick =
            |rate: f64| f64::from(size) <= 4.0 * rate * self.piece_cost.max(float(PIECE_TIME));
        !self.may_cut(size) || meter.rate.get().is_some_and(is_quick)
    }

    /// A host that serves many connections makes their lanes look slow. Smaller pieces would only
    /// slow it further.
    pub fn follow(&mut self, host_pace: Nanos) {
        self.piece_cost = float(self.least_cost.max(host_pace));
    }

    pub fn on_lanes_changed(&mut self, usable: LaneSet) {
        self.round.set(usable);
        self.outlook.uses = 0;
    }

    /// The last piece in flight has been delivered.
    #[inline]
    pub fn on_idle(&mut self, load: &Load, evidence: Evidence) {
        (self.payoff).end(load, evidence == Evidence::Prompt, self.piece_cost as Nanos);
    }

    /// Whether these bytes can all go on the lane whose turn it is, which costs less than sharing
    /// them. They may be late if more are sure to keep the other lanes busy, and if the burst has been
    /// so long that its end hardly suffers.
    #[inline]
    fn needs_no_sharing(&self, bytes: u32, meter: &Meter, rate: f64, load: &Load) -> bool {
        let Outlook {
            total,
            assumed,
            latency,
            least,
            ..
        } = self.outlook;
        // Too few bytes to share could at best go on the best lane.
        let best = if bytes / 2 >= least { total } else { assumed };
        let bytes = f64::from(bytes);
        let ready = (float(meter.queued_bytes) / rate).max(float(meter.latency_within(load)));
        let queued = float(load.queued_bytes) / total;
        let burst = float(load.polled_at.saturating_sub(load.busy_since));
        let slack = (queued / 2.0).min(OVERHEAD * burst);
        ready + bytes / rate <= queued.max(latency) + bytes / best + self.piece_cost + slack
    }

    /// The lane for a message that needs neither sharing nor cutting. It takes no clock to tell.
    pub fn place_whole(
        &mut self,
        size: u32,
        meters: &[Meter],
        load: &Load,
    ) -> Option<(usize, Timing)> {
        self.look_out(meters, load, 1);
        let meter = &meters[self.round.turn()];
        let rate = meter.rate.get()?;
        let in_a_piece = meter.certainty() * rate * float(PIECE_TIME);
        let fits = f64::from(size) <= in_a_piece
            && float(meter.queued_bytes) <= rate * float(self.horizon);
        let is_best_whole = self.needs_no_sharing(size, meter, rate, load)
            || load.queued_bytes == 0
                && fits
                && self.may_cut(size)
                && SLOW * rate > self.outlook.assumed
                && self.payoff.begin(size, load);
        (fits && is_best_whole).then(|| {
            // A busy lane's rate shows as well over many pieces as over each.
            let may_count = meter.queued_bytes > 0
                && 2.0 * (f64::from(meter.counted_bytes) + f64::from(size)) <= in_a_piece;
            let timing = if may_count {
                Timing::Counted
            } else {
                Timing::Metered
            };
            (self.round.next(), timing)
        })
    }

    /// Adds as many of the next pieces as the lanes have room for.
    #[inline]
    pub fn place(
        &mut self,
        rest: Rest,
        meters: &mut [Meter],
        load: &Load,
        now: Nanos,
        cuts: &mut Vec<Cut>,
    ) {
        self.look_out(meters, load, ROUNDS);
        let Outlook { assumed, least, .. } = self.outlook;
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
        let forecast = |lane| Forecast::of(lane, &meters[lane], assumed, load, now);
        let (next, meter) = (forecast(self.round.turn()), &meters[self.round.turn()]);
        if self.needs_no_sharing(rest.left, meter, next.rate, load) {
            cutter.give(&next, meter, rest.left);
        } else {
            let mut lanes = ArrayVec::<_, CANDIDATES>::new();
            lanes.push(next);
            lanes.extend(self.round.iter().take(CANDIDATES).skip(1).map(forecast));
            cutter.share_out(&mut lanes, meters, load);
        }
        self.round.next();
    }

    #[inline]
    fn look_out(&mut self, meters: &[Meter], load: &Load, uses: u32) {
        if self.outlook.uses == 0 {
            self.outlook = self.survey(meters, load);
        }
        self.outlook.uses = self.outlook.uses.saturating_sub(uses);
    }

    #[cold]
    fn survey(&self, meters: &[Meter], load: &Load) -> Outlook {
        let meters = || self.round.iter().map(|lane| &meters[lane]);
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
            uses: ROUNDS * self.round.count,
        }
    }
}

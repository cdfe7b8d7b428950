//! The `adaptive` policy: each piece goes to the lane that is predicted to finish it first.

use arrayvec::ArrayVec;

use super::meter::{Meter, RATE_SAMPLE_BYTES};
use super::{Cut, Rotation};
use crate::clock::{MICROSECOND, MILLISECOND, Nanos};
use crate::lane_set::LaneSet;
use crate::limits::{CUT_ALIGNMENT, MAX_LANES};

/// Lanes weighed for one message, so that its cost does not grow with the lanes.
const CANDIDATES: usize = 8;

/// Lanes whose rates are within this factor count as alike.
const ALIKE: f64 = 1.25;

/// Between reviews of which lanes are quick enough for small messages.
const REVIEW_PACE: Nanos = MILLISECOND;

/// Beyond twice the best lane's latency, no more than this is put down to the hosts.
const JITTER_LIMIT: Nanos = 150 * MICROSECOND;

/// Small messages between two that are timed. Timing one costs about as much as placing it.
const UNTIMED: u32 = 24;

/// A lane that has had nothing for this long gets a cheap sample, in case it has recovered.
const RESAMPLE_AFTER: Nanos = 20 * MILLISECOND;

/// The smallest piece of a cut, and so the cheapest sample of a rate.
const SMALLEST_PIECE: u32 = 2 * RATE_SAMPLE_BYTES;

/// A lane's prospects, in nanoseconds from now.
#[derive(Clone, Copy)]
struct Forecast {
    lane: usize,
    /// When an empty piece would be acknowledged.
    ready: f64,
    nanos_per_byte: f64,
}

impl Forecast {
    /// `assumed` is the rate of a lane that has not been measured.
    fn of(lane: usize, meter: &Meter, assumed: f64, now: Nanos) -> Self {
        let mut nanos_per_byte = meter.nanos_per_byte().unwrap_or(assumed);
        let mut ready = meter.latency as f64;
        if meter.queued_pieces > 0 {
            let backlog = meter.queued_bytes as f64 * nanos_per_byte;
            let oldest = backlog / f64::from(meter.queued_pieces);
            let served = now.saturating_sub(meter.serving_since) as f64;
            // An overdue piece counts against its lane, so a silent one loses its share.
            let slowdown = (served
                / (2.0 * oldest + meter.latency.max(meter.quickest) as f64 + MICROSECOND as f64))
                .max(1.0);
            nanos_per_byte *= slowdown;
            ready += if slowdown > 1.0 {
                served + backlog * slowdown
            } else {
                backlog - served.min(oldest)
            };
        }
        Self {
            lane,
            ready,
            nanos_per_byte,
        }
    }

    fn finish(&self, size: u32) -> f64 {
        self.ready + f64::from(size) * self.nanos_per_byte
    }
}

pub struct Adaptive {
    /// What one more piece costs the two hosts.
    piece_cost: f64,
    smallest_piece: u32,
    nominal_nanos_per_byte: f64,
    rotation: Rotation,
    /// Lanes that take small messages in turn, until the next review.
    quick: LaneSet,
    next_review: Nanos,
    /// The quick lane after each lane, and the one whose turn it is.
    successors: [u8; MAX_LANES],
    turn: u8,
    /// Small messages before the next that is timed.
    untimed: u32,
    /// Small messages to time in a row first.
    timed: usize,
}

impl Adaptive {
    pub fn new(piece_cost: Nanos, smallest_piece: u32, megabits: u32) -> Self {
        Self {
            piece_cost: piece_cost as f64,
            smallest_piece: smallest_piece
                .max(SMALLEST_PIECE)
                .next_multiple_of(CUT_ALIGNMENT),
            nominal_nanos_per_byte: 8000.0 / f64::from(megabits.max(1)),
            rotation: Rotation::default(),
            quick: LaneSet::EMPTY,
            next_review: 0,
            successors: [0; MAX_LANES],
            turn: 0,
            untimed: 0,
            timed: 0,
        }
    }

    pub fn on_lanes_changed(&mut self) {
        (self.next_review, self.untimed) = (0, 0);
    }

    pub fn time_next_round(&mut self) {
        (self.untimed, self.timed) = (0, self.quick.len());
    }

    #[inline(always)]
    fn take_turn(&mut self) -> usize {
        let lane = usize::from(self.turn) % MAX_LANES;
        self.turn = self.successors[lane];
        lane
    }

    /// The lane for a small message that need not be timed.
    #[inline(always)]
    pub fn place_untimed(&mut self, size: u32) -> Option<usize> {
        (size < RATE_SAMPLE_BYTES && self.untimed > 0).then(|| {
            self.untimed -= 1;
            self.take_turn()
        })
    }

    pub fn may_cut(&self, size: u32) -> bool {
        size / 2 >= self.smallest_piece
    }

    /// Returns the lane for the whole message, or fills `cuts`.
    #[inline(always)]
    pub fn place(
        &mut self,
        size: u32,
        meters: &[Meter],
        usable: LaneSet,
        now: Nanos,
        cuts: &mut Vec<Cut>,
    ) -> Option<usize> {
        if size >= RATE_SAMPLE_BYTES {
            return self.place_large(size, meters, usable, now, cuts);
        }
        if now >= self.next_review {
            self.review(meters, usable, now);
            let mut slow = usable.without(self.quick).iter();
            if let Some(lane) = slow.find(|&lane| wants_sample(&meters[lane], now)) {
                return Some(lane);
            }
        }
        self.timed = self.timed.saturating_sub(1);
        if self.timed == 0 {
            // Whole rounds, so that the next to be timed is on the next lane.
            self.untimed = UNTIMED.next_multiple_of(self.quick.len() as u32);
        }
        Some(self.take_turn())
    }

    #[inline(never)]
    fn review(&mut self, meters: &[Meter], usable: LaneSet, now: Nanos) {
        let ready =
            |lane: usize| Forecast::of(lane, &meters[lane], self.nominal_nanos_per_byte, now).ready;
        let best = usable.iter().map(ready).fold(f64::INFINITY, f64::min);
        let limit = 2.0 * best + (10.0 * self.piece_cost).min(JITTER_LIMIT as f64);
        let quick: LaneSet = usable.iter().filter(|&lane| ready(lane) <= limit).collect();
        if std::mem::replace(&mut self.quick, quick) != quick {
            let from = |lane: usize| quick.next_from(lane).unwrap_or(0) as u8;
            quick
                .iter()
                .for_each(|lane| self.successors[lane] = from(lane + 1));
            self.turn = from(self.turn.into());
        }
        self.next_review = now + REVIEW_PACE;
    }

    #[inline(never)]
    fn place_large(
        &mut self,
        size: u32,
        meters: &[Meter],
        usable: LaneSet,
        now: Nanos,
        cuts: &mut Vec<Cut>,
    ) -> Option<usize> {
        let lanes = || usable.iter_from(self.rotation.0).take(CANDIDATES);
        // An unmeasured lane is taken to be as good as the best, which soon measures it.
        let assumed = lanes()
            .filter_map(|lane| meters[lane].nanos_per_byte())
            .reduce(f64::min);
        let assumed = assumed.unwrap_or(self.nominal_nanos_per_byte);
        let mut forecasts: ArrayVec<_, CANDIDATES> = lanes()
            .map(|lane| Forecast::of(lane, &meters[lane], assumed, now))
            .collect();
        let queued: u64 = lanes().map(|lane| meters[lane].queued_bytes).sum();
        let unsampled = lanes().find(|&lane| wants_sample(&meters[lane], now));
        self.rotation.0 = forecasts[if usable.len() > CANDIDATES {
            CANDIDATES - 1
        } else {
            0
        }]
        .lane
            + 1;

        let best = *forecasts
            .iter()
            .min_by(|a, b| a.finish(size).total_cmp(&b.finish(size)))?;
        if !self.may_cut(size) {
            return Some(unsampled.unwrap_or(best.lane));
        }
        // Enough whole messages keep equal lanes as busy as pieces would, for less.
        let alike = forecasts
            .iter()
            .all(|forecast| forecast.nanos_per_byte <= ALIKE * assumed);
        if alike && 2 * queued >= 3 * u64::from(size) * forecasts.len() as u64 {
            let lanes = forecasts.iter().map(|forecast| forecast.lane);
            return lanes.min_by_key(|&lane| meters[lane].queued_bytes);
        }

        cuts.clear();
        let mut left = size;
        if let Some(lane) = unsampled.filter(|&lane| lane != best.lane && !alike) {
            forecasts.retain(|forecast| forecast.lane != lane);
            cuts.push(Cut {
                lane,
                length: self.smallest_piece,
            });
            left -= self.smallest_piece;
        }
        self.level(left, &mut forecasts, best, cuts);
        (cuts.len() == 1).then(|| cuts[0].lane)
    }

    /// Cuts `size` so that its pieces finish together, over as many lanes as pay.
    fn level(&self, size: u32, forecasts: &mut [Forecast], best: Forecast, cuts: &mut Vec<Cut>) {
        forecasts.sort_unstable_by(|a, b| a.ready.total_cmp(&b.ready));
        let (mut rate, mut head_start) = (0.0, 0.0);
        let (mut used, mut finish, mut cost) = (0, 0.0, best.finish(size) + self.piece_cost);
        for (count, forecast) in (1..).zip(forecasts.iter()) {
            rate += 1.0 / forecast.nanos_per_byte;
            head_start += forecast.ready / forecast.nanos_per_byte;
            let together = (f64::from(size) + head_start) / rate;
            if together > forecast.ready && together + count as f64 * self.piece_cost < cost {
                (used, finish, cost) = (count, together, together + count as f64 * self.piece_cost);
            }
        }
        // The best lane takes what is too little to be a piece elsewhere.
        let mut left = size;
        for forecast in forecasts[..used]
            .iter()
            .filter(|forecast| forecast.lane != best.lane)
        {
            let share = ((finish - forecast.ready) / forecast.nanos_per_byte) as u32;
            let length = share.min(left - 1) / CUT_ALIGNMENT * CUT_ALIGNMENT;
            if length >= self.smallest_piece {
                cuts.push(Cut {
                    lane: forecast.lane,
                    length,
                });
                left -= length;
            }
        }
        cuts.push(Cut {
            lane: best.lane,
            length: left,
        });
    }
}

fn wants_sample(meter: &Meter, now: Nanos) -> bool {
    meter.queued_pieces == 0 && now >= meter.serving_since + RESAMPLE_AFTER
}

//! The `adaptive` policy: each piece goes to the lane that is predicted to finish it first.

use arrayvec::ArrayVec;

use super::coast::Coast;
use super::forecast::Forecast;
use super::meter::{Load, Meter, RATE_SAMPLE_BYTES};
use super::trial::Trial;
use super::{Cut, Rotation};
use crate::clock::{MICROSECOND, MILLISECOND, Nanos};
use crate::lane_set::LaneSet;
use crate::limits::CUT_ALIGNMENT;

/// Lanes weighed for one message, so that its cost does not grow with the lanes.
const CANDIDATES: usize = 8;

/// Lanes whose rates are within this factor count as alike.
const ALIKE: f64 = 1.25;

/// Between reviews of which lanes are quick enough for small messages, and of the outlook.
const REVIEW_PACE: Nanos = MILLISECOND;

/// Beyond twice the best lane's latency, no more than this is put down to the hosts.
const JITTER_LIMIT: Nanos = 150 * MICROSECOND;

/// Small messages between two that are timed. Timing one costs about as much as placing it.
const UNTIMED: u32 = 120;

/// A lane that has had nothing for this long gets a cheap sample, in case it has recovered.
const RESAMPLE_AFTER: Nanos = 20 * MILLISECOND;

/// The smallest piece of a cut, and so the cheapest sample of a rate.
const SMALLEST_PIECE: u32 = 2 * RATE_SAMPLE_BYTES;

/// Cutting is tried apart for sizes from 4 KiB up, four times as large each.
const SIZE_CLASSES: usize = 6;

/// Some lanes in turn, without a search.
struct Round {
    lanes: LaneSet,
    count: u32,
    successors: [u8; 256],
    turn: u8,
}

impl Round {
    const EMPTY: Self = Self {
        lanes: LaneSet::EMPTY,
        count: 0,
        successors: [0; 256],
        turn: 0,
    };

    fn set(&mut self, lanes: LaneSet) {
        if std::mem::replace(&mut self.lanes, lanes) != lanes {
            let from = |lane: usize| lanes.next_from(lane).unwrap_or(0) as u8;
            lanes
                .iter()
                .for_each(|lane| self.successors[lane] = from(lane + 1));
            (self.turn, self.count) = (from(self.turn.into()), lanes.len() as u32);
        }
    }

    #[inline]
    fn next(&mut self) -> usize {
        let lane = usize::from(self.turn);
        self.turn = self.successors[lane];
        lane
    }
}

/// What the last forecasts showed, so that most large messages need none.
struct Outlook {
    until: Nanos,
    /// No usable lane is much worse than `best`.
    is_even: bool,
    best: usize,
    usable: Round,
}

pub struct Adaptive {
    /// What one more piece costs the two hosts.
    piece_cost: f64,
    smallest_piece: u32,
    nominal_nanos_per_byte: f64,
    rotation: Rotation,
    /// Lanes that take small messages, until the next review.
    quick: Round,
    next_review: Nanos,
    /// Small messages before the next that is timed.
    untimed: i32,
    /// Small messages to time in a row first.
    timed: u32,
    outlook: Outlook,
    deep_until: Nanos,
    trials: [Trial; SIZE_CLASSES],
    pub coast: Coast,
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
            quick: Round::EMPTY,
            next_review: 0,
            untimed: 0,
            timed: 0,
            outlook: Outlook {
                until: 0,
                is_even: false,
                best: 0,
                usable: Round::EMPTY,
            },
            deep_until: 0,
            trials: [Trial::NEW; SIZE_CLASSES],
            coast: Coast::default(),
        }
    }

    /// Lanes are being added because the network is the limit, and whole messages may be too few for them.
    pub fn trust_cutting(&mut self) {
        self.trials = [Trial::TRUSTING; SIZE_CLASSES];
    }

    pub fn on_lanes_changed(&mut self) {
        (self.next_review, self.untimed, self.outlook.until) = (0, 0, 0);
        self.coast.interrupt();
    }

    pub fn time_next_round(&mut self) {
        (self.untimed, self.timed) = (0, self.quick.count.min(CANDIDATES as u32));
    }

    /// The lane for a message that need not be timed.
    #[inline]
    pub fn place_untimed(
        &mut self,
        size: u32,
        is_busy: impl FnOnce(usize) -> bool,
    ) -> Option<usize> {
        if size >= RATE_SAMPLE_BYTES {
            if !self.coast.takes(size) {
                return None;
            }
            let lane = self.outlook.usable.next();
            if !is_busy(lane) {
                return None;
            }
            self.coast.count();
            return Some(lane);
        }
        self.untimed -= 1;
        (self.untimed >= 0).then(|| self.quick.next())
    }

    /// A message of this size has just been placed and queued.
    #[inline]
    pub fn consider_coasting(
        &mut self,
        size: u32,
        meters: &[Meter],
        load: &Load,
        is_calm: impl FnOnce() -> bool,
    ) {
        let lanes = self.outlook.usable.count;
        if size >= RATE_SAMPLE_BYTES
            && self.coast.is_due(load)
            && is_deep(load.queued_bytes, size, lanes.into())
        {
            let pace = meters[self.outlook.best]
                .nanos_per_byte()
                .filter(|_| self.outlook.is_even && is_calm())
                .map(|each| each * f64::from(size) / f64::from(lanes));
            self.coast.start(size, pace, load);
        }
    }

    #[inline]
    pub fn may_cut(&self, size: u32) -> bool {
        size / 2 >= self.smallest_piece
    }

    #[inline]
    fn trial(&mut self, size: u32) -> &mut Trial {
        let class = (size / SMALLEST_PIECE).checked_ilog2().unwrap_or(0) / 2;
        &mut self.trials[(class as usize).min(SIZE_CLASSES - 1)]
    }

    /// The lane for a large message, if the outlook still holds and says that it goes whole.
    #[inline]
    pub fn place_steadily(
        &mut self,
        size: u32,
        meters: &[Meter],
        load: &Load,
        now: Nanos,
    ) -> Option<usize> {
        if size < RATE_SAMPLE_BYTES || now >= self.outlook.until {
            return None;
        }
        let (is_even, lanes) = (self.outlook.is_even, u64::from(self.outlook.usable.count));
        let is_idle = load.queued_bytes == 0;
        let goes_whole = (is_idle || is_even)
            && (!is_idle
                && self.stays_deep(load.queued_bytes, size, lanes.min(CANDIDATES as u64), now)
                || !self.may_cut(size)
                || self.trial(size).keeps_whole());
        if !goes_whole {
            None
        } else if is_even {
            let mut turns = (0..CANDIDATES).map(|_| self.outlook.usable.next());
            turns.find(|&lane| is_idle || meters[lane].queued_bytes * lanes <= load.queued_bytes)
        } else {
            Some(self.outlook.best)
        }
    }

    /// Lanes that finish together leave a dip, which the host is about to fill.
    #[inline]
    fn stays_deep(&mut self, queued_bytes: u64, size: u32, lanes: u64, now: Nanos) -> bool {
        if is_deep(queued_bytes, size, lanes) {
            self.deep_until = now + REVIEW_PACE;
        }
        now < self.deep_until && queued_bytes >= u64::from(size) * lanes
    }

    /// `load` counts the pieces of the coast that are still queued.
    pub fn end_coast(&mut self, load: &Load, now: Nanos) {
        self.coast.end(load, self.outlook.usable.count);
        self.deep_until = now + REVIEW_PACE;
    }

    /// Returns the lane for the whole message, or fills `cuts`.
    #[inline]
    pub fn place(
        &mut self,
        size: u32,
        meters: &[Meter],
        load: &Load,
        usable: LaneSet,
        now: Nanos,
        cuts: &mut Vec<Cut>,
    ) -> Option<usize> {
        if size >= RATE_SAMPLE_BYTES {
            return self.place_large(size, meters, load, usable, now, cuts);
        }
        self.untimed = 0;
        if now >= self.next_review {
            self.review(meters, usable, now);
            let mut slow = usable.without(self.quick.lanes).iter();
            let wants_sample = |meter: &Meter| is_due(meter, meter.serving_since, now);
            if let Some(lane) = slow.find(|&lane| wants_sample(&meters[lane])) {
                return Some(lane);
            }
        }
        self.timed = self.timed.saturating_sub(1);
        if self.timed == 0 {
            // Whole rounds, so that the next to be timed is on the next lane.
            self.untimed = UNTIMED.next_multiple_of(self.quick.count) as i32;
        }
        Some(self.quick.next())
    }

    fn review(&mut self, meters: &[Meter], usable: LaneSet, now: Nanos) {
        let ready =
            |lane: usize| Forecast::of(lane, &meters[lane], self.nominal_nanos_per_byte, now).ready;
        let best = usable.iter().map(ready).fold(f64::INFINITY, f64::min);
        let limit = 2.0 * best + (10.0 * self.piece_cost).min(JITTER_LIMIT as f64);
        let quick = usable.iter().filter(|&lane| ready(lane) <= limit).collect();
        self.quick.set(quick);
        self.next_review = now + REVIEW_PACE * self.quick.count.div_ceil(CANDIDATES as u32) as u64;
    }

    fn place_large(
        &mut self,
        size: u32,
        meters: &[Meter],
        load: &Load,
        usable: LaneSet,
        now: Nanos,
        cuts: &mut Vec<Cut>,
    ) -> Option<usize> {
        let lanes: ArrayVec<_, CANDIDATES> =
            usable.iter_from(self.rotation.0).take(CANDIDATES).collect();
        let step = if usable.len() > CANDIDATES {
            CANDIDATES - 1
        } else {
            0
        };
        self.rotation.0 = lanes[step] + 1;
        let lanes = || lanes.iter().copied();
        // An unmeasured lane is taken to be as good as the best, which soon measures it.
        let assumed = lanes()
            .filter_map(|lane| meters[lane].nanos_per_byte())
            .reduce(f64::min);
        let assumed = assumed.unwrap_or(self.nominal_nanos_per_byte);
        let mut forecasts: ArrayVec<_, CANDIDATES> = lanes()
            .map(|lane| Forecast::of(lane, &meters[lane], assumed, now))
            .collect();
        let best = *forecasts
            .iter()
            .min_by(|a, b| a.finish(size).total_cmp(&b.finish(size)))?;
        let alike = forecasts
            .iter()
            .all(|forecast| forecast.nanos_per_byte <= ALIKE * assumed);
        if now >= self.outlook.until || !alike {
            self.outlook.is_even = alike && self.is_even(size, meters, usable, best.lane, assumed);
            self.outlook.usable.set(usable);
            (self.outlook.until, self.outlook.best) = (now + REVIEW_PACE, best.lane);
        }

        if !self.may_cut(size) {
            // On TCP it may be copied, and so be no sample: any use of the lane has to count.
            let idle = lanes().find(|&lane| is_due(&meters[lane], meters[lane].serving_since, now));
            return Some(idle.unwrap_or(best.lane));
        }
        let queued = lanes().map(|lane| meters[lane].queued_bytes).sum();
        let is_deep = self.stays_deep(queued, size, forecasts.len() as u64, now);
        if alike && is_deep {
            return lanes().min_by_key(|&lane| meters[lane].queued_bytes);
        }

        let unsampled = lanes().find(|&lane| is_due(&meters[lane], meters[lane].sampled_at, now));
        let unsampled = unsampled.filter(|&lane| lane != best.lane);
        let is_cut = is_deep || self.trial(size).cuts(size, load);
        if alike && !is_cut {
            return Some(unsampled.unwrap_or(best.lane));
        }
        cuts.clear();
        let mut left = size;
        // A lane that is as fast and as ready as the others is used without being asked for.
        let is_behind =
            |lane: usize| !alike || meters[lane].latency as f64 > best.ready + self.piece_cost;
        if let Some(lane) = unsampled.filter(|&lane| is_behind(lane)) {
            forecasts.retain(|forecast| forecast.lane != lane);
            cuts.push(Cut {
                lane,
                length: self.smallest_piece,
            });
            left -= self.smallest_piece;
        }
        let rivals = if is_cut { forecasts.len() } else { 0 };
        self.level(left, &mut forecasts[..rivals], best, cuts);
        (cuts.len() == 1).then(|| cuts[0].lane)
    }

    /// Whether every lane, if idle, would deliver this many bytes about as soon as `best`.
    fn is_even(
        &self,
        size: u32,
        meters: &[Meter],
        usable: LaneSet,
        best: usize,
        assumed: f64,
    ) -> bool {
        let time = |lane: usize| {
            let meter = &meters[lane];
            meter.latency as f64 + f64::from(size) * meter.nanos_per_byte().unwrap_or(assumed)
        };
        let limit = ALIKE * time(best) + self.piece_cost;
        usable.iter().all(|lane| time(lane) <= limit)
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

/// Enough whole messages keep equal lanes as busy as pieces would, for less.
#[inline]
fn is_deep(queued_bytes: u64, size: u32, lanes: u64) -> bool {
    2 * queued_bytes >= 3 * u64::from(size) * lanes
}

/// Whether a lane is due a sample, having had none `since`.
fn is_due(meter: &Meter, since: Nanos, now: Nanos) -> bool {
    meter.queued_pieces == 0 && now >= since + RESAMPLE_AFTER
}

//! Picks lanes to replace because they stay slow, as when two have hashed onto one path. A
//! replacement has a new flow label or source port, and so a new chance.
//!
//! Time here is the lanes' busy time, so traffic that comes in bursts is judged like a stream.

use super::meter::{Meter, Totals};
use crate::clock::{MILLISECOND, Nanos, SECOND};
use crate::limits::SLOW;

/// Rates are measured over this long and this many pieces, and trusted when two periods in a row agree.
const PERIOD: Nanos = 20 * MILLISECOND;
const PIECES_PER_LANE: u64 = 8;
const AGREEMENT: f64 = 0.1;

/// A lane may share its path if the best is this much faster.
const SHARED: f64 = 1.6;

/// A lane shares the resting one's path if it speeds up this much more than another.
const PARTNER: f64 = 1.35;

/// A replacement has helped if the lanes together are this much faster than they have ever been,
/// and has hurt if they are this much slower than before it.
const GAIN: f64 = 1.1;
const LOSS: f64 = 1.04;

/// Replacements in a row that may fail to help. As many again may be spent on undoing harm.
const TRIES: u32 = 12;

/// So many lanes rest, one after another, with this many periods between.
const RESTS: usize = 4;
const REST_PACE: usize = 50;

/// Periods before a slow lane that is like no other is moved. Its path is its own, and still adds
/// to the sum, so the move is a gamble.
const LONE_PATIENCE: usize = 200;

/// After this long without a replacement the fabric may have changed, and the search starts anew.
const AMNESTY: Nanos = 300 * SECOND;

/// After a fault a path may return at any time, so that wait starts at this and doubles.
const AMNESTY_AFTER_FAULT: Nanos = SECOND;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Advice {
    Keep,
    /// Give this lane nothing, until other advice comes.
    Rest(usize),
    Replace(usize),
}

#[derive(Clone, Copy)]
enum Stage {
    Watching,
    /// Lanes that share paths two and two look alike, until one rests and its partner speeds up.
    Resting {
        lane: usize,
        is_empty: bool,
    },
    Moved(usize),
}

pub struct Rehash {
    stage: Stage,
    /// Each meter's totals when the period began.
    totals: Box<[Totals]>,
    /// Bytes per nanosecond in this period and the last; all zero if that cannot be compared.
    rates: Box<[f64]>,
    earlier: Box<[f64]>,
    /// The rate of the lane that was last replaced, the sum of the rates then, and the best sum.
    rate_before: f64,
    before: f64,
    best: f64,
    tries: u32,
    /// Periods since the last change in which no lane was worth moving.
    calm: usize,
    /// The rate of each lane that it hurt to move: however slow, it had a path to itself. It stays
    /// for as long as it keeps that rate.
    settled: Box<[Option<f64>]>,
    amnesty: Nanos,
    amnesty_wait: Nanos,
}

impl Rehash {
    pub fn new(lanes: usize) -> Self {
        Self {
            stage: Stage::Watching,
            totals: vec![Totals::default(); lanes].into(),
            rates: vec![0.0; lanes].into(),
            earlier: vec![0.0; lanes].into(),
            rate_before: 0.0,
            before: 0.0,
            best: 0.0,
            tries: 0,
            calm: 0,
            settled: vec![None; lanes].into(),
            amnesty: 0,
            amnesty_wait: AMNESTY,
        }
    }

    pub fn on_fault(&mut self, now: Nanos) {
        (self.amnesty, self.amnesty_wait) = (now + AMNESTY_AFTER_FAULT, AMNESTY_AFTER_FAULT);
    }

    /// The lane has gone or come.
    pub fn on_change(&mut self, lane: usize, meters: &[Meter]) {
        if !matches!(self.stage, Stage::Moved(moved) if moved == lane) {
            self.stage = Stage::Watching;
        }
        self.calm = 0;
        self.rates.fill(0.0);
        self.begin_period(meters);
    }

    fn begin_period(&mut self, meters: &[Meter]) {
        for (totals, meter) in self.totals.iter_mut().zip(meters) {
            *totals = meter.totals;
        }
    }

    /// Measures the lanes but one that is `resting`. `None` until one has been busy for a period, and `false`
    /// if another was mostly idle: then the network is not what holds the connection back.
    fn end_period(&mut self, meters: &[Meter], resting: Option<usize>) -> Option<bool> {
        let busy = |lane: usize| meters[lane].totals.busy - self.totals[lane].busy;
        let lanes = (0..meters.len()).filter(|&lane| Some(lane) != resting);
        let longest = lanes
            .clone()
            .map(busy)
            .max()
            .filter(|&busy| busy >= PERIOD)?;
        let pieces = |lane: usize| meters[lane].totals.pieces - self.totals[lane].pieces;
        if lanes.clone().map(pieces).sum::<u64>() < PIECES_PER_LANE * meters.len() as u64 {
            return None;
        }
        let all_busy = lanes.clone().all(|lane| 4 * busy(lane) >= longest);
        std::mem::swap(&mut self.rates, &mut self.earlier);
        self.rates.fill(0.0);
        for lane in lanes.filter(|_| all_busy) {
            let bytes = meters[lane].totals.bytes - self.totals[lane].bytes;
            self.rates[lane] = bytes as f64 / busy(lane) as f64;
        }
        self.begin_period(meters);
        Some(all_busy)
    }

    /// Lanes that share a path have about the same rate.
    fn has_twin(&self, lane: usize) -> bool {
        let own = self.rates[lane];
        let is_alike = |rate: &&f64| rate.max(own) < PARTNER * rate.min(own);
        self.rates.iter().filter(is_alike).count() > 1
    }

    /// TCP streams can share a path unequally. Then their rates add up to that of a lane on its own.
    fn has_complement(&self, lane: usize, best: f64) -> bool {
        let others = (0..self.rates.len()).filter(|&other| other != lane);
        let mut slower = others
            .map(|other| self.rates[other])
            .filter(|&rate| GAIN * rate < best);
        slower.any(|rate| (rate + self.rates[lane] - best).abs() < AGREEMENT * best)
    }

    /// The slowest that is worth moving now.
    fn slow_lane(&self) -> Option<usize> {
        let rates = &self.rates;
        let best = rates.iter().copied().fold(0.0, f64::max);
        let is_unsettled =
            |lane: usize| self.settled[lane].is_none_or(|rate| PARTNER * rates[lane] < rate);
        (0..rates.len())
            .filter(|&lane| SHARED * rates[lane] < best && is_unsettled(lane))
            .filter(|&lane| {
                self.calm >= LONE_PATIENCE && SLOW * rates[lane] < best
                    || self.has_twin(lane)
                    || self.has_complement(lane, best)
            })
            .min_by(|&a, &b| rates[a].total_cmp(&rates[b]))
    }

    /// To be asked while every lane is up. `permit` is asked before a lane is given up.
    pub fn advise(
        &mut self,
        meters: &[Meter],
        now: Nanos,
        permit: impl FnOnce() -> bool,
    ) -> Advice {
        if now >= self.amnesty {
            (self.tries, self.best, self.calm) = (0, 0.0, 0);
            self.settled.fill(None);
            self.amnesty_wait = (2 * self.amnesty_wait).min(AMNESTY);
            self.amnesty = now + self.amnesty_wait;
        }
        let advice = match self.stage {
            Stage::Resting { lane, is_empty } => self.judge_rest(meters, lane, is_empty),
            _ => self.judge(meters),
        };
        if let Advice::Replace(lane) = advice {
            if !permit() {
                return Advice::Keep;
            }
            (self.stage, self.amnesty) = (Stage::Moved(lane), now + self.amnesty_wait);
            self.tries += 1;
        }
        advice
    }

    fn judge(&mut self, meters: &[Meter]) -> Advice {
        if self.end_period(meters, None) != Some(true) {
            return Advice::Keep;
        }
        let pairs = || self.rates.iter().zip(&self.earlier);
        let total: f64 = pairs().map(|(rate, earlier)| (rate + earlier) / 2.0).sum();
        let change: f64 = pairs().map(|(rate, earlier)| (rate - earlier).abs()).sum();
        if change > AGREEMENT * total {
            return Advice::Keep;
        }
        match self.stage {
            Stage::Moved(lane) if total * LOSS < self.before && self.tries < 2 * TRIES => {
                self.settled[lane] = Some(self.rate_before);
                return Advice::Replace(lane);
            }
            Stage::Moved(_) if total > GAIN * self.best => self.tries = 0,
            _ => {}
        }
        (self.stage, self.before, self.best) = (Stage::Watching, total, self.best.max(total));
        if self.tries >= TRIES {
            return Advice::Keep;
        } else if let Some(lane) = self.slow_lane() {
            self.rate_before = self.rates[lane];
            return Advice::Replace(lane);
        }
        let (lane, is_due) = (self.calm / REST_PACE, self.calm.is_multiple_of(REST_PACE));
        self.calm += 1;
        // It takes two others to tell a partner from a bystander.
        if !is_due || lane >= RESTS.min(meters.len()) || meters.len() < 3 || !self.has_twin(lane) {
            return Advice::Keep;
        }
        self.rate_before = self.rates[lane];
        self.judge_rest(meters, lane, false)
    }

    fn judge_rest(&mut self, meters: &[Meter], lane: usize, is_empty: bool) -> Advice {
        if !is_empty {
            let is_empty = meters[lane].queued_pieces == 0;
            self.stage = Stage::Resting { lane, is_empty };
            self.begin_period(meters);
        }
        if self.end_period(meters, Some(lane)).is_none() {
            return Advice::Rest(lane);
        }
        self.stage = Stage::Watching;
        // If all lanes meet in one link, the others speed up alike, and no path would be better.
        let others = (0..meters.len()).filter(|&other| other != lane);
        let gains = others.map(|other| self.rates[other] / self.earlier[other]);
        let has_partner =
            gains.clone().fold(0.0, f64::max) > PARTNER * gains.fold(f64::MAX, f64::min);
        self.rates.fill(0.0);
        match has_partner {
            true => Advice::Replace(lane),
            false => Advice::Keep,
        }
    }
}

//! Picks lanes to replace because they stay slow, as when two have hashed onto one path. A
//! replacement has a new flow label or source port, and so a new chance.

use super::meter::Meter;
use crate::clock::{MILLISECOND, Nanos, SECOND};

/// The time over which rates are compared.
const PERIOD: Nanos = 40 * MILLISECOND;

/// A lane is slow if the best is this much faster.
const SLOW: f64 = 1.6;

/// Replacements in a row that may fail to help, and the pause before one more.
const PATIENCE: u32 = 12;
const REST: Nanos = 60 * SECOND;

/// A replacement has helped if the lanes together are this much faster than they have been.
const GAIN: f64 = 1.1;

pub struct Rehash {
    /// When the period began, and each meter's totals then.
    began: Nanos,
    totals: Box<[(u64, Nanos)]>,
    /// The lane that was slowest in the last period, if it was slow.
    suspect: Option<usize>,
    unhelpful: u32,
    best_total: f64,
    resting_until: Nanos,
}

impl Rehash {
    pub fn new(lanes: usize) -> Self {
        Self {
            began: 0,
            totals: vec![(0, 0); lanes].into(),
            suspect: None,
            unhelpful: 0,
            best_total: 0.0,
            resting_until: 0,
        }
    }

    pub fn restart(&mut self, meters: &[Meter], now: Nanos) {
        self.began = now;
        self.totals
            .iter_mut()
            .zip(meters)
            .for_each(|(totals, meter)| *totals = meter.totals);
    }

    /// To be asked while every lane is usable.
    pub fn choose(&mut self, meters: &[Meter], now: Nanos) -> Option<usize> {
        let period = now.saturating_sub(self.began);
        if period < PERIOD {
            return None;
        }
        let rates = self.rates(meters, period);
        self.restart(meters, now);
        let suspect = self.suspect.take();
        let (total, fastest, slowest) = rates.map(|rates| {
            let slowest = (0..rates.len())
                .min_by(|&a, &b| rates[a].total_cmp(&rates[b]))
                .unwrap_or(0);
            let slowest = suspect
                .filter(|&lane| rates[lane] < 1.2 * rates[slowest])
                .unwrap_or(slowest);
            (
                rates.iter().sum::<f64>(),
                rates.iter().copied().fold(0.0, f64::max),
                (slowest, rates[slowest]),
            )
        })?;
        if fastest < SLOW * slowest.1 {
            (self.unhelpful, self.best_total) = (0, 0.0);
            return None;
        }
        if total > GAIN * self.best_total {
            (self.unhelpful, self.best_total) = (0, total);
        }
        if suspect != Some(slowest.0) || self.unhelpful >= PATIENCE && now < self.resting_until {
            self.suspect = Some(slowest.0);
            return None;
        }
        self.unhelpful += 1;
        self.resting_until = now + REST;
        suspect
    }

    /// Each lane's bytes per nanosecond, unless some lane was mostly idle: then the network is not
    /// what holds the connection back.
    fn rates(
        &self,
        meters: &[Meter],
        period: Nanos,
    ) -> Option<arrayvec::ArrayVec<f64, { crate::limits::MAX_LANES }>> {
        let rate = |(meter, before): (&Meter, &(u64, Nanos))| {
            let (bytes, busy) = (
                meter.totals.0.checked_sub(before.0)?,
                meter.totals.1.checked_sub(before.1)?,
            );
            (2 * busy >= period).then(|| bytes as f64 / busy as f64)
        };
        meters.iter().zip(&self.totals).map(rate).collect()
    }
}

//! From the measurements of many pairs to the figures of one series.

use std::time::Duration;

use anyhow::{Context, Result};

use crate::measure::{Flood, Latency, Seen};
use crate::ranks::RankPair;
use crate::results::{self, Drill, PairFigures, Row, Timeline};

/// All that has been measured at one size.
#[derive(Default)]
pub struct Tally {
    /// Messages per second.
    rates: Vec<f64>,
    latencies: Vec<Latency>,
    slowest: Option<(RankPair, Flood, Option<Seen>)>,
}

impl Tally {
    pub fn add_flood(&mut self, pair: RankPair, flood: Flood, seen: Option<Seen>) {
        let rate = flood.messages_per_second();
        self.rates.push(rate);
        let slowest = self.slowest.as_ref();
        if slowest.is_none_or(|(_, other, _)| rate < other.messages_per_second()) {
            self.slowest = Some((pair, flood, seen));
        }
    }

    pub fn add_latencies(&mut self, latencies: Vec<Latency>) {
        self.latencies.extend(latencies);
    }

    pub fn row(&self, size: usize) -> Row {
        let rate = results::median(self.rates.clone());
        let medians = self.latencies.iter().map(|one| microseconds(one.median));
        let slowest = self.slowest.as_ref();
        Row {
            size,
            megabytes_per_second: rate.map(|rate| megabytes(rate, size)),
            messages_per_second: rate.map(rounded),
            latency_median_us: results::median(medians.collect()).map(rounded),
            latency_p99_us: self.highest(|latency| latency.p99),
            lane_bytes: slowest.map_or(Vec::new(), |(_, flood, _)| flood.lane_bytes.clone()),
            slowest: slowest
                .filter(|_| self.rates.len() > 1)
                .map(|(pair, flood, _)| PairFigures {
                    from: pair.from,
                    to: pair.to,
                    megabytes_per_second: Some(megabytes(flood.messages_per_second(), size)),
                    latency_median_us: None,
                }),
        }
    }

    /// A collective is as slow as its slowest rank.
    pub fn collective_row(&self, size: usize) -> Row {
        let median = self.highest(|latency| latency.median);
        let rate = median.filter(|&time| time > 0.0).map(|time| 1e6 / time);
        Row {
            megabytes_per_second: rate.filter(|_| size > 0).map(|rate| megabytes(rate, size)),
            messages_per_second: rate.map(rounded),
            latency_median_us: median,
            ..self.row(size)
        }
    }

    fn highest(&self, of: fn(&Latency) -> Duration) -> Option<f64> {
        self.latencies.iter().map(of).max().map(microseconds)
    }

    pub fn timeline(&mut self) -> Option<Timeline> {
        let (pair, flood, seen) = self.slowest.as_mut()?;
        Some(timeline(*pair, flood, seen.take()?))
    }
}

/// `pairs` are in the order in which they were measured.
pub fn pair_figures<'a>(
    pairs: impl Iterator<Item = &'a RankPair>,
    smallest: &Tally,
    (largest, size): (&Tally, usize),
) -> Vec<PairFigures> {
    let figures = |(nth, pair): (usize, &RankPair)| PairFigures {
        from: pair.from,
        to: pair.to,
        megabytes_per_second: largest.rates.get(nth).map(|&rate| megabytes(rate, size)),
        latency_median_us: smallest
            .latencies
            .get(nth)
            .map(|one| microseconds(one.median)),
    };
    pairs.enumerate().map(figures).collect()
}

pub fn drill(pair: RankPair, flood: &Flood, seen: Option<Seen>) -> Result<Drill> {
    let seen = seen.context("the plugin does not show its lanes")?;
    let kill = seen.kill.context("no lane was killed")?;
    let [stall_before_ms, stall_ms] = seen.stalls.map(|stall| microseconds(stall) / 1e3);
    Ok(Drill {
        lane: kill.lane,
        killed_seconds: kill.at.as_secs_f64(),
        restored_seconds: kill.restored.map(|at| at.as_secs_f64()),
        stall_ms,
        stall_before_ms,
        resent_bytes: seen.resent_bytes,
        verified_bytes: flood.messages * flood.size as u64,
        timeline: timeline(pair, flood, seen),
    })
}

fn timeline(pair: RankPair, flood: &Flood, seen: Seen) -> Timeline {
    Timeline {
        from: pair.from,
        to: pair.to,
        size: flood.size,
        draining_seconds: seen.draining.map(|at| at.as_secs_f64()),
        samples: seen.samples,
    }
}

fn megabytes(messages: f64, size: usize) -> f64 {
    rounded(messages * size as f64 / 1e6)
}

/// More digits would be noise, and would not be read back exactly.
fn rounded(figure: f64) -> f64 {
    format!("{figure:.6e}").parse().unwrap_or(figure)
}

fn microseconds(time: Duration) -> f64 {
    time.as_nanos() as f64 / 1e3
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_row_has_the_median_pair_the_highest_p99_and_the_slowest_pair() {
        let pairs = [0, 2, 4].map(|from| RankPair { from, to: from + 1 });
        let mut tally = Tally::default();
        for (pair, messages, median) in [(0, 4000, 30), (1, 1000, 10), (2, 3000, 20)] {
            let flood = Flood {
                size: 500_000,
                messages,
                elapsed: Duration::from_secs(2),
                lane_bytes: vec![messages],
            };
            tally.add_flood(pairs[pair], flood, None);
            let [median, p99] = [median, 3 * median].map(Duration::from_micros);
            tally.add_latencies(vec![Latency { median, p99 }]);
        }
        let row = tally.row(500_000);
        assert_eq!(row.megabytes_per_second, Some(750.0));
        assert_eq!(row.messages_per_second, Some(1500.0));
        assert_eq!(row.latency_median_us, Some(20.0));
        assert_eq!(row.latency_p99_us, Some(90.0));
        assert_eq!(row.lane_bytes, [1000]);
        let slowest = row.slowest.unwrap();
        assert_eq!((slowest.to, slowest.megabytes_per_second), (3, Some(250.0)));

        assert_eq!(results::median(vec![10.0, 2.0]), Some(6.0));

        let first = &pair_figures(pairs.iter(), &tally, (&tally, 500_000))[0];
        assert_eq!(first.megabytes_per_second, Some(1000.0));
        assert_eq!(first.latency_median_us, Some(30.0));

        let row = tally.collective_row(3000);
        assert_eq!(row.latency_median_us, Some(30.0));
        assert_eq!(row.megabytes_per_second.map(f64::round), Some(100.0));
    }
}

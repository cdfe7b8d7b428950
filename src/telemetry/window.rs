//! A connection's recent rates and times, and which of its lanes are slow.

use super::live::Recent;
use super::sample::{LaneSample, Sample, SenderSample};
use super::{RoundTrips, Work};
use crate::clock::{MICROSECOND, MILLISECOND, Nanos, SECOND};
use crate::limits::SLOW;

/// Rates are taken over at least this long.
const SHORTEST: Nanos = 500 * MILLISECOND;

/// Times are taken once every working lane has this many samples, or after `LONGEST`. So traffic
/// that comes in bursts keeps its figures between them.
const SAMPLES: u64 = 8;
const LONGEST: Nanos = 10 * SECOND;

/// A lane that has been [`SLOW`] twice in a row stays so until this factor no longer holds.
const STILL_SLOW: f64 = 1.8;

/// A difference in round trips that busy hosts do not explain.
const JITTER: Nanos = 200 * MICROSECOND;

#[derive(Clone, Default)]
pub struct LaneWindow {
    pub recent: Recent,
    bytes: u64,
    earlier: Option<Box<(RoundTrips, Work)>>,
    /// Windows in a row in which it lagged.
    lags: u32,
}

impl LaneWindow {
    pub fn is_slow(&self) -> bool {
        self.lags >= 2
    }

    fn since(&self, now: &SenderSample) -> (RoundTrips, Work) {
        let Some((round_trips, before)) = self.earlier.as_deref() else {
            return (now.round_trips.clone(), now.work);
        };
        let work = || {
            Some(Work {
                pieces: now.work.pieces.checked_sub(before.pieces)?,
                bytes: now.work.bytes.checked_sub(before.bytes)?,
                busy: now.work.busy.checked_sub(before.busy)?,
            })
        };
        // A replacement counts from zero.
        (
            now.round_trips.since(round_trips),
            work().unwrap_or(now.work),
        )
    }
}

pub struct Window {
    pub lanes: Vec<LaneWindow>,
    rates_since: Nanos,
    times_since: Nanos,
}

/// A lane's figures, if it has enough samples to be judged by them.
#[derive(Clone, Copy, Default)]
struct Figures {
    pace: Option<Pace>,
    median: Option<Nanos>,
}

#[derive(Clone, Copy)]
struct Pace {
    /// Bytes per nanosecond.
    speed: f64,
    nanos_per_piece: f64,
}

impl Window {
    pub fn new(lanes: usize, now: Nanos) -> Self {
        Self {
            lanes: vec![LaneWindow::default(); lanes],
            rates_since: now,
            times_since: now,
        }
    }

    pub fn advance(&mut self, sample: &Sample) {
        self.lanes.resize(sample.lanes.len(), LaneWindow::default());
        let span = sample.at.saturating_sub(self.rates_since);
        if span < SHORTEST {
            return;
        }
        self.rates_since = sample.at;
        for (lane, now) in self.lanes.iter_mut().zip(&sample.lanes) {
            let bytes = now.stats.bytes - std::mem::replace(&mut lane.bytes, now.stats.bytes);
            lane.recent.bytes_per_second = (bytes as f64 * 1e9 / span as f64) as u64;
        }
        share_out(&mut self.lanes, |lane| &mut lane.recent);

        let is_sampled = |(lane, now): (&LaneWindow, &LaneSample)| {
            let sender = now.sender.as_ref().filter(|_| now.stats.up);
            sender.is_none_or(|now| lane.since(now).0.count() >= SAMPLES)
        };
        if self.lanes.iter().zip(&sample.lanes).all(is_sampled)
            || sample.at >= self.times_since + LONGEST
        {
            self.times_since = sample.at;
            self.take_times(sample);
        }
    }

    fn take_times(&mut self, sample: &Sample) {
        let measure = |(lane, now): (&mut LaneWindow, &LaneSample)| {
            let Some(sender) = &now.sender else {
                return Figures::default();
            };
            let (
                times,
                Work {
                    pieces,
                    bytes,
                    busy,
                },
            ) = lane.since(sender);
            lane.earlier = Some(Box::new((sender.round_trips.clone(), sender.work)));
            let pace = (pieces >= SAMPLES && busy > 0 && now.stats.up).then(|| Pace {
                speed: bytes as f64 / busy as f64,
                nanos_per_piece: busy as f64 / pieces as f64,
            });
            lane.recent.speed = pace.map(|pace| (pace.speed * 1e9) as u64);
            lane.recent.rtt_p50_ns = times.percentile(0.5);
            lane.recent.rtt_p99_ns = times.percentile(0.99);
            let median = lane.recent.rtt_p50_ns;
            Figures {
                pace,
                median: median.filter(|_| times.count() >= SAMPLES && now.stats.up),
            }
        };
        let all: Vec<_> = self
            .lanes
            .iter_mut()
            .zip(&sample.lanes)
            .map(measure)
            .collect();
        let paces = all.iter().filter_map(|figures| figures.pace);
        let best = Figures {
            pace: paces.max_by(|a, b| a.speed.total_cmp(&b.speed)),
            median: all.iter().filter_map(|figures| figures.median).min(),
        };
        for (lane, figures) in self.lanes.iter_mut().zip(all) {
            let factor = if lane.is_slow() { STILL_SLOW } else { SLOW };
            lane.lags = match figures.lags(best, factor) {
                true => lane.lags.saturating_add(1),
                false => 0,
            };
        }
    }
}

impl Figures {
    fn lags(self, best: Self, factor: f64) -> bool {
        // A lane that is given only tiny pieces shows a low speed, but is soon done with each.
        let by_speed = self.pace.zip(best.pace).map(|(own, best)| {
            own.speed * factor < best.speed
                && own.nanos_per_piece * SLOW * SLOW > best.nanos_per_piece
        });
        let by_time = self.median.zip(best.median).is_some_and(|(median, least)| {
            median as f64 > 2.0 * factor * least as f64 && median > least + JITTER
        });
        by_speed.unwrap_or(by_time)
    }
}

/// Sets each lane's share from the rates.
pub fn share_out<T>(lanes: &mut [T], recent: impl Fn(&mut T) -> &mut Recent) {
    let total: u64 = lanes
        .iter_mut()
        .map(|lane| recent(lane).bytes_per_second)
        .sum();
    for lane in lanes.iter_mut().map(recent) {
        let share = lane.bytes_per_second as f64 / total.max(1) as f64;
        lane.share = (share * 1e4).round() / 1e4;
    }
}

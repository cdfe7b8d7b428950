//! When a lane would finish one more piece.

use super::meter::{Load, Meter};
use crate::clock::Nanos;

#[derive(Clone, Copy)]
pub struct Forecast {
    pub lane: usize,
    /// When an empty piece would be acknowledged, in nanoseconds from now.
    pub ready: f64,
    /// In bytes per nanosecond.
    pub rate: f64,
}

impl Forecast {
    /// `assumed` is the rate of a lane that has not been measured.
    #[inline]
    pub fn of(lane: usize, meter: &Meter, assumed: f64, load: &Load, now: Nanos) -> Self {
        let (mut rate, latency) = (
            meter.rate.get().unwrap_or(assumed),
            float(meter.latency_within(load)),
        );
        let mut ready = latency;
        if meter.queued_pieces > 0 {
            let untimed = f64::from(meter.untimed_bytes) / rate;
            let since = |time: Nanos| (float(time) - float(meter.serving_since) - untimed).max(0.0);
            let backlog = float(meter.queued_bytes) / rate;
            let oldest = backlog / f64::from(meter.queued_pieces);
            // A lane that is silent for longer than all its work should take loses its share. Only time
            // up to the last poll counts, or a host's absence would make every busy lane look slow.
            let slowdown = (since(load.polled_at) / (backlog + oldest + latency + 1.0)).max(1.0);
            rate /= slowdown;
            let first_trip = if meter.started_idle { latency } else { 0.0 };
            let left = match slowdown > 1.0 {
                true => (backlog + latency) * slowdown,
                false => first_trip + backlog - since(now).min(first_trip + oldest),
            };
            ready = ready.max(left);
        }
        Self { lane, ready, rate }
    }

    #[inline]
    pub fn finish(&self, bytes: u32) -> f64 {
        self.ready + f64::from(bytes) / self.rate
    }

    /// The bytes that it would finish by then.
    #[inline]
    pub fn capacity(&self, deadline: f64) -> f64 {
        (deadline - self.ready) * self.rate
    }
}

/// For a time or a size, which is far below 2⁶³.
#[inline]
pub fn float(number: u64) -> f64 {
    number as i64 as f64
}

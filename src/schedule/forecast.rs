//! When a lane would finish one more piece.

use super::meter::Meter;
use crate::clock::{MICROSECOND, Nanos};

/// A lane's prospects, in nanoseconds from now.
#[derive(Clone, Copy)]
pub struct Forecast {
    pub lane: usize,
    /// When an empty piece would be acknowledged.
    pub ready: f64,
    pub nanos_per_byte: f64,
}

impl Forecast {
    /// `assumed` is the rate of a lane that has not been measured.
    pub fn of(lane: usize, meter: &Meter, assumed: f64, now: Nanos) -> Self {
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

    pub fn finish(&self, size: u32) -> f64 {
        self.ready + f64::from(size) * self.nanos_per_byte
    }
}

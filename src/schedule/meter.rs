//! What a lane has queued, and how fast it delivers.

use crate::clock::Nanos;

/// Below this a piece's time says more about latency than about rate.
const RATE_SAMPLE_BYTES: u32 = 16 << 10;

/// Assumed of a lane that has not been measured: 4 MB/s.
const UNKNOWN_NANOS_PER_BYTE: f64 = 250.0;

/// What is left of the past after each sample.
const MEMORY: f64 = 0.875;

#[derive(Clone, Copy, Debug, Default)]
pub struct Meter {
    queued_bytes: u64,
    /// When the oldest piece had the lane to itself.
    serving_since: Nanos,
    /// The rate is a ratio of sums, because completions that are polled together all but the first
    /// seem to take no time.
    bytes: f64,
    busy: f64,
}

impl Meter {
    #[inline]
    pub fn on_queued(&mut self, length: u32, now: Nanos) {
        if self.queued_bytes == 0 {
            self.serving_since = now;
        }
        self.queued_bytes += u64::from(length);
    }

    #[inline]
    pub fn on_delivered(&mut self, length: u32, now: Nanos) {
        if length >= RATE_SAMPLE_BYTES {
            self.bytes = self.bytes * MEMORY + f64::from(length);
            self.busy = self.busy * MEMORY + now.saturating_sub(self.serving_since) as f64;
        }
        self.queued_bytes -= u64::from(length);
        self.serving_since = now;
    }

    pub fn time_for(&self, bytes: u64) -> Nanos {
        let nanos_per_byte = if self.bytes > 0.0 {
            self.busy / self.bytes
        } else {
            UNKNOWN_NANOS_PER_BYTE
        };
        (bytes as f64 * nanos_per_byte) as Nanos
    }

    pub fn backlog_time(&self) -> Nanos {
        self.time_for(self.queued_bytes)
    }
}

//! What a lane has queued, and how fast it delivers.

use super::rate::Rate;
use crate::clock::Nanos;

/// Below this a piece's time says more about latency than about rate.
pub const RATE_SAMPLE_BYTES: u32 = 2 << 10;

/// Assumed of a lane that has not been measured, where being wrong must be safe: 4 MB/s.
const UNKNOWN_NANOS_PER_BYTE: f64 = 250.0;

/// Of the pieces that have been samples of the lane's rate since it was admitted.
#[derive(Clone, Copy, Debug, Default)]
pub struct Totals {
    pub pieces: u64,
    pub bytes: u64,
    pub busy: Nanos,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Meter {
    pub queued_bytes: u64,
    pub queued_pieces: u32,
    /// The oldest piece found the lane idle, so its time includes a round trip.
    started_idle: bool,
    /// When the oldest piece had the lane to itself, or the lane fell idle.
    pub serving_since: Nanos,
    /// When it last gave a sample of its rate.
    pub sampled_at: Nanos,
    /// The round trip of a small piece; 0 until there has been one.
    pub latency: Nanos,
    /// The shortest that a piece of any size has taken on the idle lane; 0 until there has been one.
    pub quickest: Nanos,
    rate: Rate,
    pub totals: Totals,
}

impl Meter {
    #[inline]
    pub fn on_queued(&mut self, length: u32, now: Nanos) {
        if self.queued_pieces == 0 {
            (self.serving_since, self.started_idle) = (now, true);
        }
        self.queued_pieces += 1;
        self.queued_bytes += u64::from(length);
    }

    /// `prompt` says that someone was waiting for the piece, so `now` is about when it arrived.
    #[inline]
    pub fn on_delivered(&mut self, length: u32, prompt: bool, now: Nanos) {
        let took = now.saturating_sub(self.serving_since);
        if prompt && self.started_idle && (self.quickest == 0 || took < self.quickest) {
            self.quickest = took;
        }
        if prompt && length >= RATE_SAMPLE_BYTES {
            let took = if self.started_idle {
                // Small pieces may never be timed again, and one that sat out a fault must not
                // speak for the lane for ever.
                self.latency = self.latency.min(took);
                took - self.latency.min(took / 2)
            } else {
                took
            };
            self.sampled_at = now;
            self.rate.add(length, took);
            self.totals.pieces += 1;
            self.totals.bytes += u64::from(length);
            self.totals.busy += took;
        } else if prompt && self.started_idle {
            // Quick to fall and slow to rise: a late poll can only add to a sample.
            let rises = self.latency != 0 && took > self.latency;
            self.latency = if rises {
                self.latency + (took - self.latency) / 8
            } else {
                took
            };
        }
        self.queued_pieces -= 1;
        self.queued_bytes -= u64::from(length);
        (self.serving_since, self.started_idle) = (now, false);
    }

    pub fn nanos_per_byte(&self) -> Option<f64> {
        self.rate.nanos_per_byte()
    }

    pub fn time_for(&self, bytes: u64) -> Nanos {
        (bytes as f64 * self.nanos_per_byte().unwrap_or(UNKNOWN_NANOS_PER_BYTE)) as Nanos
    }

    pub fn backlog_time(&self) -> Nanos {
        self.time_for(self.queued_bytes)
    }
}

/// All lanes together.
#[derive(Clone, Copy, Debug, Default)]
pub struct Load {
    pub queued_bytes: u64,
    pub queued_pieces: u32,
    pub delivered_bytes: u64,
    /// The time for which anything was queued, counted up to `since`.
    pub busy: Nanos,
    since: Nanos,
}

impl Load {
    #[inline]
    pub fn on_queued(&mut self, length: u32, now: Nanos) {
        if self.queued_bytes == 0 {
            self.since = now;
        }
        self.queued_pieces += 1;
        self.queued_bytes += u64::from(length);
    }

    #[inline]
    pub fn on_delivered(&mut self, length: u32, now: Nanos) {
        self.queued_pieces -= 1;
        self.queued_bytes -= u64::from(length);
        self.delivered_bytes += u64::from(length);
        self.busy += now.saturating_sub(std::mem::replace(&mut self.since, now));
    }
}

/// A moment from which the rate of all lanes together is measured.
#[derive(Clone, Copy)]
pub struct Mark {
    delivered_bytes: u64,
    busy: Nanos,
}

impl Mark {
    pub fn at(load: &Load) -> Self {
        Self {
            delivered_bytes: load.delivered_bytes,
            busy: load.busy,
        }
    }

    /// Bytes per busy nanosecond since then, once there have been at least so many of each.
    pub fn rate(self, load: &Load, least_bytes: u64, least_busy: Nanos) -> Option<f64> {
        let bytes = load.delivered_bytes - self.delivered_bytes;
        let busy = load.busy - self.busy;
        (bytes >= least_bytes && busy >= least_busy).then(|| bytes as f64 / busy.max(1) as f64)
    }
}

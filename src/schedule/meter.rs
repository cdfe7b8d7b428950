//! What a lane has queued, and how fast it delivers.

use super::rate::Rate;
use crate::clock::{MILLISECOND, Nanos};

/// Below this a piece's time says more about latency than about rate.
pub const RATE_SAMPLE_BYTES: u32 = 2 << 10;

/// One sample counts as at most this many times as slow as expected. A pause of the host or of a
/// path then costs little, and a lasting change is still learned in a few samples.
const SLOWEST_SAMPLE: f64 = 4.0;

/// A turnaround that a host which polls in bursts explains.
const HOSTS_DELAY: Nanos = 4 * MILLISECOND;

/// What the time of a delivery says about its lane.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Evidence {
    /// The host was waiting for the piece, so that is about when it arrived.
    Prompt,
    /// It may have arrived long before.
    Late,
    None,
}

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
    pub started_idle: bool,
    /// When the lane last fell idle, was given work while idle, or delivered a timed piece.
    pub serving_since: Nanos,
    /// What it has delivered since then.
    pub untimed_bytes: u32,
    untimed_pieces: u32,
    /// What has been queued after its last timed piece.
    pub counted_bytes: u32,
    /// The connection's busy time when the lane last delivered a large piece.
    pub used_at: Nanos,
    /// The round trip of a small piece; 0 until there has been one.
    pub latency: Nanos,
    /// How long it took to hear of the last piece that found the lane idle, the host's delay included.
    pub turnaround: Nanos,
    pub rate: Rate,
    /// The last sample was mostly round trip, and may have made the lane seem twice too fast.
    is_guess: bool,
    /// The last piece was no sample, so nor are those that the same poll finds: it took their time.
    is_muddled: bool,
    pub totals: Totals,
}

impl Meter {
    #[inline]
    pub fn on_queued(&mut self, length: u32, now: Nanos) {
        if self.queued_pieces == 0 {
            (self.serving_since, self.started_idle) = (now, true);
        }
        self.count_in(length);
        self.counted_bytes = 0;
    }

    /// For an untimed piece, which goes only behind another.
    #[inline]
    pub fn count_in(&mut self, length: u32) {
        self.queued_pieces += 1;
        self.queued_bytes += u64::from(length);
        self.counted_bytes = self.counted_bytes.saturating_add(length);
    }

    /// For an untimed piece, of which another is behind.
    #[inline]
    pub fn count_out(&mut self, length: u32) {
        self.queued_pieces -= 1;
        self.queued_bytes -= u64::from(length);
        (self.untimed_bytes, self.untimed_pieces) = (
            self.untimed_bytes.saturating_add(length),
            self.untimed_pieces + 1,
        );
    }

    /// What it had queued will never be delivered.
    pub fn empty(&mut self) {
        (self.queued_bytes, self.queued_pieces) = (0, 0);
        (self.untimed_bytes, self.untimed_pieces) = (0, 0);
    }

    #[inline]
    pub fn on_delivered(
        &mut self,
        length: u32,
        evidence: Evidence,
        queued_at: Nanos,
        load: &mut Load,
        now: Nanos,
    ) {
        self.count_out(length);
        let length = std::mem::take(&mut self.untimed_bytes);
        let pieces = std::mem::take(&mut self.untimed_pieces);
        let mut took = now.saturating_sub(std::mem::replace(&mut self.serving_since, now));
        let started_idle = std::mem::take(&mut self.started_idle);
        if length >= RATE_SAMPLE_BYTES {
            self.used_at = load.busy;
        }
        let is_muddled = evidence == Evidence::None || took == 0 && self.is_muddled;
        self.is_muddled = is_muddled || length < RATE_SAMPLE_BYTES;
        if is_muddled {
            return;
        } else if length < RATE_SAMPLE_BYTES {
            if started_idle && evidence == Evidence::Prompt {
                self.add_latency(took);
            }
            return;
        } else if started_idle {
            // Small pieces may never be timed again, and one that sat out a fault must not speak
            // for the lane for ever.
            self.latency = self.latency.min(took);
            self.turnaround = took.min(SLOWEST_SAMPLE as Nanos * self.turnaround.max(HOSTS_DELAY));
            load.quickest = Some(load.quickest.unwrap_or(took).min(took));
        }
        // No answer comes sooner than a round trip after its piece, even if another was still on its
        // way. To count that wait would make a lane that is given little seem able to do no more.
        // The round trip is an estimate, so it explains only so much of a sample.
        let wait = match pieces {
            1 => (queued_at + self.latency_within(load) + took).saturating_sub(now),
            _ => 0,
        };
        self.is_guess = wait > took / 2;
        took -= wait.min(took - took / if started_idle { 4 } else { 3 });
        // A lane that nobody watched until it had run dry was at least this fast, and no more is known.
        let is_bound = evidence == Evidence::Late && self.queued_pieces == 0;
        let slowest = if is_bound { 1.0 } else { SLOWEST_SAMPLE };
        self.rate
            .add(length, self.queued_bytes + u64::from(length), took, slowest);
        if !is_bound {
            self.totals.pieces += u64::from(pieces);
            self.totals.bytes += u64::from(length);
            self.totals.busy += took;
        }
    }

    /// The share of its rate to count on, where too long a piece would look like a dead lane.
    #[inline]
    pub fn certainty(&self) -> f64 {
        if self.is_guess { 0.5 } else { 1.0 }
    }

    /// Without one, a lane whose pieces are mostly round trip would seem slow, get smaller ones, and
    /// seem slower still.
    #[inline]
    pub fn latency_within(&self, load: &Load) -> Nanos {
        match self.latency {
            0 => load.quickest.unwrap_or(0),
            own => own,
        }
    }

    /// Quick to fall and slow to rise: a late poll can only add to a sample.
    fn add_latency(&mut self, took: Nanos) {
        self.latency = match self.latency != 0 && took > self.latency {
            true => self.latency + (took - self.latency) / 8,
            false => took,
        };
    }
}

/// All lanes together.
#[derive(Clone, Copy, Debug, Default)]
pub struct Load {
    pub queued_bytes: u64,
    pub delivered_bytes: u64,
    /// The time for which anything was queued, counted up to `since`.
    pub busy: Nanos,
    since: Nanos,
    /// When it was last without a byte queued.
    pub busy_since: Nanos,
    /// When its lanes were last known to have been polled.
    pub polled_at: Nanos,
    /// The least that a large piece has taken on any idle lane. The first pieces are short.
    quickest: Option<Nanos>,
}

impl Load {
    #[inline]
    pub fn on_queued(&mut self, length: u32, now: Nanos) {
        if self.queued_bytes == 0 {
            (self.since, self.busy_since) = (now, now);
        }
        self.queued_bytes += u64::from(length);
    }

    #[inline]
    pub fn count_out(&mut self, length: u32) {
        self.queued_bytes -= u64::from(length);
        self.delivered_bytes += u64::from(length);
    }

    #[inline]
    pub fn on_delivered(&mut self, length: u32, now: Nanos) {
        self.polled_at = now;
        self.count_out(length);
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

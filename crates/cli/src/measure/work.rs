//! What a measurement is to do, and the figures that it gives.

use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};

/// Each message's buffer starts on a multiple of this.
pub(crate) const SLOT_ALIGN: usize = 128;

/// How long a run lasts.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Amount {
    Messages(u64),
    Time(Duration),
}

impl Amount {
    /// By `count` messages since `start`.
    pub(crate) fn is_reached(self, count: u64, start: Instant) -> bool {
        match self {
            Self::Messages(wanted) => count >= wanted,
            Self::Time(time) => count > 0 && start.elapsed() >= time,
        }
    }
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Work {
    /// Bytes in each message, at least 1.
    pub size: usize,
    /// Requests that each side of a flood keeps posted.
    pub in_flight: usize,
    /// An untimed run that comes first, over the same buffers; `Messages(0)` skips it.
    pub warm_up: Amount,
    pub amount: Amount,
    /// Gives each message its own pattern, and checks every byte on arrival.
    pub check: bool,
}

impl Work {
    /// `None` if it is skipped.
    pub(crate) fn warm_up(&self) -> Option<Amount> {
        Some(self.warm_up).filter(|&amount| amount != Amount::Messages(0))
    }
}

/// One rank's view of a flood.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Flood {
    pub size: usize,
    pub messages: u64,
    pub elapsed: Duration,
    /// Payload on each lane. Empty if the plugin does not tell.
    pub lane_bytes: Vec<u64>,
}

impl Flood {
    pub fn messages_per_second(&self) -> f64 {
        self.messages as f64 / self.elapsed.as_secs_f64()
    }

    /// In units of 10^6 bytes.
    pub fn megabytes_per_second(&self) -> f64 {
        self.messages_per_second() * self.size as f64 / 1e6
    }
}

/// Half the round trip of a ping-pong.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Latency {
    pub median: Duration,
    pub p99: Duration,
}

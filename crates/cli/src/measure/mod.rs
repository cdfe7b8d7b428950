//! The measurements, as each of two ranks carries them out.

mod flow;
mod link;
mod memory;
mod style;
mod timings;
mod watch;

use std::time::Duration;

use serde::{Deserialize, Serialize};

pub use link::{Link, Role, progress};
pub use memory::{GpuChoice, GpuMemory};
pub(crate) use {
    link::{Streams, end_pass},
    style::{Completion, Operation, Registering, Style},
    timings::Timings,
    watch::{Seen, Watching},
};

/// Each message's buffer starts on a multiple of this.
pub(crate) const SLOT_ALIGN: usize = 128;

/// How long a run lasts.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Amount {
    Messages(u64),
    Time(Duration),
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

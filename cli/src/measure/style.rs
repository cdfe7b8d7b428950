//! What is measured, and the habits of the program that is imitated.

use std::time::Duration;

use anyhow::Result;
use clap::ValueEnum;
use hdrhistogram::Histogram;
use serde::{Deserialize, Serialize};

use super::Latency;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ValueEnum)]
pub(crate) enum Operation {
    /// Two-sided messages through the plugin's table, as NCCL sends them
    Send,
    /// Writes into the peer's memory
    Put,
    /// Reads from the peer's memory
    Get,
    /// Fetch-and-add on 8 bytes of the peer's memory
    Atomic,
    /// A barrier of all ranks
    Barrier,
    /// A sum of vectors over all ranks
    Allreduce,
}

/// How a flood waits for its requests.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, ValueEnum)]
pub(crate) enum Completion {
    /// Each finishes before the next starts
    Blocking,
    /// The oldest is replaced as soon as it finishes, as in NCCL's proxy
    #[default]
    Handle,
    /// A whole window is started, then awaited together
    Bulk,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, ValueEnum)]
pub(crate) enum Registering {
    /// Before the clock starts
    #[default]
    Before,
    /// Before each message, and undone after it
    PerUse,
}

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Style {
    pub completion: Completion,
    /// Both ranks of a pair flood at once.
    pub duplex: bool,
    /// Of the local buffers of the rank that starts each transfer.
    pub registering: Registering,
    /// Local buffers to cycle over; `None` is one for each request in flight.
    pub buffers: Option<usize>,
}

/// Collects the times of single operations.
pub(crate) struct Timings(Histogram<u64>);

impl Timings {
    pub fn new() -> Result<Self> {
        Ok(Self(Histogram::new(3)?))
    }

    pub fn record(&mut self, time: Duration) -> Result<()> {
        Ok(self.0.record(time.as_nanos().try_into()?)?)
    }

    pub fn latency(&self) -> Latency {
        let at = |quantile| Duration::from_nanos(self.0.value_at_quantile(quantile));
        Latency {
            median: at(0.5),
            p99: at(0.99),
        }
    }
}

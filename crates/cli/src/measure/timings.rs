//! From the times of single operations to a latency.

use std::time::Duration;

use anyhow::Result;
use hdrhistogram::Histogram;

use super::Latency;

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

/// Reading the clock for each small message would be a noticeable part of its cost.
pub(super) fn clock_mask(size: usize) -> u64 {
    if size <= 4096 { 15 } else { 0 }
}

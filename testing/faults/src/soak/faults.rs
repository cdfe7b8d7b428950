//! When faults come and go.

use std::time::{Duration, Instant};

use anyhow::Result;
use rand::RngExt;

use super::ground::{Ground, NetworkFault};
use super::plan::SeededRng;

/// From a blink that nothing notices to some seconds, each doubling as likely as the next.
pub fn random_duration(rng: &mut SeededRng) -> Duration {
    Duration::from_secs_f64(rng.random_range(-6.0..2.5f64).exp2())
}

#[derive(Default)]
pub struct ActiveFaults {
    /// Each with the time of its repair.
    faults: Vec<(NetworkFault, Instant)>,
}

impl ActiveFaults {
    pub fn inject(
        &mut self,
        ground: &Ground,
        rng: &mut SeededRng,
    ) -> Result<(NetworkFault, Duration)> {
        let (fault, duration) = (NetworkFault::pick(rng), random_duration(rng));
        self.faults.push((fault, Instant::now() + duration));
        ground.set(fault, true)?;
        Ok((fault, duration))
    }

    pub fn repair_what_is_due(&mut self, ground: &Ground) -> Result<()> {
        let now = Instant::now();
        let mut due = self.faults.extract_if(.., |&mut (_, end)| end <= now);
        due.try_for_each(|(fault, _)| ground.set(fault, false))
    }
}

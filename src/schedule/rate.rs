//! A lane's rate, from the times that its pieces took.

use crate::clock::Nanos;

/// What is left of the past after each sample.
const MEMORY: f64 = 0.875;

/// A piece that takes this much longer than expected counts at once, but may have met a pause.
const LATE: f64 = 1.5;

/// It has, if the next is within this factor of what was expected before it.
const AS_BEFORE: f64 = 1.25;

/// With fewer samples than this between them, pauses are part of the lane's rate.
const RARE: u32 = 4;

/// A ratio of sums, because completions that are polled together all but the first seem to take
/// no time.
#[derive(Clone, Copy, Debug, Default)]
struct Sums {
    bytes: f64,
    busy: f64,
}

impl Sums {
    /// Whether a sample took more than `factor` times what these predict.
    #[inline]
    fn is_exceeded(self, sample: Self, factor: f64) -> bool {
        sample.busy * self.bytes > factor * sample.bytes * self.busy
    }
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Rate {
    sums: Sums,
    /// As they were before the last sample, if that was late.
    before: Option<Sums>,
    since_late: u32,
}

impl Rate {
    #[inline]
    pub fn add(&mut self, length: u32, took: Nanos) {
        let sample = Sums {
            bytes: length.into(),
            busy: took as i64 as f64,
        };
        if let Some(before) = self.before.take()
            && !before.is_exceeded(sample, AS_BEFORE)
            && !sample.is_exceeded(before, AS_BEFORE)
        {
            self.sums = before;
        }
        self.since_late = self.since_late.saturating_add(1);
        if self.sums.is_exceeded(sample, LATE) {
            self.before = (std::mem::take(&mut self.since_late) > RARE).then_some(self.sums);
        }
        self.sums.bytes = self.sums.bytes * MEMORY + sample.bytes;
        self.sums.busy = self.sums.busy * MEMORY + sample.busy;
    }

    pub fn nanos_per_byte(&self) -> Option<f64> {
        (self.sums.busy > 0.0).then(|| self.sums.busy / self.sums.bytes)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The nanoseconds per byte after a steady 1, and then these.
    fn after(samples: &[u64]) -> f64 {
        let mut rate = Rate::default();
        let samples = [1; 40].iter().chain(samples);
        samples.for_each(|each| rate.add(4096, each * 4096));
        rate.nanos_per_byte().unwrap()
    }

    #[test]
    fn a_lone_pause_is_forgotten_once_the_lane_is_as_before() {
        assert!(after(&[9]) > 1.9);
        assert!(after(&[9, 1]) < 1.01);
        assert!(after(&[9, 9, 1]) > 2.0);
        assert!(after(&[9, 1, 9, 1]) > 1.5);
        // A late poll, which found three at once.
        assert!((0.95..1.05).contains(&after(&[3, 0, 0])));
    }
}

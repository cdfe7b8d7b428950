//! A lane's rate, from the times that its pieces took.

use crate::clock::Nanos;

/// Assumed while no lane has been measured, where being wrong must be safe: 4 MB/s.
pub const UNKNOWN_RATE: f64 = 0.004;

/// What is left of the past after each sample.
const MEMORY: f64 = 0.75;

#[derive(Clone, Copy, Debug, Default)]
struct Sums {
    bytes: f64,
    busy: f64,
}

impl Sums {
    fn scaled(self, factor: f64) -> Self {
        Self {
            bytes: self.bytes * factor,
            busy: self.busy * factor,
        }
    }
}

/// A ratio of sums, so that a completion which is seen late is made up for by the next. A sample lasts
/// until all that the lane held at its start has been delivered, because completions come in bunches.
#[derive(Clone, Copy, Debug, Default)]
pub struct Rate {
    past: Sums,
    newest: Sums,
    /// The bytes that the newest has yet to cover.
    uncovered: u64,
    /// Both together, with the newest no slower than it may count.
    all: Sums,
}

impl Rate {
    /// `held` is what the lane held, this piece included. `took` is 0 for all but the first piece that
    /// a poll finds. The sample counts as at most `slowest` times as slow as the past.
    #[inline]
    pub fn add(&mut self, length: u32, held: u64, took: Nanos, slowest: f64) {
        if self.uncovered == 0 && took > 0 {
            (self.past, self.newest, self.uncovered) =
                (self.all.scaled(MEMORY), Sums::default(), held);
        }
        self.uncovered = self.uncovered.min(held).saturating_sub(length.into());
        let Self { past, newest, .. } = self;
        newest.bytes += f64::from(length);
        newest.busy += took as i64 as f64;
        let expected = if past.busy > 0.0 {
            past.busy / past.bytes
        } else {
            1.0 / UNKNOWN_RATE
        };
        let bound = slowest * expected * newest.bytes;
        self.all = Sums {
            bytes: past.bytes + newest.bytes,
            busy: past.busy + newest.busy.min(bound),
        };
    }

    /// Keeps the estimate, but with so little weight that the next sample all but replaces it.
    pub fn expire(&mut self) {
        (self.all, self.uncovered) = (self.all.scaled(1.0 / self.all.bytes.max(1.0)), 0);
    }

    /// In bytes per nanosecond.
    #[inline]
    pub fn get(&self) -> Option<f64> {
        (self.all.busy > 0.0).then(|| self.all.bytes / self.all.busy)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The nanoseconds per byte after a steady 1, and then these.
    fn after(samples: &[u64], change: impl FnOnce(&mut Rate)) -> f64 {
        let mut rate = Rate::default();
        (0..40).for_each(|_| rate.add(4096, 4096, 4096, 4.0));
        change(&mut rate);
        (samples.iter()).for_each(|each| rate.add(4096, 4096, each * 4096, 4.0));
        1.0 / rate.get().unwrap()
    }

    #[test]
    fn a_pause_counts_for_little_and_a_lasting_change_in_full() {
        assert!(after(&[1000], |_| ()) < 1.8);
        assert!(after(&[40; 30], |_| ()) > 36.0);
    }

    #[test]
    fn pieces_that_a_late_poll_finds_together_keep_the_rate() {
        let samples = [[10].as_slice(), &[0; 9]].concat();
        assert!((after(&samples, |_| ()) - 1.0).abs() < 1e-9);
    }

    #[test]
    fn an_expired_estimate_gives_way_to_one_sample() {
        assert!((after(&[3], Rate::expire) - 3.0).abs() < 0.01);
    }
}

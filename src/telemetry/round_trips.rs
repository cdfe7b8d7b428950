//! How long a lane's pieces take from queueing to acknowledgement.

use crate::clock::Nanos;

/// Four for each doubling, up to 17 s.
const BUCKETS: usize = 96;

/// Added to every time, so that the first buckets are not spent on nanoseconds.
const OFFSET: Nanos = 1024;

/// A float's exponent and first two bits of mantissa number its bucket.
const SHIFT: u32 = f32::MANTISSA_DIGITS - 1 - 2;
const FIRST: u32 = (OFFSET as f32).to_bits() >> SHIFT;

/// A histogram whose counts wrap, so only the difference between two copies means anything.
#[derive(Clone, Debug)]
pub struct RoundTrips([u32; BUCKETS]);

impl Default for RoundTrips {
    fn default() -> Self {
        Self([0; BUCKETS])
    }
}

impl RoundTrips {
    #[inline]
    pub fn record(&mut self, took: Nanos) {
        let bits = (took.wrapping_add(OFFSET) as i64 as f32).to_bits();
        let bucket = (bits >> SHIFT).wrapping_sub(FIRST) as usize;
        let count = &mut self.0[bucket.min(BUCKETS - 1)];
        *count = count.wrapping_add(1);
    }

    pub fn since(&self, earlier: &Self) -> Self {
        Self(std::array::from_fn(|bucket| {
            self.0[bucket].wrapping_sub(earlier.0[bucket])
        }))
    }

    pub fn count(&self) -> u64 {
        self.0.iter().copied().map(u64::from).sum()
    }

    /// The time within which this fraction of the pieces arrived. `None` if there were none.
    pub fn percentile(&self, fraction: f64) -> Option<Nanos> {
        let edge = |bucket: u32| f64::from(f32::from_bits((FIRST + bucket) << SHIFT));
        let mut left = fraction * self.count() as f64;
        for (bucket, count) in (0..).zip(self.0.map(f64::from)) {
            if count > 0.0 && left <= count {
                let (low, high) = (edge(bucket), edge(bucket + 1));
                return Some((low + (high - low) * left / count) as Nanos - OFFSET);
            }
            left -= count;
        }
        None
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn percentiles_are_close_from_microseconds_to_seconds() {
        for typical in [3_000, 70_000, 2_500_000, 100_000_000] {
            let mut times = RoundTrips::default();
            (0..980).for_each(|_| times.record(typical));
            (0..20).for_each(|_| times.record(50 * typical));
            for (fraction, truth) in [(0.5, typical), (0.99, 50 * typical)] {
                let ratio = times.percentile(fraction).unwrap() as f64 / truth as f64;
                assert!((0.85..1.15).contains(&ratio), "{truth}: {ratio}");
            }
        }
    }

    #[test]
    fn any_time_has_a_bucket_and_counts_may_wrap() {
        let earlier = RoundTrips([u32::MAX; BUCKETS]);
        let mut times = earlier.clone();
        assert_eq!(times.since(&earlier).percentile(0.5), None);
        for took in [0, 1 << 40, Nanos::MAX] {
            times.record(took);
        }
        assert_eq!(times.since(&earlier).count(), 3);
    }
}

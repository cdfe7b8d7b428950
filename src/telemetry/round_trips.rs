//! How long a lane's pieces take from queueing to acknowledgement.

use crate::clock::Nanos;

/// A count for each power of two.
#[derive(Clone, Debug, Default)]
pub struct RoundTrips([u32; 32]);

impl RoundTrips {
    #[inline]
    pub fn record(&mut self, took: Nanos) {
        let count = &mut self.0[((took | 1).ilog2() as usize).min(31)];
        *count = count.wrapping_add(1);
    }
}

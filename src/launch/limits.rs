//! What meetings take at most.

/// Ranks of one job.
pub const MAX_RANKS: usize = 16_384;

/// Bytes that a rank brings to one call of a [`Meeting`](super::Meeting). With more than 16 ranks,
/// each has an equal share of 16 times this.
pub const MAX_CONTRIBUTION: usize = 16 << 20;

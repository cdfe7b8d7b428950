//! Counters and log files. Log lines go through the `log` crate to the host's logger.
//!
//! Live counters go from a half's `gauge` to the `publisher`'s thread, where a `tracker` follows each
//! connection, and the `ledger` sums them. `live` reads them from the process's `bulletin`, or from
//! what its `store` has written in a shared directory.

mod bulletin;
mod events;
mod folder;
mod gauge;
mod ledger;
pub mod live;
mod origin;
mod publisher;
mod round_trips;
mod store;
mod sweep;
#[cfg(test)]
mod tests;
mod tracker;
mod weight_log;
mod window;

pub use gauge::{Gauge, Sample, Work, set_text};
pub use origin::boot_id;
pub use round_trips::RoundTrips;
pub use weight_log::{LaneWeights, WeightLog};

/// What one lane has carried, as its half of the connection sees it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
// Side by side, `bytes` and `pieces` would be added as one vector, which is slower.
#[repr(C)]
pub struct LaneStats {
    /// Payload bytes that the lane delivered.
    pub bytes: u64,
    /// The policy's estimate of the round trip; 0 where it has none.
    pub rtt_ns: u64,
    /// The pieces that those bytes came in.
    pub pieces: u64,
    /// Whether the lane carries traffic now.
    pub up: bool,
    /// How often the lane was fenced.
    pub fences: u32,
    /// Payload bytes that were sent again on other lanes after those fences.
    pub resent_bytes: u64,
    /// The pieces that those bytes went in.
    pub resent_pieces: u64,
    /// While the lane is being fenced for a fault: the pieces that wait for the receiver's count.
    pub stranded: Option<u32>,
    /// Replacements that came up after a fault.
    pub recoveries: u32,
}

pub fn host_name() -> String {
    nix::unistd::gethostname().map_or("unknown".into(), |name| name.to_string_lossy().into_owned())
}

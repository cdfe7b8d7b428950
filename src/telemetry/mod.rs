//! Counters and log files. Log lines go through the `log` crate to the host's logger.
//!
//! Live counters go from a half's `gauge` to the `publisher`'s thread, where a `tracker` follows each
//! connection, and the `ledger` sums them. `live` reads them from the process's `memfd`, or from
//! what its `store` has written in a shared directory.

pub mod bulletin;
mod events;
mod folder;
mod gauge;
mod lane_stats;
mod ledger;
pub mod live;
mod memfd;
pub mod origin;
mod publisher;
mod round_trips;
mod sample;
mod store;
mod sweep;
#[cfg(test)]
mod tests;
mod tracker;
mod weight_log;
pub mod who;
mod window;

pub use gauge::Gauge;
pub use lane_stats::LaneStats;
pub use round_trips::RoundTrips;
pub use sample::{Sample, Work, set_text};
pub use weight_log::{LaneWeights, WeightLog};

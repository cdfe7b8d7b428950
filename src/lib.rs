//! braid spreads each connection over several lanes (RDMA queue pairs or TCP streams), measures
//! them, and moves traffic off slow and dead ones.
//!
//! Start with [`Network::open`]. No call waits for the peer: each says "not yet" and is made again.

// The core has a few hooks that only `full` uses. What is dead there too is still reported.
#![cfg_attr(not(feature = "full"), allow(dead_code, unused_imports))]

mod bell;
mod clock;
mod error;
mod fork;
mod lane_set;
mod lane_table;
mod limits;
mod locks;
mod random;
mod threads;

// Each of these uses only those above it.
mod settings;

mod telemetry;

mod device;

mod memory;

mod transport;

mod schedule;

mod connection;

mod setup;

#[cfg(feature = "full")]
pub mod probe;

#[cfg(feature = "full")]
pub mod endpoint;

#[cfg(feature = "full")]
pub mod launch;

#[cfg(feature = "full")]
pub mod group;

#[cfg(any(test, feature = "fuzzing"))]
#[doc(hidden)]
pub mod fuzzing;

#[cfg(test)]
mod simulator;

pub use connection::Request;
pub use device::Properties;
pub use error::{Error, ErrorKind, Result};
pub use limits::{MAX_GROUP, MAX_LANES, MAX_MESSAGE, MAX_REQUESTS};
#[doc(hidden)]
pub use locks::lock;
#[cfg(feature = "full")]
pub use memory::gpu;
pub use memory::{Memory, RegionId};
pub use schedule::{CastParameters, CastState};
pub use settings::Transport;
pub use setup::{Connecting, Connection, Handle, Listener, Network, Status, Transfer};
pub use telemetry::{LaneStats, live};
#[doc(hidden)]
pub use transport::Glance;

/// Keeps the manual's program compiling.
#[cfg(doctest)]
#[doc = include_str!("../docs/rust-api.md")]
struct Manual;

//! Machines as network namespaces. They have no names and no link to the outside, and vanish with
//! their last process or handle.

mod cluster;
mod namespace;
mod network;

pub use cluster::{Cable, Cluster};
pub use network::{Network, Treatment};

//! The host's memory: what is registered, and checked ranges within it.

mod cache;
pub mod gpu;
mod regions;
mod span;

pub use cache::{Cache, Lease, Memory, Use};
pub use regions::{Buffer, Keys, RegionId, Regions, Registered};
pub use span::{Arena, Span};

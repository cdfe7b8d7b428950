//! Lanes that are RC queue pairs.
//!
//! The receiver writes credits into the sender's control memory. The sender writes each piece
//! straight into the posted buffer, with an immediate that uses up one of the receives that the
//! receiver has granted on that lane.

mod batch;
mod control;
mod end;
mod flush;
#[cfg(any(test, feature = "fuzzing"))]
pub(crate) mod fuzzing;
mod hardware;
mod immediate;
mod lane;
mod lanes;
mod loopback;
mod matching;
#[cfg(any(test, feature = "fuzzing"))]
pub(crate) mod model;
mod nic;
mod reach;
mod receive;
mod resources;
mod send;
#[cfg(test)]
mod tests;

pub use end::{End, LaneAddress, Service, Wanted};
pub use flush::Flusher;
pub use hardware::{LaneEnd, VerbsLane, VerbsLanes};
pub use lane::Role;
pub use nic::Shape;
pub use reach::Reach;
pub use resources::Resources;

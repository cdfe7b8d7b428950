//! Lanes that are RC queue pairs.
//!
//! The receiver writes credits into the sender's control memory. The sender writes each piece
//! straight into the posted buffer, with an immediate that uses up one of the receives that the
//! receiver has granted on that lane.

mod control;
mod end;
mod flush;
#[cfg(any(test, feature = "fuzzing"))]
pub(crate) mod fuzzing;
mod immediate;
mod lane;
mod lanes;
mod receive;
mod resources;
mod send;

pub use end::{End, LaneAddress, Service, Wanted};
pub use flush::Flusher;
pub use lane::Lane;
pub use receive::ReceiveQueues;
pub use resources::{Resources, Shape};
pub use send::SendQueues;

//! Lanes that are TCP streams.
//!
//! Pieces travel one way and land directly in the posted buffer. Credits and acknowledgements
//! travel the other way, together, on whichever lane the receiver picks.

mod credits;
mod frame;
mod lanes;
mod receive;
mod send;
mod socket;
mod stream;

pub use receive::ReceiveStreams;
pub use send::SendStreams;
pub use stream::Stream;

/// Two are more than can be copied, so that a message which could go early is never cut.
pub const SMALLEST_PIECE: u32 = super::COPY_LIMIT / 2 + 1;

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

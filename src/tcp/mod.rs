//! Lanes that are TCP streams.
//!
//! Pieces travel one way and land directly in the posted buffer. Credits and acknowledgements
//! travel the other way, together, on whichever lane the receiver picks.

mod credits;
mod debt;
mod frame;
#[cfg(any(test, feature = "fuzzing"))]
pub(crate) mod fuzzing;
mod hold;
mod holdback;
mod info;
mod lanes;
mod matching;
mod outbox;
mod pace;
mod receive;
mod ring;
mod run;
mod send;
mod set;
mod socket;
mod stream;
mod window;
mod workers;

#[cfg(test)]
pub use {
    frame::{COPY_LIMIT, Destination, Header, WINDOW_BYTES},
    hold::Hold,
    matching::{CopyLanes, EarlyMatcher},
};

pub use info::Info;
pub use receive::ReceiveStreams;
pub use send::SendStreams;
pub use socket::{backlog, is_readable};
pub use stream::Stream;

/// Two are more than can be copied, so that a message which could go early is never cut.
pub const SMALLEST_PIECE: u32 = frame::COPY_LIMIT / 2 + 1;

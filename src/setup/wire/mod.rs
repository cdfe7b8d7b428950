//! What set-up puts on the wire. Numbers are little-endian.
//!
//! The first 96 bytes of the handle, the greeting, the frame header and `Envelope::Refusal` never change, so that ranks of two
//! releases can tell each other their versions. Any other change raises [`VERSION`].

mod address;
mod frame;
mod handle;
mod introduction;

pub use address::WireAddress;
pub use frame::{Call, Envelope, Frame, LaneOffer};
pub use handle::{Greeting, Handle, Purpose, Token, VERSION};
pub use introduction::{Introduction, Medium, Size};

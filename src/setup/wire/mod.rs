//! What set-up puts on the wire. Numbers are little-endian.
//!
//! The handle, the greeting, the frame header and `Refusal` never change, so that any two versions
//! can find out whether they can talk. Here a frame of an unknown kind is skipped, and one that does
//! not end in text may grow. Any change to what lanes carry needs a new version.

mod address;
mod frame;
mod handle;
mod introduction;

use zerocopy::FromBytes;

pub use frame::{Frame, LaneEnd};
pub use handle::{Greeting, Handle, Purpose};
pub use introduction::{Introduction, Medium};

/// The wire versions that this build speaks.
pub const VERSIONS: std::ops::RangeInclusive<u16> = 1..=1;

/// Whoever holds it may reach one listener or one half of a connection.
pub type Token = [u8; 16];

/// A peer's text goes into our log, where it must stay on one line.
fn printable(bytes: &[u8]) -> String {
    String::from_utf8_lossy(bytes)
        .chars()
        .filter(|c| !c.is_control())
        .collect()
}

fn prefix<T: FromBytes>(body: &[u8]) -> Option<T> {
    T::read_from_prefix(body).ok().map(|(value, _)| value)
}

#[cfg(test)]
mod tests {
    /// Both ends must agree on these, and they are never exchanged.
    #[test]
    fn version_1_has_not_changed() {
        use crate::limits::{MAX_GROUP, MAX_LANES, MAX_MEMBERS, MAX_REQUESTS};
        use crate::transport::{FIRST_CREDIT, WINDOW_BYTES, WINDOW_MESSAGES};

        assert_eq!(
            [
                MAX_LANES,
                MAX_MEMBERS,
                MAX_GROUP,
                MAX_REQUESTS,
                WINDOW_MESSAGES
            ],
            [128, 4, 8, 256, 256]
        );
        assert_eq!([FIRST_CREDIT, WINDOW_BYTES], [0xffff_fe0b, 131_072]);
    }
}

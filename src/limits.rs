//! The fixed limits of a connection.

use crate::clock::{MILLISECOND, Nanos, SECOND};

/// Lanes of a connection.
pub const MAX_LANES: usize = 128;

/// Ports or interfaces fused into one device.
pub const MAX_MEMBERS: usize = 4;

/// Buffers of one grouped receive.
pub const MAX_GROUP: usize = 8;

/// Requests that the host may have outstanding on each half.
pub const MAX_REQUESTS: usize = 256;

/// Bytes of one message: what the host's `int` sizes can report.
pub const MAX_MESSAGE: usize = i32::MAX as usize;

/// Cuts fall on multiples of this, so that no LL128 line is divided between lanes.
pub(crate) const CUT_ALIGNMENT: u32 = 128;

/// A set-up socket that the peer's kernel has not answered for this long is lost.
pub(crate) const SOCKET_SILENCE: Nanos = 10 * SECOND;

/// The longest that flow control is expected to hold a port.
pub(crate) const LONGEST_PAUSE: Nanos = 550 * MILLISECOND;

/// The payload of a packet on a path that drops full-sized ones. With any headers it fits IPv6's least MTU.
pub(crate) const NARROW_PACKET: u32 = 1024;

/// The pieces of one message.
pub const MAX_PIECES: u32 = u16::MAX as u32;

/// A lane or a flow is slow if a good one is this many times as fast. Two that share a path are not.
pub const SLOW: f64 = 2.5;

/// A lane that becomes this many times slower is still not taken for dead.
pub const MAX_SLOWDOWN: u64 = 56;

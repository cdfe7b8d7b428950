//! A lane's counters.

/// What one lane has carried, as its half of the connection sees it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct LaneStats {
    /// Payload bytes that the lane delivered.
    pub bytes: u64,
    /// The policy's estimate of the round trip; 0 where it has none.
    pub rtt_ns: u64,
    /// The pieces that those bytes came in.
    pub pieces: u64,
    /// Whether the lane carries traffic now.
    pub up: bool,
    /// It is not up because it is not needed now, as on a connection that has long been idle.
    pub spare: bool,
    /// At one end or both, it uses a standby NIC in place of the device.
    pub standby: bool,
    /// It is kept for want of another, though its port is down or it has had no answer for a second.
    pub mute: bool,
    /// How often the lane was fenced.
    pub fences: u32,
    /// Payload bytes that were sent again on other lanes after those fences.
    pub resent_bytes: u64,
    /// The pieces that those bytes went in.
    pub resent_pieces: u64,
    /// While the lane is being fenced for a fault: the pieces that wait for the receiver's count.
    pub stranded: Option<u32>,
    /// Replacements that came up after a fault.
    pub recoveries: u32,
}

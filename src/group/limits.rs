//! What groups take at most.

/// Groups that exist at once on a rank, besides [`Group::ALL`](super::Group::ALL).
pub const MAX_GROUPS: usize = 1024;

/// Bytes of one [`Element`](super::Element).
pub const MAX_ELEMENT: usize = 1 << 20;

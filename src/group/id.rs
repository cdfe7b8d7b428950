//! A group's name.

use std::fmt;

/// Names a group to its [`Job`](super::Job).
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Group(pub(super) u64);

impl Group {
    /// Every rank of the job. It is committed from the start, and cannot be deleted.
    pub const ALL: Self = Self(1 << 32);
}

impl fmt::Display for Group {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::ALL => f.write_str("the group of all ranks"),
            Self(number) => write!(f, "group {number}"),
        }
    }
}

//! Barrier and allreduce among the ranks of a job, or groups of them.
//!
//! ```no_run
//! use std::time::Duration;
//! use braid::Network;
//! use braid::endpoint::Endpoint;
//! use braid::group::{Group, Job, Reduction};
//! use braid::launch::{Launch, Meeting};
//!
//! let patience = Duration::from_secs(60);
//! let launch = Launch::from_environment()?.unwrap_or_else(Launch::alone);
//! let mut meeting = Meeting::join(&launch, patience)?;
//! let endpoint = Endpoint::open(Network::open()?, 0, 1)?;
//! let mut job = Job::new(&mut meeting, &endpoint, 0, patience)?;
//!
//! let mut values = [job.rank() as f64, 1.0];
//! job.allreduce(Group::ALL, Reduction::Sum, &mut values, None)?.or_fail()?;
//!
//! while !job.barrier(Group::ALL, Some(Duration::ZERO))?.is_done() {
//!     // Other work, while the barrier waits for the others.
//! }
//! # Ok::<(), braid::Error>(())
//! ```

#![warn(missing_docs)]

mod collective;
#[cfg(any(test, feature = "fuzzing"))]
pub(crate) mod fuzzing;
mod job;
mod notices;
mod post;
mod reduce;
mod roster;
mod schedule;
#[cfg(test)]
mod tests;
mod wire;

use std::fmt;

pub use job::Job;
pub use reduce::{Element, Number, Reduction};

use crate::error::{Result, error};

/// Groups that exist at once on a rank, besides [`Group::ALL`].
pub const MAX_GROUPS: usize = 1024;

/// Bytes of one [`Element`].
pub const MAX_ELEMENT: usize = 1 << 20;

/// Names a group to its [`Job`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Group(u64);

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

/// How far a collective got in the time that it was given.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use = "a collective that timed out has to be called again"]
pub enum Progress {
    /// It has ended on this rank.
    Done,
    /// It goes on when the same call is made again.
    TimedOut,
}

impl Progress {
    /// Whether this is [`Progress::Done`].
    pub fn is_done(self) -> bool {
        self == Self::Done
    }

    /// For a caller that would not try again: makes a timeout an error.
    pub fn or_fail(self) -> Result<()> {
        match self {
            Self::Done => Ok(()),
            Self::TimedOut => Err(error!(Remote, "a collective timed out")),
        }
    }
}

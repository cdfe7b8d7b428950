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
mod id;
mod job;
mod limits;
mod messenger;
mod notices;
mod progress;
mod reduce;
mod roster;
mod schedule;
#[cfg(test)]
mod tests;
mod wire;

pub use id::Group;
pub use job::Job;
pub use limits::{MAX_ELEMENT, MAX_GROUPS};
pub use progress::Progress;
pub use reduce::{Element, Number, Reduction};

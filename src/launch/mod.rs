//! How the ranks of a job find each other.
//!
//! A [`Launch`] says who this process is, as `mpirun`, `srun` or `torchrun` told it. A [`Meeting`]
//! then joins all ranks through rank 0, so that they can exchange addresses and results.
//!
//! ```
//! use std::time::Duration;
//! use braid::launch::{Launch, Meeting};
//!
//! let launch = Launch::alone(); // or Launch::from_environment()?
//! let patience = Duration::from_secs(60);
//! let mut meeting = Meeting::join(&launch, patience)?;
//! let greetings = meeting.all_gather(b"hello", patience)?;
//! assert_eq!(greetings.len(), launch.size());
//! # Ok::<(), braid::Error>(())
//! ```

#![warn(missing_docs)]

mod client;
mod deadline;
mod fingerprint;
#[cfg(any(test, feature = "fuzzing"))]
pub(crate) mod fuzzing;
mod launchers;
mod limits;
mod local;
mod meeting;
mod place;
mod root;
mod server;
#[cfg(test)]
mod tests;
mod wire;

pub(crate) use fingerprint::fingerprint;
pub use limits::{MAX_CONTRIBUTION, MAX_RANKS};
pub use local::LocalLaunch;
pub use meeting::Meeting;
pub use place::Launch;

//! How the ranks of a job find each other.
//!
//! A [`Launch`] says which rank this process is, as `mpirun`, `srun` or `torchrun` told it. It also
//! gives the *root address*, where rank 0 awaits the others, which [`Launch::with_root`] overrides. A
//! program that starts its own ranks describes them with a [`LocalLaunch`].
//!
//! A [`Meeting`] then joins all ranks through rank 0 over TCP. It offers all-gather, gather, scatter
//! and barrier on bytes, for addresses, keys and results.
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
//!
//! # Limits
//!
//! A meeting has up to [16,384 ranks](MAX_RANKS). A rank brings at most [16 MiB](MAX_CONTRIBUTION) to
//! a call, or its share of 256 MiB if that is less. Rank 0 listens only until all have joined, and
//! raises its soft limit on open files if it must.
//!
//! Other clients at the root address delay nobody, but a meeting is not authenticated: it admits any
//! process that gives the job's identity, its size and a free rank.
//!
//! # Failures
//!
//! Any error ends the meeting on every rank.
//!
//! | Situation | What the ranks are told | When |
//! | --- | --- | --- |
//! | A rank does not come | `2 ranks (1, 3) of 4 did not join before rank 0's timeout` | At the first timeout |
//! | Two processes have one rank, or sizes differ | `two processes both say that they are rank 1` | At once |
//! | Wire versions differ | `a rank meets by version 1 of braid's protocol, and rank 0 by version 2` | At once |
//! | A rank dies | `rank 2 has died or left` | Once rank 0 is in a call, or after a minute if the machine vanished |
//! | The root is not rank 0's machine | `the root address ... does not belong to the machine on which rank 0 runs` | Rank 0 at once, the others at their timeout |
//! | Another job or program has the root address | `another job's rank 0 listens at the root address` | At once, unless that program stays silent |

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

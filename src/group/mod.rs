//! Barrier and allreduce over [endpoints](crate::endpoint), among all ranks of a job or any group of
//! them. The ranks find each other with [`launch`](crate::launch). Neither links MPI.
//!
//! Vectors are in host memory. Groups have not run on RDMA hardware. `braid bench --op barrier` and
//! `--op allreduce` measure them.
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
//!
//! The `allreduce` example is a whole program:
//!
//! ```sh
//! cargo build --release --example allreduce
//! mpirun -np 4 target/release/examples/allreduce
//! mpirun -np 16 --hostfile hosts -x NCCL_BRAID_ROOT=first-host target/release/examples/allreduce
//! ```
//!
//! A [`Job`] holds one context of the endpoint and serves one thread at a time. For collectives on
//! several threads, make a job for each from the same meeting. Drop the job and the endpoint before
//! [`std::process::exit`], or a rank's last messages may never leave.
//!
//! # Groups
//!
//! ```no_run
//! # fn on_ranks_0_and_3(job: &mut braid::group::Job) -> braid::Result<()> {
//! let pair = job.create(7)?; // all members give the same number
//! job.add(pair, 0)?;
//! job.add(pair, 3)?;
//! job.commit(pair, None)?.or_fail()?;
//! assert_eq!(job.members(pair)?, [0, 3]);
//! job.delete(pair)?;
//! # Ok(())
//! # }
//! ```
//!
//! Only the members take part in a commit, which fails if they added different ranks. Groups may
//! overlap, and disjoint ones may share a number. A rank uses a number once in a job, and has at most
//! [1,024 groups](MAX_GROUPS) at a time. [`Group::ALL`] is always there.
//!
//! # Timeouts
//!
//! [`Job::commit`], [`Job::barrier`] and the allreduces take `None` (for ever), zero (do not wait) or
//! any duration, and return a [`Progress`]. After a timeout, make the same call again, with the
//! vector as it was left. Any other collective on that group is refused and changes nothing.
//!
//! A collective advances only during calls to it, and different groups may each have one under way.
//! Their steps share the room for [early messages](crate::endpoint#limits), so a rank that has more
//! than 30 under way should keep calling all of them.
//!
//! # Failures
//!
//! If a member dies, deletes the group, drops its job, or makes a different call from the rest
//! (another type, length or operation), the collective fails on every member with an error that names
//! that rank. The group then repeats the error, and the vector's contents are unspecified. Other
//! groups are unharmed, so the survivors can commit a new one.
//!
//! A member that is only slow or stopped is not dead: the others time out. Dead lanes and outages are
//! handled as for any connection.
//!
//! # Algorithms
//!
//! | Collective | Algorithm | Steps for N members | Bytes that a member sends, for a vector of B |
//! | --- | --- | --- | --- |
//! | Barrier, commit | Dissemination | ⌈log₂ N⌉ | 0 |
//! | Allreduce up to 8 KiB | Recursive doubling | log₂ N | B log₂ N |
//! | Larger | Recursive halving, then doubling | 2 log₂ N | 2B (N − 1) ÷ N |
//! | From 32 KiB for each member, if N is no power of two | Ring, except for a user's function | 2 (N − 1) | 2B (N − 1) ÷ N |
//!
//! For doubling and halving, members beyond a power of two first hand their vector to a neighbour,
//! which costs two more steps of B. A long vector goes in segments of 512 KiB for each member, and of
//! 1 to 256 MiB in all. The group keeps two buffers of that size, rounded up to a power of two. Once
//! warm, small collectives allocate nothing.
//!
//! Every member gets the same bits, and the same members and inputs give the same bits in every run.
//! Each [`Reduction`] takes 32- and 64-bit integers and floats. Integer sums wrap. Among floats, −0
//! is less than +0, and any NaN gives the one standard NaN.
//!
//! [`Job::allreduce_with`] takes a function over integers, floats or arrays of them, of up to
//! [1 MiB](MAX_ELEMENT) each. It must be associative and give the same bits on every rank. Its left
//! operand always stands for the lower ranks, so it need not be commutative.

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

//! Runs a test's body on several MPI ranks, against the built plugin.
//!
//! ```ignore
//! on_ranks(2, Ground::Verbs, Env::default().lanes(4), |rank| {
//!     let link = rank.link();
//!     let region = link.register(4096);
//!     link.one(&region, 4096);
//! });
//! ```

mod env;
mod forked;
mod ground;
mod launch;
mod link;
pub mod nccl;
mod options;
mod rank;
mod wait;

pub use env::{Env, Policy};
pub use forked::Forked;
pub use ground::Ground;
pub use launch::{local_mpirun, on_ranks};
pub use link::{BLANK, MpiLink, Transfer};
pub use options::{built, library, scaled, table, uses_dma_bufs};
pub use rank::{RECEIVER, Rank, SENDER};
pub use wait::{PATIENCE, until, until_some};

pub const KIB: usize = 1 << 10;
pub const MIB: usize = 1 << 20;

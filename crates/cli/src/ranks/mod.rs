//! Ranks as child processes: [`Pair`] is the parent's side of two, and [`serve`] the child's.
//!
//! Both ends are the same program. Under a launcher the replies also go on to rank 0, which has
//! checked that all ranks are of its release.

mod membership;
mod on_endpoint;
mod on_plugin;
mod pair;
mod processes;
mod protocol;
mod rank;
mod serve;
mod steps;

pub(crate) use membership::Membership;
pub use pair::Pair;
pub(crate) use processes::RankProcesses;
pub use serve::serve;
pub(crate) use steps::{RankPair, Task};

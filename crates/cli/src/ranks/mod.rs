//! Ranks as child processes: [`Pair`] is the parent's side of two, and [`serve`] the child's.
//!
//! Both ends are the same program. Under a launcher the replies also go on to rank 0, which has
//! checked that all ranks are of its release.

mod crew;
mod on_endpoint;
mod on_plugin;
mod pair;
mod protocol;
mod rank;
mod roster;
mod serve;
mod steps;

pub(crate) use crew::Crew;
pub use pair::Pair;
pub use protocol::Carrier;
pub(crate) use roster::Roster;
pub use serve::serve;
pub(crate) use steps::{RankPair, Task};

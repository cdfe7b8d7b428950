//! Long checked traffic through a network that keeps breaking, between processes that keep dying.
//!
//! The director runs in the calling process. It starts the workers, which load the plugin, tells
//! them which connections to make, breaks things, and judges what they report.

mod books;
mod crew;
mod director;
mod flow;
mod ground;
mod protocol;
mod script;
mod shelf;
mod usage;
mod weather;
mod worker;

use std::fmt;
use std::path::PathBuf;
use std::time::Duration;

pub use books::Totals;
pub use director::run;
pub use worker::work;

type Dice = rand_chacha::ChaCha8Rng;

/// Each connection has one of these as its longest message.
const LARGEST: [usize; 4] = [256, 16 << 10, 256 << 10, 2 << 20];

/// Connections between the survivors that last the whole soak: each size in each direction.
const LIFELONG: usize = 2 * LARGEST.len();

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, clap::ValueEnum)]
pub enum Transport {
    /// On the soft fabric
    Verbs,
    /// Between network namespaces, or without root on loopback
    Tcp,
}

impl fmt::Display for Transport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Verbs => "verbs",
            Self::Tcp => "tcp",
        })
    }
}

#[derive(Clone, Debug)]
pub struct Plan {
    pub transport: Transport,
    /// Of faults and churn. The calms in which usage is measured come on top.
    pub duration: Duration,
    pub seed: u64,
    /// What `make all soft-fabric` filled. The logs go to `soak/` in it.
    pub build: PathBuf,
    /// The command line of a process that ends up in [`work`].
    pub worker: Vec<PathBuf>,
}

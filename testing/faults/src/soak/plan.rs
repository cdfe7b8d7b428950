//! What a soak is to do.

use std::fmt;
use std::path::PathBuf;
use std::time::Duration;

pub(super) type SeededRng = rand_chacha::ChaCha8Rng;

/// Each connection has one of these as its longest message.
pub(super) const LARGEST: [usize; 4] = [256, 16 << 10, 256 << 10, 2 << 20];

/// Connections between the survivors that last the whole soak: each size in each direction.
pub(super) const LIFELONG: usize = 2 * LARGEST.len();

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
    /// The command line of a process that ends up in [`super::work`].
    pub worker: Vec<PathBuf>,
}

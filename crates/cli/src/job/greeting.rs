//! The first thing that each launched rank tells rank 0. Ranks of different releases, or with
//! different flags, would take different steps.

use std::hash::{DefaultHasher, Hash, Hasher};

use anyhow::{Result, bail};
use serde::{Deserialize, Serialize};

use crate::text::printable;

pub(super) const RELEASE: &str = env!("CARGO_PKG_VERSION");

/// The release, and the benchmark's digest of its flags, which holds only within that release.
#[derive(Serialize, Deserialize)]
pub(crate) struct Greeting(String, Option<u64>);

impl Greeting {
    /// `flags` is whatever must be the same on every rank.
    pub fn of_bench(flags: impl Hash) -> Self {
        let mut hasher = DefaultHasher::new();
        flags.hash(&mut hasher);
        Self(RELEASE.into(), Some(hasher.finish()))
    }

    /// Rank 0's flags direct all, so the others' may differ.
    pub fn led_by_rank_0() -> Self {
        Self(RELEASE.into(), None)
    }

    /// Given every rank's, in order.
    pub fn check(all: &[Self]) -> Result<()> {
        if let Some(rank) = all.iter().position(|one| one.0 != RELEASE) {
            bail!(
                "rank {rank} runs braid {}, and rank 0 runs braid {RELEASE}; a job's ranks must \
                 run one release",
                printable(&all[rank].0)
            );
        }
        match all.iter().position(|one| one.1 != all[0].1) {
            Some(rank) if all[rank].1.is_some() != all[0].1.is_some() => {
                bail!("rank {rank} is running another command")
            }
            Some(rank) => bail!("rank {rank} was started with other flags than rank 0"),
            None => Ok(()),
        }
    }
}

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

mod caller;
mod deadline;
#[cfg(any(test, feature = "fuzzing"))]
pub(crate) mod fuzzing;
mod hub;
mod launchers;
mod line;
mod local;
mod meeting;
mod root;
#[cfg(test)]
mod tests;

pub use local::LocalLaunch;
pub use meeting::Meeting;
use root::Root;

use crate::error::{Result, error};
use crate::settings::Settings;
use crate::settings::launcher::Environment;

/// Ranks of one job.
pub const MAX_RANKS: usize = 16_384;

/// Bytes that a rank brings to one call of a [`Meeting`]. With more than 16 ranks, each has an
/// equal share of 16 times this.
pub const MAX_CONTRIBUTION: usize = 16 << 20;

/// This process's place in a job, and where rank 0 awaits the others.
#[derive(Clone, Debug)]
pub struct Launch {
    launcher: &'static str,
    rank: usize,
    size: usize,
    local_rank: Option<usize>,
    local_size: Option<usize>,
    /// Tells this job from others. It is zero if the launcher names none.
    job: u64,
    root: Option<Root>,
}

impl Launch {
    /// Reads what a launcher left in the environment; `None` if no launcher started this process.
    ///
    /// The first of these that is present counts: a [`LocalLaunch`], `torchrun`, Open MPI's
    /// `mpirun`, MPICH's, `srun`, another PMI launcher, and plain `RANK` and `WORLD_SIZE`.
    ///
    /// The root address is `NCCL_BRAID_ROOT`. Without it, it is on loopback if all ranks are on
    /// this machine, and otherwise on `MASTER_ADDR` or the first node of the Slurm step.
    pub fn from_environment() -> Result<Option<Self>> {
        let (settings, _) = Settings::from_environment();
        launchers::read(Environment::OWN.0, settings.launch_root.as_deref())
    }

    /// Rank 0 of 1, which opens no socket.
    pub fn alone() -> Self {
        Self {
            launcher: "no launcher",
            rank: 0,
            size: 1,
            local_rank: Some(0),
            local_size: Some(1),
            job: 0,
            root: None,
        }
    }

    /// A rank that was started by other means. `root` is as for [`with_root`](Self::with_root).
    pub fn new(rank: usize, size: usize, root: &str) -> Result<Self> {
        Self::of("no launcher", rank, size)?.with_root(root)
    }

    fn of(launcher: &'static str, rank: usize, size: usize) -> Result<Self> {
        if !(1..=MAX_RANKS).contains(&size) {
            return Err(error!(
                InvalidArgument,
                "a job has 1 to {MAX_RANKS} ranks, not {size}"
            ));
        }
        if rank >= size {
            return Err(error!(
                InvalidArgument,
                "a job of {size} ranks has no rank {rank}"
            ));
        }
        Ok(Self {
            launcher,
            rank,
            size,
            local_rank: None,
            local_size: None,
            ..Self::alone()
        })
    }

    /// Names an address of rank 0's machine: `host`, `host:port` or `[IPv6 address]:port`. A port
    /// that is left out follows from the job's identity, and lies between 61000 and 65535.
    pub fn with_root(mut self, root: &str) -> Result<Self> {
        self.root = Some(Root::parse(root, self.job)?);
        Ok(self)
    }

    /// This process's number, from 0.
    pub fn rank(&self) -> usize {
        self.rank
    }

    /// The number of ranks.
    pub fn size(&self) -> usize {
        self.size
    }

    /// This process's number among the ranks on its machine, if the launcher says.
    pub fn local_rank(&self) -> Option<usize> {
        self.local_rank
    }

    /// The number of ranks on this machine, if the launcher says.
    pub fn local_size(&self) -> Option<usize> {
        self.local_size
    }

    /// The launcher's name, for reports.
    pub fn launcher(&self) -> &'static str {
        self.launcher
    }

    fn root(&self) -> Result<&Root> {
        self.root.as_ref().ok_or_else(|| {
            error!(
                InvalidUsage,
                "{} does not say that all {} ranks are on this machine, so they need a root \
                 address: set NCCL_BRAID_ROOT to an address of rank 0's machine",
                self.launcher,
                self.size
            )
        })
    }
}

/// FNV-1a, which unlike the standard hasher is the same in every build.
pub(crate) fn fingerprint(bytes: impl IntoIterator<Item = u8>) -> u64 {
    bytes.into_iter().fold(0xcbf2_9ce4_8422_2325, |hash, byte| {
        (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3)
    })
}

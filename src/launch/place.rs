//! A process's place in its job.

use super::limits::MAX_RANKS;
use super::root::Root;
use crate::error::{Result, error};

/// This process's place in a job, and where rank 0 awaits the others.
#[derive(Clone, Debug)]
pub struct Launch {
    pub(super) launcher: &'static str,
    pub(super) rank: usize,
    pub(super) size: usize,
    pub(super) local_rank: Option<usize>,
    pub(super) local_size: Option<usize>,
    /// Tells this job from others. It is zero if the launcher names none.
    pub(super) job: u64,
    pub(super) root: Option<Root>,
}

impl Launch {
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

    pub(super) fn of(launcher: &'static str, rank: usize, size: usize) -> Result<Self> {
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

    pub(super) fn root(&self) -> Result<&Root> {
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

//! The ranks of a command: started by a launcher, or by the command itself on this machine.

mod failure;
mod greeting;
mod interface;
pub(crate) mod json;
mod local;

use std::process::{Command, ExitCode};
use std::time::Duration;

use anyhow::{Result, bail};
use braid::launch::{Launch, Meeting};
use clap::value_parser;

pub(crate) use greeting::Greeting;
pub(crate) use interface::local_interface;
pub use local::report;

use crate::units::parse_duration;
pub(crate) use failure::{Failure, summarise};

/// The most ranks that a command starts itself.
const MAX_LOCAL_RANKS: i64 = 256;

#[derive(Debug, clap::Args)]
#[command(next_help_heading = "Ranks")]
pub(crate) struct JobFlags {
    /// Start this many ranks on this machine, 1 to 256. Leave it out under mpirun, srun or torchrun
    #[arg(long, value_name = "N", value_parser = value_parser!(u16).range(1..=MAX_LOCAL_RANKS))]
    ranks: Option<u16>,

    /// Where rank 0 awaits the others under a launcher [default: NCCL_BRAID_ROOT, or the launcher's]
    #[arg(long, value_name = "HOST[:PORT]", conflicts_with = "ranks")]
    pub root: Option<String>,

    /// Give up after this long without progress or with a rank missing, at least 1s
    #[arg(long, value_name = "TIME", value_parser = parse_timeout, default_value = "30s")]
    pub timeout: Duration,
}

fn parse_timeout(text: &str) -> Result<Duration, String> {
    // The ranks report their progress only a few times a second.
    Some(parse_duration(text)?)
        .filter(|timeout| timeout.as_secs() >= 1)
        .ok_or_else(|| "the timeout is at least 1s".into())
}

/// Who starts the ranks.
pub(crate) enum Origin {
    /// This process does; with the number, if one was given.
    Local(Option<usize>),
    /// This process is one of them.
    Launched(Launch),
}

impl JobFlags {
    pub fn origin(&self) -> Result<Origin> {
        let ranks = self.ranks.map(usize::from);
        match (Launch::from_environment()?, ranks, &self.root) {
            (Some(launch), _, _) if local::is_rank() => Ok(Origin::Launched(launch)),
            (Some(launch), Some(ranks), _) if launch.size() > 1 => bail!(
                "--ranks {ranks} starts ranks on this machine, but {} has already started {}; \
                 leave out one of the two",
                launch.launcher(),
                launch.size()
            ),
            (Some(launch), None, Some(root)) => Ok(Origin::Launched(launch.with_root(root)?)),
            (Some(launch), None, None) => Ok(Origin::Launched(launch)),
            (None, _, Some(_)) => bail!(
                "--root needs a launcher: run under mpirun, srun or torchrun, or set RANK and \
                 WORLD_SIZE"
            ),
            (_, ranks, _) => Ok(Origin::Local(ranks)),
        }
    }

    /// Makes another of braid's commands, started by a rank, that same rank of its own meeting.
    pub fn pass_on(&self, command: &mut Command) {
        let root = self.root.iter().map(|root| format!("--root={root}"));
        let timeout = format!("--timeout={}ms", self.timeout.as_millis());
        command.args(root).arg(timeout).env_remove(local::MARKER);
    }

    /// Runs `body` on every rank. With `--ranks`, those are copies of this command, and the status
    /// is the highest of theirs. With neither that nor a launcher, `body` gets no meeting.
    pub fn run(
        &self,
        body: impl FnOnce(Option<&mut Meeting>) -> Result<ExitCode>,
    ) -> Result<ExitCode> {
        match self.origin()? {
            Origin::Local(None) => body(None),
            Origin::Local(Some(ranks)) => local::run_copies(ranks, self.timeout),
            Origin::Launched(launch) => {
                let mut meeting = Meeting::join(&launch, self.timeout)?;
                body(Some(&mut meeting)).inspect_err(|error| meeting.abort(&format!("{error:#}")))
            }
        }
    }
}

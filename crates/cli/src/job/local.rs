//! Local ranks as copies of the running command.

use std::env;
use std::process::{Command, ExitCode};
use std::time::{Duration, Instant};

use anyhow::{Context, Error, Result, bail, ensure};
use braid::launch::LocalLaunch;
use braid_process::{Channel, Children, Event};

use super::{Failure, local_interface, summarise};
use crate::text::complain;

/// Set in each copy, which would otherwise start copies of its own.
pub(super) const MARKER: &str = "BRAID_COMMAND_IS_RANK";
/// After one rank has failed, how long the others have to show the cause.
const FAILURE_GRACE: Duration = Duration::from_millis(500);

pub(super) fn is_rank() -> bool {
    env::var_os(MARKER).is_some()
}

/// Tells the user of the error that ends this process. A local rank leaves that to its parent.
#[doc(hidden)]
pub fn report(error: &Error) {
    let tell_parent = || Channel::to_parent()?.send(&Failure::from(error));
    if !(is_rank() && tell_parent().is_ok()) {
        complain(format_args!("error: {error:#}"));
    }
}

/// Once one rank has finished, the others have `timeout` to follow.
pub(super) fn run_copies(ranks: usize, timeout: Duration) -> Result<ExitCode> {
    let launch = LocalLaunch::new(ranks)?;
    let program = env::current_exe().context("finding this program")?;
    let mut running = Children::<Failure>::default();
    for rank in 0..ranks {
        let mut command = Command::new(&program);
        command
            .args(env::args_os().skip(1))
            .envs(launch.environment(rank))
            .env(MARKER, "1")
            .env("NCCL_SOCKET_IFNAME", local_interface());
        running
            .spawn(rank, command)
            .with_context(|| format!("starting rank {rank}"))?;
    }

    let (mut failures, mut highest) = (Vec::new(), 0);
    let mut deadline: Option<Instant> = None;
    while let Some(straggler) = running.first() {
        let wait = deadline.map_or(Duration::MAX, |at| at - Instant::now());
        let Some((rank, event)) = running.receive(wait) else {
            ensure!(
                !failures.is_empty(),
                "rank {straggler} was still running {timeout:?} after another had finished"
            );
            break;
        };
        if let Event::Message(failure) = event {
            failures.push((rank, failure));
        } else if let Some(process) = running.remove(rank) {
            let status = process.reap()?;
            let Some(code) = status.code() else {
                bail!("rank {rank} died ({status})");
            };
            highest = highest.max(code as u8);
        }
        let limit = Instant::now()
            + if failures.is_empty() {
                timeout
            } else {
                FAILURE_GRACE
            };
        deadline = Some(deadline.map_or(limit, |at| at.min(limit)));
    }
    ensure!(failures.is_empty(), summarise(&failures, ranks));
    Ok(highest.into())
}

//! Communicators that come and go.

use std::thread;
use std::time::Duration;

use anyhow::{Result, ensure};
use braid_real_nccl::Operation::{AllToAll, Allreduce};
use braid_real_nccl::{Failure, Ground, Plan};

use crate::{KIB, MIB, play, tcp, verbs};

matrix! {
    quick verbs_split_abort_and_again = split_abort_and_again(verbs());
    full tcp_split_abort_and_again = split_abort_and_again(tcp());
    quick verbs_killed_rank = killed_rank(Ground::verbs("5,5,5,5")?);
    full tcp_killed_rank = killed_rank(Ground::Routed(vec![5.0; 4]));
    full abort_while_the_network_is_dead;
}

fn split_abort_and_again(release: &str, ground: Ground) -> Result<()> {
    let is_verbs = matches!(ground, Ground::Verbs(_));
    play(&Plan::new(release, ground).ranks(4), |job| {
        job.run(Allreduce.of(MIB))?;
        job.split(2)?;
        job.run(Allreduce.of(MIB))?;
        job.run(AllToAll.of(64 * KIB))?;
        job.destroy()?;
        job.run(AllToAll.of(64 * KIB))?;
        job.abort()?;
        // With no communicator left, NCCL may unload the plugin.
        for close in [braid_real_nccl::Job::destroy, braid_real_nccl::Job::abort] {
            job.init()?;
            job.run(Allreduce.of(MIB))?;
            close(job)?;
        }
        if is_verbs {
            let left = job.fabric().counters();
            ensure!((left.live_qps, left.live_cqs) == (0, 0), "{left:?}");
        }
        Ok(())
    })
    .map(drop)
}

/// The paths are slow enough that the operation would take seconds.
fn killed_rank(release: &str, ground: Ground) -> Result<()> {
    play(&Plan::new(release, ground).ranks(3), |job| {
        job.run(Allreduce.of(64 * KIB))?;
        job.begin(Allreduce.of(32 * MIB))?;
        thread::sleep(Duration::from_millis(200));
        job.kill(2);
        let failures = job.failures();
        let is_remote = |failure: &_| matches!(failure, Some(Failure::Code(_, Failure::REMOTE)));
        ensure!(failures.iter().all(is_remote), "{failures:?}");
        job.abort()?;
        job.init()?;
        job.run(Allreduce.of(MIB)).map(drop)
    })
    .map(drop)
}

/// As a framework's watchdog does, with requests that can never finish.
fn abort_while_the_network_is_dead(release: &str) -> Result<()> {
    use braid_soft_fabric::Fault;
    let mut plan = Plan::new(release, Ground::verbs("40")?);
    plan.patience = Duration::from_secs(2);
    play(&plan, |job| {
        job.begin_midway(Allreduce.of(16 * MIB))?;
        job.fabric().set_fault(0, Fault::Silent);
        let failures = job.failures();
        ensure!(
            failures == [const { Some(Failure::Stuck) }; 2],
            "{failures:?}"
        );
        job.abort()?;
        job.fabric().set_fault(0, Fault::None);
        job.init()?;
        job.run(Allreduce.of(MIB)).map(drop)
    })
    .map(drop)
}

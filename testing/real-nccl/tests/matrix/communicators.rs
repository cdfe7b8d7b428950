//! Communicators that come and go.

use std::thread;
use std::time::Duration;

use anyhow::{Result, ensure};
use braid_real_nccl::Operation::{AllToAll, Allreduce};
use braid_real_nccl::{Failure, Ground, Job, Plan};
use braid_soft_fabric::Fault;

use crate::{KIB, MIB, can_run, play, tcp, verbs};

matrix! {
    quick verbs_split_abort_and_again = split_abort_and_again(verbs());
    full tcp_split_abort_and_again = split_abort_and_again(tcp());
    quick verbs_killed_rank = killed_rank(Ground::verbs("5,5,5,5")?);
    full tcp_killed_rank = killed_rank(Ground::Routed(vec![5.0; 4]));
    quick tcp_many_with_few_descriptors = many_with_few_descriptors(tcp());
    full verbs_many_with_few_descriptors = many_with_few_descriptors(verbs());
    full abort_while_the_network_is_dead;
}

fn split_abort_and_again(release: &str, ground: Ground) -> Result<()> {
    play(&Plan::new(release, ground).ranks(4), |job| {
        job.run(Allreduce.of(MIB))?;
        job.split(2)?;
        job.run(Allreduce.of(MIB))?;
        job.run(AllToAll.of(64 * KIB))?;
        job.destroy()?;
        job.run(AllToAll.of(64 * KIB))?;
        job.abort()?;
        // With no communicator left, NCCL may unload the plugin.
        for close in [Job::destroy, Job::abort] {
            job.init()?;
            job.run(Allreduce.of(MIB))?;
            close(job)?;
        }
        if let Some(fabric) = job.fabric_if_any() {
            let left = fabric.counters();
            ensure!((left.live_qps, left.live_cqs) == (0, 0), "{left:?}");
        }
        Ok(())
    })
    .map(drop)
}

fn many_with_few_descriptors(release: &str, ground: Ground) -> Result<()> {
    play(&Plan::new(release, ground).crowded(), |job| {
        job.open_many()?;
        job.warm_up(AllToAll.of(4 * MIB))
    })
    .map(drop)
}

/// The paths are slow enough that the operation would take seconds.
fn killed_rank(release: &str, ground: Ground) -> Result<()> {
    let plan = Plan::new(release, ground).ranks(3);
    if !can_run(&plan) {
        return Ok(());
    }
    let mut job = plan.start()?;
    job.run(Allreduce.of(64 * KIB))?;
    job.set_patience(Duration::from_secs(8));
    job.begin(Allreduce.of(64 * MIB))?;
    thread::sleep(Duration::from_millis(200));
    job.kill(2);
    for (rank, failure) in job.failures().into_iter().enumerate() {
        let has_heard = match release {
            // Their proxies only log a plugin's error, so the program waits.
            "2.18.3" | "2.26.2" | "2.27.7" => job.log(rank).0.contains(" -> 6"),
            _ => matches!(failure, Some(Failure::Code(_, Failure::REMOTE))),
        };
        ensure!(has_heard, "{failure:?}\n{}", job.log(rank).remarks());
    }
    abort_and_start_again(release, job)
}

/// As a framework's watchdog does, with requests that can never finish.
fn abort_while_the_network_is_dead(release: &str) -> Result<()> {
    let plan = Plan::new(release, Ground::verbs("40")?);
    if !can_run(&plan) {
        return Ok(());
    }
    let mut job = plan.start()?;
    job.run(Allreduce.of(MIB))?;
    job.set_patience(Duration::from_secs(2));
    job.begin_midway(Allreduce.of(16 * MIB))?;
    job.fabric().set_fault(0, Fault::Silent);
    let failures = job.failures();
    let is_stuck = failures == [const { Some(Failure::Stuck) }; 2];
    ensure!(is_stuck, "{failures:?}");
    abort_and_start_again(release, job)
}

fn abort_and_start_again(release: &str, mut job: Job) -> Result<()> {
    if release == "2.25.1" {
        braid_skip::inapplicable("the abort, which this NCCL never finishes during an operation");
        return Ok(());
    }
    job.abort()?;
    if let Some(fabric) = job.fabric_if_any() {
        fabric.set_fault(0, Fault::None);
    }
    job.set_patience(Duration::from_secs(30));
    job.init()?;
    job.run(Allreduce.of(MIB))?;
    job.end().map(drop)
}

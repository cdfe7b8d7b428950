//! What an operator is told when a job stands still. `nccl-job faults` scores many more cases.

use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use braid_real_nccl::mishaps::{Case, Mishap, Pattern, Scene};
use braid_real_nccl::{Death, Ground, Job, Operation, Plan};
use braid_soft_fabric::Fault;
use nix::sys::signal::Signal;

use crate::{KIB, can_run, tcp};

const NEVER: Duration = Duration::from_secs(3600);

matrix! {
    newest late_kernel = is_named(Mishap::Late { time: NEVER, is_on_gpu: true }, 1);
    full late_cpu = is_named(Mishap::Late { time: NEVER, is_on_gpu: false }, 0);
    full late_in_every_step = is_named(Mishap::Late { time: Duration::from_millis(150), is_on_gpu: false }, 1);
    full frozen = is_named(Mishap::Frozen, 0);
    full killed = is_named(Mishap::Killed, 1);
    full slow_link = is_named(Mishap::SlowLink(0.5), 1);
    full a_slow_link_shows_in_small_messages_on_tcp;
    full dead_link = is_named(Mishap::DeadLink, 0);
    full dead_link_behind_standbys = is_named(Mishap::DeadLink, 2);
    full dead_nic = is_named(Mishap::DeadNic(Death::PortDown), 2);
    newest a_blocked_peer_is_told_once_and_the_record_outlives_the_job;
    newest an_aborted_rank_says_for_whom_it_waited;
}

/// Rank 2 shares its machine with rank 1, and the question is asked on another.
fn case(mishap: Mishap, rdma_devices: usize) -> Case {
    let (hosts, pattern) = (vec![0, 1, 1, 2], Pattern::Ring);
    Case {
        scene: Scene {
            hosts,
            rdma_devices,
            pattern,
            bytes: 256 * KIB,
        },
        mishap,
        victim: 2,
        asker: 0,
        haste: Duration::ZERO,
    }
}

fn is_named(release: &str, mishap: Mishap, rdma_devices: usize) -> Result<()> {
    solve(release, case(mishap, rdma_devices))
}

fn a_slow_link_shows_in_small_messages_on_tcp(release: &str) -> Result<()> {
    let mut case = case(Mishap::SlowLink(0.5), 0);
    case.scene.bytes = 32 * KIB;
    solve(release, case)
}

/// A loaded machine may need several questions, but none may be sure of a wrong answer.
fn solve(release: &str, case: Case) -> Result<()> {
    let plan = Plan::new(release, tcp());
    if !can_run(&case.scene.plan(&plan)) {
        return Ok(());
    }
    let (job, link, _) = case.stage(&plan)?;
    thread::sleep(Duration::from_secs(1));
    until("it was named", || {
        let first = job.why(case.asker)?.into_iter().next();
        ensure!(
            first
                .as_ref()
                .is_none_or(|it| !it.sure || case.is_named(it, &link)),
            "{first:?}"
        );
        Ok(first.is_some_and(|it| case.is_named(&it, &link)))
    })
}

fn until(what: &str, mut holds: impl FnMut() -> Result<bool>) -> Result<()> {
    let deadline = Instant::now() + Duration::from_secs(20);
    while !holds()? {
        ensure!(Instant::now() < deadline, "it never came about that {what}");
        thread::sleep(Duration::from_millis(100));
    }
    Ok(())
}

fn a_blocked_peer_is_told_once_and_the_record_outlives_the_job(release: &str) -> Result<()> {
    let case = self::case(Mishap::DeadNic(Death::Silent), 1);
    let plan = Plan::new(release, tcp())
        .channels(4)
        .set("NCCL_DEBUG_SUBSYS", "INIT,NET");
    if !can_run(&case.scene.plan(&plan)) {
        return Ok(());
    }
    let (job, ..) = case.stage(&plan)?;
    let told = |job: &Job, words| {
        let logs = [0, 3].map(|rank| job.log(rank).0);
        let lines = logs.iter().flat_map(|it| it.lines());
        lines
            .filter(|it| it.contains(&format!("on node1 {words}")))
            .count()
    };
    until("both neighbours warned", || {
        Ok(told(&job, "is blocked") >= 2)
    })?;
    Death::mend(job.fabric(), 1);
    until("they resumed", || {
        Ok(told(&job, "can be reached again") >= 2)
    })?;
    ensure!([told(&job, "is blocked"), told(&job, "can be reached again")] == [2; 2]);

    let tells_of_wait = |words| {
        let said = [0, 3].map(|rank| job.braid(rank, words).unwrap_or_default());
        said.concat().contains("s for rank")
    };
    until("top showed no wait", || Ok(!tells_of_wait("top")))?;
    (1..3).try_for_each(|rank| job.signal(rank, Signal::SIGSTOP))?;
    until("top showed a wait", || Ok(tells_of_wait("top")))?;
    ([0, 3].into_iter()).try_for_each(|rank| job.signal(rank, Signal::SIGKILL))?;
    until("the record told of it", || Ok(tells_of_wait("why")))
}

fn an_aborted_rank_says_for_whom_it_waited(release: &str) -> Result<()> {
    let plan = Plan::new(release, Ground::verbs("40")?);
    if release == "2.25.1" {
        braid_skip::inapplicable("the abort, which this NCCL never finishes during an operation");
        return Ok(());
    } else if !can_run(&plan) {
        return Ok(());
    }
    let mut job = plan.start()?;
    job.run(Operation::Allreduce.of(1024 * KIB))?;
    job.set_patience(Duration::from_secs(2));
    job.begin_midway(Operation::Allreduce.of(16 * 1024 * KIB))?;
    job.fabric().set_fault(0, Fault::Silent);
    job.failures();
    job.set_patience(Duration::from_secs(30));
    job.abort()?;
    for rank in [0, 1] {
        let log = job.log(rank);
        let lines = Vec::from_iter(
            log.0
                .lines()
                .filter(|it| it.contains("had kept this rank waiting")),
        );
        let peer = format!("rank {} on ", 1 - rank);
        ensure!(
            matches!(lines[..], [line] if line.contains(&peer)),
            "{}",
            log.remarks()
        );
    }
    Ok(())
}

//! Paths that die or choke in the middle of an operation.

use std::thread;
use std::time::Duration;

use anyhow::{Result, ensure};
use braid_faults::Treatment;
use braid_real_nccl::Operation::{self, AllToAll, Allgather, Allreduce, SendRecv};
use braid_real_nccl::{GpuDirect, Ground, Job, Plan, Weather};
use braid_soft_fabric::{Config, Fabric, Fault, LinkLayer, Placement};

use crate::{MIB, play};

matrix! {
    full simple = each_fault(|plan| plan.protocol("Simple"));
    full ll = each_fault(|plan| plan.protocol("LL"));
    quick ll128 = each_fault(|plan| plan.protocol("LL128"));
    full gpu_direct = each_fault(|plan| plan.gpu_direct(GpuDirect::DmaBuf));
    full three_of_four_paths_die;
    full roce_spine_dies;
    full tcp_path_dies;
    quick congestion_is_no_fault;
}

const PATHS: &str = "30,30,30,30";

type Break = fn(&Fabric);

const FAULTS: [(Operation, Break); 3] = [
    (Allreduce, |fabric| fabric.set_fault(0, Fault::Silent)),
    (SendRecv, |fabric| fabric.set_fault(1, Fault::LoseAcks)),
    (Allgather, |fabric| fabric.cut_next_write(2, 4096)),
];

/// Each has a job of its own, so that a fence can be for no other.
fn each_fault(release: &str, adapt: fn(Plan) -> Plan) -> Result<()> {
    let plan = adapt(Plan::new(release, Ground::verbs(PATHS)?));
    for (operation, fault) in FAULTS {
        play(&plan, |job| {
            job.run(operation.of(MIB))?;
            outlive(job, operation, fault)
        })?;
    }
    Ok(())
}

fn three_of_four_paths_die(release: &str) -> Result<()> {
    play(&Plan::new(release, Ground::verbs(PATHS)?), |job| {
        job.run(Allreduce.of(MIB))?;
        let kill = |path| move |fabric: &Fabric| fabric.set_fault(path, Fault::Silent);
        (0..3).try_for_each(|path| outlive(job, Allreduce, kill(path)))
    })
    .map(drop)
}

/// Lanes are hashed onto the paths, and some connections are made only after the fault.
fn roce_spine_dies(release: &str) -> Result<()> {
    let config = Config {
        link_layer: LinkLayer::Roce,
        placement: Placement::Hash { seed: 1 },
        ..PATHS.parse()?
    };
    play(&Plan::new(release, Ground::Verbs(config)).ranks(3), |job| {
        job.run(Allreduce.of(MIB))?;
        outlive(job, Allreduce, |fabric| fabric.set_fault(0, Fault::Silent))?;
        job.run(AllToAll.of(MIB)).map(drop)
    })
    .map(drop)
}

fn tcp_path_dies(release: &str) -> Result<()> {
    play(&Plan::new(release, Ground::Routed(vec![15.0; 4])), |job| {
        let work = Allreduce.of(16 * MIB);
        job.run(work)?;
        job.begin(work)?;
        thread::sleep(Duration::from_millis(50));
        job.network().treat(1, Treatment::Drop)?;
        job.finish()?;
        job.run(work)?;
        ensure!(job.fences() > 0, "the fault went unnoticed");
        // NCCL's own sockets may lie on that path, and it needs them to close.
        job.network().treat(1, Treatment::Forward)
    })
    .map(drop)
}

fn congestion_is_no_fault(release: &str) -> Result<()> {
    play(&Plan::new(release, Ground::verbs(PATHS)?), |job| {
        let work = Allreduce.of(4 * MIB);
        job.warm_up(work)?;
        for weather in [Weather::Paused, Weather::Throttled, Weather::AllSlow] {
            job.begin_midway(work)?;
            weather.pass(job, &[30.0; 4], 1)?;
            job.finish()?;
            ensure!(job.fences() == 0, "a lane was fenced under {weather:?}");
            job.warm_up(work)?;
        }
        Ok(())
    })
    .map(drop)
}

/// Breaks the fabric under one operation, which must finish, and a lane must be fenced for it.
pub fn outlive(job: &mut Job, operation: Operation, fault: impl Fn(&Fabric)) -> Result<()> {
    let (work, before) = (operation.of(4 * MIB), job.fences());
    job.begin_midway(work)?;
    fault(job.fabric());
    job.finish()?;
    // The policy may be resting the lanes that it hit.
    for _ in 0..100 {
        if job.fences() > before {
            return job.run(work).map(drop);
        }
        job.run(work)?;
    }
    anyhow::bail!("no lane was fenced under {work}")
}

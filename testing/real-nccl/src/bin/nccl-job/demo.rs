//! `nccl-job demo`.

use std::time::Duration;

use anyhow::Result;
use braid_real_nccl::{Death, Failure, Ground, Job, Net, Operation, Plan, Work};
use braid_soft_fabric::{Fault, Rate};
use indicatif::{ProgressBar, ProgressStyle};

const WORK: Work = Operation::Allreduce.of(8 << 20);
const OPERATIONS: usize = 10;
/// net_ib would retry for half a minute, and then end the job.
const PATIENCE: Duration = Duration::from_secs(3);

struct Scene {
    title: &'static str,
    paths: &'static str,
    /// Whether those are the rates of each machine's NICs, which then die in place of a path.
    has_nics: bool,
    /// The operation in the middle of which one dies.
    fatal: Option<usize>,
}

const SCENES: [Scene; 3] = [
    Scene {
        title: "One path is slow",
        paths: "30,30,30,6",
        has_nics: false,
        fatal: None,
    },
    Scene {
        title: "One path dies mid-run",
        paths: "30,30,30,30",
        has_nics: false,
        fatal: Some(OPERATIONS / 2),
    },
    Scene {
        title: "One NIC dies mid-run",
        paths: "30,30,30,30",
        has_nics: true,
        fatal: Some(OPERATIONS / 2),
    },
];

pub fn show(plan: Plan) -> Result<()> {
    if let Some(obstacle) = plan.obstacle() {
        println!("There is no real job to show, since {obstacle}.");
        return Ok(());
    }
    println!("Real NCCL on a stand-in GPU: an {WORK}, {OPERATIONS} times, on modelled RDMA paths.");
    println!("Each connection has four queue pairs, under NCCL's own net_ib as under braid.\n");
    println!("{:24}{:14}{:36}braid", "", "paths, MB/s", "net_ib");
    for scene in SCENES {
        let plan = scene.stage(plan.clone())?;
        if let Some(obstacle) = plan.obstacle() {
            println!("{:24}not shown, since {obstacle}", scene.title);
            continue;
        }
        let own = plan.clone().over(Net::Own);
        let own = scene.play(&own.set("NCCL_IB_QPS_PER_CONNECTION", 4))?;
        let ours = scene.play(&plan)?;
        println!("{:24}{:14}{own:36}{ours}", scene.title, scene.paths);
    }
    println!("\nEvery element of every finished operation was right.");
    Ok(())
}

impl Scene {
    fn rates(&self) -> Result<Vec<Rate>> {
        Ok(self
            .paths
            .split(',')
            .map(str::parse)
            .collect::<Result<_, _>>()?)
    }

    fn stage(&self, mut plan: Plan) -> Result<Plan> {
        plan.ground = Ground::verbs(self.paths)?;
        let nics = self.rates()?.len();
        Ok(match self.has_nics {
            true => plan.separate_cards(nics).channels(nics),
            false => plan,
        })
    }

    fn play(&self, plan: &Plan) -> Result<String> {
        let style = ProgressStyle::with_template("{msg} {bar:30} {pos}/{len}")?;
        let progress = ProgressBar::new(OPERATIONS as u64).with_style(style);
        progress.set_message(format!("{}, over {}", self.title, plan.carrier()));
        progress.tick();
        let mut job = plan.start()?;
        for (device, rate) in self
            .rates()?
            .repeat(2)
            .into_iter()
            .enumerate()
            .filter(|_| self.has_nics)
        {
            job.fabric().set_port_rate(device, rate);
        }
        job.warm_up(WORK)?;
        let mut times = Vec::new();
        for number in 1..=OPERATIONS {
            match self.operate(&mut job, number) {
                Ok(time) => times.push(time),
                Err(error)
                    if plan.net == Net::Own && error.downcast_ref() == Some(&Failure::Stuck) =>
                {
                    return Ok(format!("stuck in operation {number}"));
                }
                Err(error) => return Err(error),
            }
            progress.inc(1);
        }
        job.end()?;
        let seconds = times.iter().sum::<Duration>().as_secs_f64();
        let rate = (WORK.bytes * OPERATIONS) as f64 / seconds / 1e6;
        let longest = times.iter().max().map_or(0, Duration::as_millis);
        Ok(format!("{rate:.0} MB/s, the longest in {longest} ms"))
    }

    fn operate(&self, job: &mut Job, number: usize) -> Result<Duration> {
        if self.fatal != Some(number) {
            return job.run(WORK);
        }
        job.set_patience(PATIENCE);
        job.begin_midway(WORK)?;
        match self.has_nics {
            true => Death::PortDown.strike(job.fabric(), 1),
            false => job.fabric().set_fault(1, Fault::Silent),
        }
        job.finish()
    }
}

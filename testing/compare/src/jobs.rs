//! Jobs of real NCCL on the stand-in GPU.

use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use braid_real_nccl::{Failure, Net, Operation, Plan, Weather, Work};
use braid_soft_fabric::{Config, Fault, LinkLayer, Placement};
use rand::seq::IndexedRandom;
use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;

use crate::ground::Ground;
use crate::nic_loss::NicLoss;
use crate::summary::Shortfall;

/// Stands for a ground's paths where each round draws its own.
pub const DRAWN: &str = "drawn";
/// In MB/s. At three times that, two cores could not interpret the kernels fast enough.
const DRAWN_SUM: f64 = 100.0;
/// Of the paths' sum, half of which LL spends on flags. A control that the processor holds back
/// would flatter both sides.
const LEAST_CONTROL: f64 = 0.4;
/// In bytes. With less, the interpreter and not the paths would be the limit.
const LEAST_FOR_A_CHANNEL: usize = 512 << 10;
/// Timed in each job.
const OPERATIONS: usize = 8;
/// Or, where only speed is measured, enough to move about this much.
const SPEED_BYTES: usize = 32 << 20;
/// Short, so that the stall is most of the time of the one that a fault hits.
const STALLED_WORK: Work = Operation::Allreduce.of(2 << 20);
const CONGESTED_WORK: Work = Operation::Allreduce.of(8 << 20);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Trial {
    /// Bandwidth, with two channels.
    Speed(Work),
    /// Bandwidth, as a percentage of the control's, with this many channels.
    Share(Work, usize),
    /// The same, with paths, work and channels drawn from the round's seed. NCCL's own transport
    /// has a queue pair or a socket for each path, and if this says so braid has a lane for each.
    DrawnShare { lane_for_each: bool },
    /// The longest operation after a path has gone silent, with this many channels.
    Stall(usize),
    /// The longer of the operation that meets this weather and the next, with this many channels. No
    /// lane may be fenced.
    Congested(Weather, usize),
    /// As `Share`, from the second operation after both cores were busy with other work for a second.
    ShareAfterLoad(Work, usize),
    /// The time in which four ranks start seven more communicators.
    Start,
    /// With this many cards in each machine.
    Nic(NicLoss, usize),
}

impl Trial {
    pub fn has_control(self) -> bool {
        matches!(
            self,
            Self::Share(..) | Self::DrawnShare { .. } | Self::ShareAfterLoad(..)
        )
    }
}

/// What one round runs.
pub struct Round {
    trial: Trial,
    ground: Ground,
    seed: u64,
    rates: Vec<f64>,
    work: Work,
    channels: usize,
}

impl Round {
    pub fn new(trial: Trial, ground: Ground, seed: u64) -> Self {
        let (rates, work, channels) = match trial {
            Trial::Share(work, channels) | Trial::ShareAfterLoad(work, channels) => {
                (ground.rates(), work, channels)
            }
            Trial::Speed(work) => (ground.rates(), work, 2),
            Trial::Start | Trial::Nic(..) => (ground.rates(), STALLED_WORK, 2),
            Trial::Stall(channels) => (ground.rates(), STALLED_WORK, channels),
            Trial::Congested(_, channels) => (ground.rates(), CONGESTED_WORK, channels),
            Trial::DrawnShare { .. } => draw(&mut ChaCha8Rng::seed_from_u64(seed)),
        };
        Self {
            trial,
            ground,
            seed,
            rates,
            work,
            channels,
        }
    }

    /// In MB/s: the same job over NCCL's own transport, on one path as fast as all together.
    pub fn control(&self, plan: Plan) -> Result<f64> {
        let sum = self.rates.iter().sum();
        let control = self.bandwidth(&self.place(plan.over(Net::Own), &[sum])?)?;
        ensure!(
            control >= LEAST_CONTROL * sum,
            "it reached only {control:.0} of {sum} MB/s; the row needs two idle cores"
        );
        Ok(control)
    }

    /// In MB/s, or for a time in milliseconds.
    pub fn measure(&self, plan: Plan, patience: Duration) -> Result<f64> {
        if let Trial::Nic(loss, cards) = self.trial {
            let plan = Plan { patience, ..plan };
            return (loss.measure(plan, cards, self.seed as usize)).map_err(name_shortfall);
        }
        let mut plan = self.place(plan, &self.rates)?;
        match self.trial {
            Trial::Stall(_) => return self.stall(&Plan { patience, ..plan }),
            Trial::Congested(weather, _) => return self.congested(&plan, weather),
            Trial::Start => {
                let mut job = plan.crowded().start()?;
                let took = job.open_many()?;
                return job.end().map(|_| took.as_secs_f64() * 1e3);
            }
            Trial::ShareAfterLoad(..) => return self.bandwidth_after_load(&plan),
            Trial::DrawnShare { lane_for_each } if lane_for_each || plan.net == Net::Own => {
                let name = match plan.carrier() {
                    "IB" => "NCCL_IB_QPS_PER_CONNECTION",
                    "Socket" => "NCCL_NSOCKS_PERTHREAD",
                    _ => "NCCL_BRAID_LANES",
                };
                // First, so that the user's own settings prevail.
                let setting = (name.into(), self.rates.len().to_string());
                plan.settings.insert(0, setting);
            }
            Trial::Speed(_) | Trial::Share(..) | Trial::DrawnShare { .. } | Trial::Nic(..) => {}
        }
        self.bandwidth(&plan)
    }

    fn place(&self, plan: Plan, rates: &[f64]) -> Result<Plan> {
        let paths = Vec::from_iter(rates.iter().map(f64::to_string)).join(",");
        let paths = paths.replace("inf", "unlimited");
        let ground = match self.ground {
            Ground::Loopback => braid_real_nccl::Ground::Loopback,
            Ground::Namespaces(_) => braid_real_nccl::Ground::Routed(rates.into()),
            Ground::Hashed(_) => braid_real_nccl::Ground::Verbs(Config {
                link_layer: LinkLayer::Roce,
                placement: Placement::Hash { seed: self.seed },
                ..paths.parse()?
            }),
            _ => braid_real_nccl::Ground::verbs(&paths)?,
        };
        // For RoCE: the soft fabric has no sysfs entries from which net_ib could choose.
        let plan = match (self.ground, plan.net) {
            (Ground::Hashed(_), Net::Own) => plan.set("NCCL_IB_GID_INDEX", 3),
            _ => plan,
        };
        Ok(Plan { ground, ..plan }.channels(self.channels))
    }

    fn operations(&self) -> usize {
        match self.trial {
            Trial::Speed(work) => (SPEED_BYTES / work.bytes).clamp(1, 100),
            _ => OPERATIONS,
        }
    }

    fn bandwidth(&self, plan: &Plan) -> Result<f64> {
        let mut job = plan.start()?;
        let bandwidth = job.bandwidth(self.work, self.operations())?;
        job.end().map(|_| bandwidth)
    }

    fn bandwidth_after_load(&self, plan: &Plan) -> Result<f64> {
        let mut job = plan.start()?;
        job.warm_up(self.work)?;
        let end = Instant::now() + Duration::from_secs(1);
        thread::scope(|scope| {
            for _ in 0..2 * thread::available_parallelism()?.get() {
                scope.spawn(|| while Instant::now() < end {});
            }
            while Instant::now() < end {
                job.run(self.work)?;
            }
            anyhow::Ok(())
        })?;
        job.run(self.work)?;
        let time = job.run(self.work)? + job.run(self.work)?;
        job.end()
            .map(|_| 2.0 * self.work.bytes as f64 / time.as_secs_f64() / 1e6)
    }

    fn congested(&self, plan: &Plan, weather: Weather) -> Result<f64> {
        let mut job = plan.start()?;
        job.warm_up(self.work)?;
        job.begin(self.work)?;
        thread::sleep(Duration::from_millis(20));
        weather.pass(&job, &self.rates, self.seed as usize % self.rates.len())?;
        let longest = job.finish()?.max(job.run(self.work)?);
        let fences = job.fences();
        let warnings = |process| job.log(process).warnings().join("\n");
        ensure!(
            fences == 0,
            "{fences} lanes were fenced:\n{}",
            Vec::from_iter(job.processes().map(warnings))
                .join("\n")
                .trim()
        );
        job.end().map(|_| longest.as_secs_f64() * 1e3)
    }

    fn stall(&self, plan: &Plan) -> Result<f64> {
        let mut job = plan.start()?;
        job.bandwidth(self.work, 1)?;
        job.begin_midway(self.work)?;
        let path = self.seed as usize % self.rates.len();
        job.fabric().set_fault(path, Fault::Silent);
        // A connection may first use that path in a later operation.
        let mut longest = job.finish();
        for _ in 0..OPERATIONS {
            longest = longest.and_then(|longest| Ok(job.run(self.work)?.max(longest)));
        }
        let longest = longest.map_err(name_shortfall)?;
        job.end().map(|_| longest.as_secs_f64() * 1e3)
    }
}

fn name_shortfall(error: anyhow::Error) -> anyhow::Error {
    match error.downcast_ref() {
        Some(Failure::Stuck) => error.context(Shortfall::Never),
        Some(Failure::Code(..)) => error.context(Shortfall::Fatal),
        _ => error,
    }
}

/// Two to eight paths, the fastest up to ten times the slowest.
fn draw(rng: &mut ChaCha8Rng) -> (Vec<f64>, Work, usize) {
    let paths = rng.random_range(2..=8);
    let weights = Vec::from_iter((0..paths).map(|_| rng.random_range(1.0..10.0)));
    let scale = DRAWN_SUM / weights.iter().sum::<f64>();
    let rates = weights.iter().map(|weight| (weight * scale).round());
    let operation = Operation::ALL.choose(rng).expect("there are some");
    let (bytes, channels) = (1 << rng.random_range(20..=23), 1 << rng.random_range(0..=4));
    let work = operation.of((channels * LEAST_FOR_A_CHANNEL).max(bytes));
    (rates.collect(), work, channels)
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use super::*;

    #[test]
    fn a_seed_gives_one_round_and_seeds_cover_the_stated_range() {
        let round = |seed| {
            let round = Round::new(
                Trial::DrawnShare {
                    lane_for_each: true,
                },
                Ground::SoftFabric(DRAWN),
                seed,
            );
            assert!((round.rates.iter().sum::<f64>() - DRAWN_SUM).abs() <= 4.0);
            assert!(round.rates.iter().all(|&rate| rate >= 1.0));
            (round.rates.len(), round.work, round.channels)
        };
        assert_eq!(round(7), round(7));
        let rounds = || (0..200).map(round);
        let paths: HashSet<_> = rounds().map(|round| round.0).collect();
        let channels: HashSet<_> = rounds().map(|round| round.2).collect();
        assert_eq!(paths, (2..=8).collect());
        assert_eq!(channels, [1, 2, 4, 8, 16].into());
    }
}

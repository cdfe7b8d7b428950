//! Jobs of real NCCL in which a whole NIC dies.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use braid_real_nccl::{Death, Job, Net, Operation, Plan, Work};
use braid_soft_fabric::Rate;

/// On the NIC that dies, sending and receiving.
const CONNECTIONS: usize = 16;
/// Short, so that a stall stands out.
const STALLED_WORK: Work = Operation::Allreduce.of(2 << 20);
/// So many channels fall evenly on any number of NICs up to four.
const SHARED_CHANNELS: usize = 12;
const SHARED_WORK: Work = Operation::Allreduce.of(6 << 20);
/// In MB/s, of all ports together. With more, the interpreter would be the limit.
const PORTS: f64 = 80.0;
const PROTOCOLS: [&str; 3] = ["Simple", "LL128", "LL"];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum NicLoss {
    /// How much longer the operation takes in which it dies.
    Stall(Death),
    /// The bandwidth while it is dead. NCCL's own transport runs on machines that lack it.
    Bandwidth,
    /// From its return until an operation has 95% of the rate before its death.
    Return(Death),
    /// The longest stall in a minute in which it dies and returns every second. The job may say ten
    /// lines.
    Flapping(Death),
}

impl NicLoss {
    pub fn unit(self) -> &'static str {
        match self {
            Self::Stall(_) | Self::Flapping(_) => "ms of stall",
            Self::Bandwidth => "MB/s without one",
            Self::Return(_) => "ms to full rate",
        }
    }

    /// The seed chooses the protocol, and the NIC that dies.
    pub fn measure(self, plan: Plan, cards: usize, seed: usize) -> Result<f64> {
        let protocol = PROTOCOLS[seed % PROTOCOLS.len()];
        let victim = seed % (2 * cards);
        let plan = |cards, channels| {
            let plan = plan.clone().separate_cards(cards).channels(channels);
            plan.protocol(protocol).set("NCCL_ALGO", "Ring")
        };
        let stalled = || plan(cards, cards * CONNECTIONS / 2).start();
        let shared = |present| -> Result<Job> {
            let job = plan(present, SHARED_CHANNELS).start()?;
            let rate = Rate::megabytes_per_second(PORTS / cards as f64);
            (0..2 * present).for_each(|device| job.fabric().set_port_rate(device, rate));
            Ok(job)
        };
        let is_own = plan(cards, 1).net == Net::Own;
        let mut job = match self {
            Self::Stall(_) | Self::Flapping(_) => stalled()?,
            Self::Bandwidth if is_own => shared(cards - 1)?,
            Self::Bandwidth | Self::Return(_) => shared(cards)?,
        };
        let milliseconds = |time: Duration| time.as_secs_f64() * 1e3;
        let figure = match self {
            Self::Stall(death) => milliseconds(job.stall(STALLED_WORK, death, victim)?),
            Self::Bandwidth => {
                job.run(SHARED_WORK)?;
                if !is_own {
                    Death::PortDown.strike(job.fabric(), victim);
                }
                job.bandwidth(SHARED_WORK, 6)?
            }
            Self::Return(death) => milliseconds(time_return(&mut job, death, victim)?),
            Self::Flapping(death) => milliseconds(flap(&mut job, death, victim)?),
        };
        job.end().map(|_| figure)
    }
}

fn time_return(job: &mut Job, death: Death, victim: usize) -> Result<Duration> {
    let usual = job.usual_time(SHARED_WORK)?;
    death.strike(job.fabric(), victim);
    let died_at = Instant::now();
    // Long enough for retries to have backed off.
    while died_at.elapsed() < Duration::from_secs(6) {
        job.run(SHARED_WORK)?;
    }
    Death::mend(job.fabric(), victim);
    let start = Instant::now();
    while job.run(SHARED_WORK)?.mul_f64(0.95) > usual {
        ensure!(
            start.elapsed() < Duration::from_secs(30),
            "it never returns"
        );
    }
    Ok(start.elapsed())
}

fn flap(job: &mut Job, death: Death, victim: usize) -> Result<Duration> {
    let (usual, mut longest) = (job.usual_time(STALLED_WORK)?, Duration::ZERO);
    (0..2).for_each(|process| drop(job.news(process)));
    let start = Instant::now();
    for half in 1..=120 {
        job.begin_midway(STALLED_WORK)?;
        match half % 2 {
            1 => death.strike(job.fabric(), victim),
            _ => Death::mend(job.fabric(), victim),
        }
        longest = longest.max(job.finish()?);
        while start.elapsed() < half * Duration::from_millis(500) {
            longest = longest.max(job.run(STALLED_WORK)?);
        }
    }
    let news = [job.news(0), job.news(1)].concat();
    ensure!(news.len() <= 10, "{} lines: {:#?}", news.len(), &news[..10]);
    Ok(longest.saturating_sub(usual))
}

//! One connection streams, and its network is uneven or is broken meanwhile.

use std::process::Command;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::{self, sleep};
use std::time::Duration;

use anyhow::{Context, Error, Result, anyhow, bail};
use braid_faults::{Cause, ENDLESS, End, Rank, Status, Treatment, Work, now};
use braid_host::log;
use braid_soft_fabric::{Fabric, Fault, Rate};

use crate::contender::{Contender, Source};
use crate::ground::Ground;
use crate::summary::{Shortfall, Summary};
use crate::timeline::Timeline;

/// Those that disturb one path take another in each round.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Trial {
    /// Bandwidth, of the sum of the paths.
    Share,
    /// The same from the first message on, over many placements.
    MeanShare,
    /// The same as `Share`, where each flow is capped and more flows get more.
    CappedShare,
    /// The time to use the new sum, after a path drops to a quarter.
    Slowdown,
    /// The same, after it has its rate back.
    Speedup,
    /// The same, after a silent path returns.
    Return,
    /// The longest stall, with every byte verified, after a path goes silent.
    Silence,
    /// The same, after a path begins to lose acknowledgements.
    LostAcks,
    /// The same, after a member's port goes down.
    PortDown,
    /// The time to resume, with every byte verified, after the only port and the set-up socket
    /// have been down for this many seconds.
    Outage(u64),
    /// The time until the other end reports a remote error.
    Kill(End),
    /// Lanes fenced on healthy paths, while a thread spins for each core.
    Fences,
}

/// The child process.
pub fn serve(source: &Source) -> Result<()> {
    // Warnings are what a fault is meant to cause.
    if std::env::var_os("NCCL_DEBUG").is_some() {
        log::echo(log::INFO);
    }
    braid_faults::serve(source.load()?, None)
}

impl Trial {
    pub fn unit(self) -> &'static str {
        match self {
            Self::Share | Self::CappedShare => "% of sum",
            Self::MeanShare => "mean % of sum",
            Self::Slowdown | Self::Speedup | Self::Return => "ms to adapt",
            Self::Silence | Self::LostAcks | Self::PortDown => "ms stalled",
            Self::Outage(_) => "ms to resume",
            Self::Kill(_) => "ms to error",
            Self::Fences => "fences",
        }
    }

    /// Its rounds, and for how many milliseconds each measures or waits.
    pub fn pace(self, ground: Ground) -> (u16, u64, Summary) {
        match self {
            Self::Share if ground.is_tcp() => (2, 4000, Summary::Median),
            Self::Share => (3, 700, Summary::Median),
            Self::CappedShare => (5, 1200, Summary::Median),
            Self::MeanShare => (20, 3000, Summary::Mean),
            Self::Fences => (1, 60_000, Summary::Largest),
            Self::Outage(_) => (1, 8000, Summary::Largest),
            Self::Return if ground.is_tcp() => (2, 8000, Summary::Largest),
            Self::Return => (2, 3000, Summary::Largest),
            Self::Slowdown | Self::Speedup => (4, 1000, Summary::Largest),
            _ => (4, 3000, Summary::Largest),
        }
    }

    pub fn run(
        self,
        contender: &Contender,
        ground: Ground,
        size: usize,
        round: u16,
        time: Duration,
    ) -> Result<f64> {
        let work = Work {
            connections: 1,
            size,
            varied: false,
            check: matches!(
                self,
                Self::Silence | Self::LostAcks | Self::PortDown | Self::Outage(_)
            ),
            members: ground.members(),
        };
        let run = Run::spawn(contender, work, time)?;
        run.connect()?;
        run.allow(ENDLESS)?;
        let rates = ground.rates();
        let (path, sum) = (usize::from(round) % rates.len(), rates.iter().sum::<f64>());
        let (settling, enough) = match ground.is_tcp() {
            false => (Duration::from_millis(300), 0.9),
            true => (Duration::from_millis(600), 0.85),
        };
        let set_rate = |factor: f64| -> Result<()> {
            let rate = Rate::megabytes_per_second(factor * rates[path]);
            run.fabric().map(|fabric| fabric.set_rate(path, rate))
        };
        if self != Self::MeanShare {
            sleep(settling);
        }
        let start = now();
        let elapsed = match self {
            Self::Share | Self::MeanShare | Self::CappedShare => {
                sleep(time);
                return Ok(100.0 * run.timeline(End::Receiver)?.rate(start, start + time) / sum);
            }
            Self::Fences => return run.fences_under_load(),
            Self::Slowdown => run.adapt(enough * (sum - 0.75 * rates[path]), || set_rate(0.25)),
            Self::Speedup => {
                set_rate(0.25)?;
                sleep(settling);
                run.adapt(enough * sum, || set_rate(1.0))
            }
            Self::Return => {
                run.set_silent(path, true)?;
                // Long enough for the attempts on it to have backed off.
                sleep(Duration::from_secs(2));
                run.adapt(enough * sum, || run.set_silent(path, false))
            }
            Self::Silence => {
                run.set_silent(path, true)?;
                run.longest_stall(start, 2 * settling)
            }
            Self::LostAcks => {
                run.fabric()?.set_fault(path, Fault::LoseAcks);
                run.longest_stall(start, 2 * settling)
            }
            Self::PortDown => {
                run.fabric()?.set_port_up(path % work.members, false);
                run.longest_stall(start, 2 * settling)
            }
            Self::Outage(seconds) => run.outage(Duration::from_secs(seconds)),
            Self::Kill(victim) => run.kill(victim),
        }?;
        Ok(elapsed.as_secs_f64() * 1e3)
    }
}

pub struct Run<'a> {
    ranks: [Rank; 2],
    contender: &'a Contender,
    work: Work,
    /// How long to measure, or to wait.
    time: Duration,
}

pub const ENDS: [End; 2] = [End::Sender, End::Receiver];

const LOOK_PACE: Duration = Duration::from_millis(400);

impl<'a> Run<'a> {
    pub fn spawn(contender: &'a Contender, work: Work, time: Duration) -> Result<Self> {
        let spawn = |end| {
            let mut command = Command::new(std::env::current_exe()?);
            command.arg("stream").stdout(std::io::stderr());
            let mut command = contender.equip(command);
            if let Some(network) = &contender.network {
                network.enter(end, &mut command)?;
            }
            if contender.has_two_nics {
                command.env("NCCL_IB_HCA", format!("=soft{}", end as usize));
            }
            Rank::spawn(command)
        };
        Ok(Self {
            ranks: [spawn(End::Sender)?, spawn(End::Receiver)?],
            contender,
            work,
            time,
        })
    }

    pub fn connect(&self) -> Result<()> {
        braid_faults::connect(&self.ranks[0], &self.ranks[1], self.work)?;
        for rank in &self.ranks {
            if let Some(failure) = rank.status()?.failure {
                bail!("connecting: {}", failure.text);
            }
        }
        Ok(())
    }

    pub fn rank(&self, end: End) -> &Rank {
        &self.ranks[end as usize]
    }

    pub fn allow(&self, messages: u64) -> Result<()> {
        self.ranks.iter().try_for_each(|rank| rank.allow(messages))
    }

    pub fn fabric(&self) -> Result<&Fabric> {
        let fabric = self.contender.fabric.as_ref();
        fabric.context("this needs the soft fabric")
    }

    pub fn set_silent(&self, path: usize, silent: bool) -> Result<()> {
        let (fault, treatment) = match silent {
            true => (Fault::Silent, Treatment::Drop),
            false => (Fault::None, Treatment::Forward),
        };
        match &self.contender.network {
            Some(network) => network.treat(path, treatment),
            None => self.fabric().map(|fabric| fabric.set_fault(path, fault)),
        }
    }

    pub fn status(&self, end: End) -> Result<Status> {
        let status = self.ranks[end as usize].status()?;
        match &status.failure {
            None => Ok(status),
            Some(failure) if failure.cause == Cause::Damage => Err(anyhow!(failure.text.clone())),
            Some(failure) => Err(Error::new(Shortfall::Fatal).context(failure.text.clone())),
        }
    }

    /// Fails if either rank has.
    pub fn timeline(&self, end: End) -> Result<Timeline> {
        ENDS.iter()
            .try_for_each(|&end| self.status(end).map(drop))?;
        Ok(Timeline {
            finishes: self.ranks[end as usize].timeline()?,
            message_size: self.work.size,
        })
    }

    /// Looks seldom, so as not to disturb what it measures.
    pub fn wait<T>(&self, mut look: impl FnMut() -> Result<Option<T>>) -> Result<T> {
        let deadline = now() + self.time;
        loop {
            sleep(LOOK_PACE);
            match look()? {
                Some(found) => return Ok(found),
                None if now() > deadline => return Err(Shortfall::Never.into()),
                None => {}
            }
        }
    }

    /// Waits until both ends have finished messages that are not yet posted.
    fn wait_for_progress(&self) -> Result<()> {
        let goal = self.status(End::Sender)?.posted + 8 * braid_faults::IN_FLIGHT;
        let finished = |end| self.status(end).map(|status| status.finished);
        self.wait(|| {
            Ok((finished(End::Sender)?.min(finished(End::Receiver)?) > goal).then_some(()))
        })
    }

    pub fn take_stall(&self) -> Result<Duration> {
        Ok(self.ranks[0].take_stall()?.max(self.ranks[1].take_stall()?))
    }

    /// Waits until every connection moves, and returns the longest stall since the last was taken.
    pub fn wait_for_all(&self) -> Result<Duration> {
        let mut longest = self.take_stall()?;
        self.wait(|| {
            ENDS.iter()
                .try_for_each(|&end| self.status(end).map(drop))?;
            let stall = self.take_stall()?;
            longest = longest.max(stall);
            Ok((stall < LOOK_PACE).then_some(longest))
        })
    }

    fn adapt(&self, rate: f64, change: impl FnOnce() -> Result<()>) -> Result<Duration> {
        let start = now();
        change()?;
        self.wait(|| {
            let timeline = self.timeline(End::Receiver)?;
            Ok(timeline.time_to_reach(rate, start, self.time))
        })
    }

    fn longest_stall(&self, start: Duration, watch: Duration) -> Result<Duration> {
        sleep(watch);
        self.wait_for_progress()?;
        let gap = |end| self.timeline(end).map(|line| line.longest_gap(start));
        Ok(gap(End::Sender)?.max(gap(End::Receiver)?))
    }

    fn outage(&self, length: Duration) -> Result<Duration> {
        let network = self.contender.network.as_ref();
        let network = network.context("this needs namespaces")?;
        network.set_link_up(End::Sender, false)?;
        self.fabric()?.set_port_up(0, false);
        sleep(length);
        let end = now();
        self.fabric()?.set_port_up(0, true);
        network.set_link_up(End::Sender, true)?;
        self.wait_for_progress()?;
        // Past the messages that were in flight, so that every lane they need has resumed.
        let finishes = self.timeline(End::Receiver)?.finishes;
        let mut since = finishes.into_iter().filter(|&finish| finish > end);
        let resumed = since.nth(braid_faults::IN_FLIGHT as usize);
        Ok(resumed.ok_or(Shortfall::Never)? - end)
    }

    fn kill(&self, victim: End) -> Result<Duration> {
        let (start, survivor) = (now(), &self.ranks[1 - victim as usize]);
        self.ranks[victim as usize].kill();
        let failure = self.wait(|| Ok(survivor.status()?.failure))?;
        match failure.cause {
            Cause::RemoteError => Ok(failure.at.saturating_sub(start)),
            Cause::OtherError | Cause::Damage => bail!(failure.text),
        }
    }

    fn fences_under_load(&self) -> Result<f64> {
        let (over, cores) = (AtomicBool::new(false), thread::available_parallelism()?);
        thread::scope(|scope| {
            for _ in 0..cores.get() {
                scope.spawn(|| {
                    while !over.load(Ordering::Relaxed) {
                        std::hint::spin_loop();
                    }
                });
            }
            sleep(self.time);
            over.store(true, Ordering::Relaxed);
        });
        self.wait_for_progress()?;
        let lanes = self.status(End::Sender)?.lanes;
        Ok(lanes.iter().map(|lane| f64::from(lane.fences)).sum())
    }
}

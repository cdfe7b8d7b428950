//! Machines that have NICs of their own, and the ways in which one dies.

use std::time::Duration;

use anyhow::Result;
use braid_soft_fabric::{Config, Fabric};

use crate::{GpuDirect, Ground, Job, Plan, Work};

const CARDS: [&str; 4] = ["e1:00.0", "e2:00.0", "e3:00.0", "e4:00.0"];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Death {
    PortDown,
    /// The link stays up.
    Silent,
    Fatal,
    Removed,
}

impl Death {
    pub fn strike(self, fabric: &Fabric, device: usize) {
        match self {
            Self::PortDown => fabric.set_port_up(device, false),
            Self::Silent => fabric.set_port_silent(device, true),
            Self::Fatal => fabric.fail_device(device),
            Self::Removed => fabric.remove_device(device),
        }
    }

    /// Of a death that can be undone.
    pub fn mend(fabric: &Fabric, device: usize) {
        fabric.set_port_up(device, true);
        fabric.set_port_silent(device, false);
    }
}

impl Plan {
    /// Two machines with GPUDirect, each with so many single-port cards whose firmware takes 0.5 ms for a
    /// command. Card `c` of rank `r` is device `r * cards + c`.
    #[must_use]
    pub fn separate_cards(mut self, cards: usize) -> Self {
        self.ground = Ground::Verbs(Config {
            devices: 2 * cards,
            firmware_time: Duration::from_micros(500),
            ..Config::default()
        });
        self.has_own_nics = true;
        self.ranks(2)
            .cards(&CARDS[..cards])
            .gpu_direct(GpuDirect::DmaBuf)
    }
}

impl Job {
    /// The median, after a warm-up.
    pub fn usual_time(&mut self, work: Work) -> Result<Duration> {
        const RUNS: usize = 7;
        self.warm_up(work)?;
        let mut times = (0..RUNS)
            .map(|_| self.run(work))
            .collect::<Result<Vec<_>>>()?;
        times.sort();
        Ok(times[RUNS / 2])
    }

    /// How much longer than usual the work takes, at worst, when a device dies under it.
    pub fn stall(&mut self, work: Work, death: Death, device: usize) -> Result<Duration> {
        let usual = self.usual_time(work)?;
        self.begin_midway(work)?;
        death.strike(self.fabric(), device);
        // It may have come too late for this one.
        let longest = self.finish()?.max(self.run(work)?);
        Ok(longest.saturating_sub(usual))
    }

    /// What braid has said in a process since the last time, at any level that is shown.
    pub fn news(&mut self, process: usize) -> Vec<String> {
        let log = self.log(process);
        let lines = log
            .0
            .lines()
            .filter_map(|line| line.split_once("NET/braid: "));
        let told = self.lines_told.entry(process).or_default();
        let news = Vec::from_iter(lines.skip(*told).map(|(_, text)| text.to_owned()));
        *told += news.len();
        news
    }
}

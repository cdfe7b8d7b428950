//! The workers, as the director sees them: two on each machine, of which one is never killed.

use std::fs::{self, File};
use std::io::{BufRead, BufReader, Write};
use std::path::PathBuf;
use std::process::Command;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use braid_process::{Children, Event, Signal};
use rand::RngExt;

use super::Plan;
use super::connections::Rank;
use super::ground::Ground;
use super::plan::SeededRng;
use super::protocol::{Order, Report};
use crate::End;

/// Even ranks are on one machine and odd ranks on the other.
pub const SURVIVORS: [Rank; 2] = [0, 1];
pub const VICTIMS: [Rank; 2] = [2, 3];

pub struct WorkerPool<'a> {
    plan: &'a Plan,
    workers: Children<Report>,
    journal: File,
}

impl<'a> WorkerPool<'a> {
    pub fn new(plan: &'a Plan) -> Result<Self> {
        fs::create_dir_all(plan.build.join("soak"))?;
        for rank in SURVIVORS.into_iter().chain(VICTIMS) {
            File::create(log(plan, rank))?;
        }
        Ok(Self {
            plan,
            workers: Default::default(),
            journal: File::create(log(plan, "director"))?,
        })
    }

    pub fn note(&self, what: impl std::fmt::Debug) {
        let line = format!("{:.3?} {what:?}\n", crate::now());
        let _ = (&self.journal).write_all(line.as_bytes());
    }

    pub fn spawn(&mut self, rank: Rank, ground: &Ground, rng: &mut SeededRng) -> Result<()> {
        let mut command = Command::new(&self.plan.worker[0]);
        command.args(&self.plan.worker[1..]);
        crate::forget_host_settings(&mut command);
        let settings = settings(rank, rng);
        self.note(("spawned", rank, &settings));
        command.env("NCCL_BRAID_TRANSPORT", self.plan.transport.to_string());
        command
            .env("NCCL_BRAID_OUTAGE_TIMEOUT", "60")
            .envs(settings);
        // Or the freed blocks that each thread keeps would count as allocated.
        command.env("GLIBC_TUNABLES", "glibc.malloc.tcache_count=0");
        let machine = [End::Sender, End::Receiver][rank % 2];
        ground.admit(machine, &self.plan.build, &mut command)?;
        let log = File::options().append(true).open(log(self.plan, rank))?;
        command.stdout(log.try_clone()?).stderr(log);

        self.workers
            .spawn(rank, command)
            .context("starting a worker")
    }

    pub fn is_present(&self, rank: Rank) -> bool {
        self.workers.get(rank).is_some()
    }

    pub fn kill(&mut self, rank: Rank) {
        self.note(("killed", rank));
        self.workers.remove(rank);
    }

    pub fn set_stopped(&self, rank: Rank, stopped: bool) {
        self.note(("stopped", rank, stopped));
        if let Some(worker) = self.workers.get(rank) {
            worker.signal(if stopped {
                Signal::SIGSTOP
            } else {
                Signal::SIGCONT
            });
        }
    }

    /// An order to a killed worker is dropped.
    pub fn tell(&self, rank: Rank, order: Order) -> Result<()> {
        let Some(worker) = self.workers.get(rank) else {
            return Ok(());
        };
        worker
            .channel()
            .send(&order)
            .with_context(|| format!("worker {rank} has died"))
    }

    /// It fails if a worker has gone that was not killed.
    pub fn receive(&mut self, patience: Duration) -> Result<Option<(Rank, Event<Report>)>> {
        let event = self.workers.receive(patience);
        if let Some((rank, Event::Gone)) = event
            && let Some(worker) = self.workers.remove(rank)
        {
            bail!("worker {rank} has died: {}", worker.reap()?);
        }
        Ok(event)
    }

    /// The plugin catches a panic and goes on, so only its log tells.
    pub fn check_logs(&self) -> Result<()> {
        for rank in SURVIVORS.into_iter().chain(VICTIMS) {
            for line in BufReader::new(File::open(log(self.plan, rank))?).lines() {
                let line = line?;
                let is_bad = line.contains("internal error") || line.contains("panicked");
                ensure!(!is_bad, "worker {rank} logged: {line}");
            }
        }
        Ok(())
    }
}

fn log(plan: &Plan, whose: impl std::fmt::Display) -> PathBuf {
    (plan.build).join(format!("soak/{}-{whose}.log", plan.transport))
}

/// One survivor has the defaults, and each new victim other settings.
fn settings(rank: Rank, rng: &mut SeededRng) -> Vec<(&'static str, &'static str)> {
    let mut pick = |values: &[&'static str]| values[rng.random_range(0..values.len())];
    match rank {
        0 => Vec::new(),
        1 => vec![("NCCL_BRAID_LANES", "6"), ("NCCL_SOCKET_NTHREADS", "2")],
        _ => vec![
            ("NCCL_BRAID_POLICY", pick(&["adaptive", "cast", "even"])),
            ("NCCL_BRAID_LANES", pick(&["", "", "1", "2", "16"])),
            ("NCCL_IB_SPLIT_DATA_ON_QPS", pick(&["0", "1"])),
            ("NCCL_IB_ADAPTIVE_ROUTING", pick(&["0", "1"])),
        ],
    }
}

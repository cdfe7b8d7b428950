//! The workers, as the director sees them: two on each machine, of which one is never killed.

use std::fs::{self, File};
use std::io::{BufRead, BufReader, Write};
use std::path::PathBuf;
use std::process::Command;
use std::sync::mpsc;
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use rand::RngExt;

use super::books::Seat;
use super::ground::Ground;
use super::protocol::{Event, Order};
use super::{Dice, Plan};
use crate::{End, Rank, write_line};

/// Even seats are on one machine and odd seats on the other.
pub const SURVIVORS: [Seat; 2] = [0, 1];
pub const MORTALS: [Seat; 2] = [2, 3];

/// `None` says that the worker has gone.
type Report = (Seat, Option<Event>);

pub struct Crew<'a> {
    plan: &'a Plan,
    workers: [Option<Rank>; 4],
    mouth: mpsc::Sender<Report>,
    reports: mpsc::Receiver<Report>,
    journal: File,
}

impl<'a> Crew<'a> {
    pub fn new(plan: &'a Plan) -> Result<Self> {
        fs::create_dir_all(plan.build.join("soak"))?;
        for seat in SURVIVORS.into_iter().chain(MORTALS) {
            File::create(log(plan, seat))?;
        }
        let (mouth, reports) = mpsc::channel();
        Ok(Self {
            plan,
            workers: Default::default(),
            mouth,
            reports,
            journal: File::create(log(plan, "director"))?,
        })
    }

    pub fn note(&self, what: impl std::fmt::Debug) {
        let line = format!("{:.3?} {what:?}\n", crate::now());
        let _ = (&self.journal).write_all(line.as_bytes());
    }

    pub fn hire(&mut self, seat: Seat, ground: &Ground, dice: &mut Dice) -> Result<()> {
        let mut command = Command::new(&self.plan.worker[0]);
        command.args(&self.plan.worker[1..]);
        crate::forget_host_settings(&mut command);
        let settings = settings(seat, dice);
        self.note(("hired", seat, &settings));
        command.env("NCCL_BRAID_TRANSPORT", self.plan.transport.to_string());
        command
            .env("NCCL_BRAID_OUTAGE_TIMEOUT", "60")
            .envs(settings);
        // Or the freed blocks that each thread keeps would count as allocated.
        command.env("GLIBC_TUNABLES", "glibc.malloc.tcache_count=0");
        let machine = [End::Sender, End::Receiver][seat % 2];
        ground.admit(machine, &self.plan.build, &mut command)?;
        let log = File::options().append(true).open(log(self.plan, seat))?;
        command.stdout(log.try_clone()?).stderr(log);

        let worker = Rank::spawn(command)?;
        let (socket, mouth) = (worker.socket().try_clone()?, self.mouth.clone());
        socket.set_read_timeout(None)?;
        thread::spawn(move || {
            let lines = BufReader::new(socket).lines();
            let events = lines.map_while(|line| serde_json::from_str(&line.ok()?).ok());
            (events.map(Some).chain([None])).try_for_each(|event| mouth.send((seat, event)))
        });
        self.workers[seat] = Some(worker);
        Ok(())
    }

    pub fn is_present(&self, seat: Seat) -> bool {
        self.workers[seat].is_some()
    }

    pub fn kill(&mut self, seat: Seat) {
        self.note(("killed", seat));
        self.workers[seat] = None;
    }

    pub fn set_stopped(&self, seat: Seat, stopped: bool) {
        self.note(("stopped", seat, stopped));
        (self.workers[seat].iter()).for_each(|worker| worker.set_stopped(stopped));
    }

    /// An order to a killed worker is dropped.
    pub fn tell(&self, seat: Seat, order: Order) -> Result<()> {
        let Some(worker) = &self.workers[seat] else {
            return Ok(());
        };
        write_line(worker.socket(), &order).with_context(|| format!("worker {seat} has died"))
    }

    pub fn hear(&mut self, patience: Duration) -> Result<Option<Report>> {
        let report = self.reports.recv_timeout(patience).ok();
        if let Some((seat, None)) = report
            && let Some(worker) = self.workers[seat].take()
        {
            bail!("worker {seat} has died: {}", worker.reap()?);
        }
        Ok(report)
    }

    /// The plugin catches a panic and goes on, so only its log tells.
    pub fn check_logs(&self) -> Result<()> {
        for seat in SURVIVORS.into_iter().chain(MORTALS) {
            for line in BufReader::new(File::open(log(self.plan, seat))?).lines() {
                let line = line?;
                let is_bad = line.contains("internal error") || line.contains("panicked");
                ensure!(!is_bad, "worker {seat} logged: {line}");
            }
        }
        Ok(())
    }
}

fn log(plan: &Plan, whose: impl std::fmt::Display) -> PathBuf {
    (plan.build).join(format!("soak/{}-{whose}.log", plan.transport))
}

/// One survivor has the defaults, and each new mortal other settings.
fn settings(seat: Seat, dice: &mut Dice) -> Vec<(&'static str, &'static str)> {
    let mut pick = |values: &[&'static str]| values[dice.random_range(0..values.len())];
    match seat {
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

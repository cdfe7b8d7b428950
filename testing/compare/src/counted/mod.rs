//! The cost of a plugin's calls: both ends on one thread, on a clock that the host moves.

mod callgrind;
mod clock;
mod connection;
mod direct;
mod exchange;
mod flush;
mod registration;
mod tally;

use std::fs;
use std::io::ErrorKind;
use std::path::Path;
use std::process::{Command, Stdio};

use anyhow::{Context, Result, bail, ensure};
use braid_host::Plugin;
use serde::{Deserialize, Serialize};

use crate::contender::Contender;
use callgrind::Cost;
pub use connection::connect_with;
pub use exchange::Traffic;
use tally::Tally;

const TIME_LIMIT_SECONDS: u32 = 300;

/// What the counted process does.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Workload {
    Exchange(Traffic),
    /// The sends that NCCL made on an H100, one operation after another.
    Recorded,
    /// One message of this size at a time, from the leanest of hosts.
    Direct(usize),
    /// Registering and deregistering one of this many regions that are already registered.
    Registration(usize),
    Flush,
}

/// Instructions.
#[derive(Clone, Copy)]
pub struct Counts {
    /// For each message or registration, without the tests that only waited.
    pub each: f64,
    /// The same with the host's loop.
    pub with_host: f64,
    /// An unsuccessful test of a send, and of a receive. Only an exchange has them.
    pub unsuccessful: [f64; 2],
}

/// Leaves callgrind's profiles in `STEM.callgrind` and, of the unsuccessful tests,
/// `STEM.test-send.callgrind` and `STEM.test-receive.callgrind`.
pub fn instructions(contender: &Contender, workload: Workload, stem: &Path) -> Result<Counts> {
    let parts = stem.with_added_extension("parts");
    // An interrupted run may have left its profiles.
    let _ = fs::remove_dir_all(&parts);
    fs::create_dir_all(&parts).with_context(|| parts.display().to_string())?;
    let program = std::env::current_exe()?;
    let tally = run(contender, callgrind::command(&program, &parts), workload)?;

    let cost = |section, extension| -> Result<Cost> {
        let path = callgrind::profile_path(&parts, section);
        let profile = fs::read_to_string(&path).with_context(|| path.display().to_string())?;
        // callgrind_annotate would take the cost of a call made before the section for the caller's.
        let readable = profile.replace("\ncalls=0 ", "\ncalls=1 ");
        let work = match section {
            0 => tally.to_string(),
            _ => format!("{} tests", exchange::IDLE_TESTS),
        };
        let readable = readable.replacen("\ndesc: ", &format!("\ndesc: Work: {work}\ndesc: "), 1);
        fs::write(stem.with_added_extension(extension), readable)?;
        Cost::read(&profile, &program, contender.library()?)
    };
    let Cost { plugin, total } = cost(0, "callgrind")?;
    let mut unsuccessful = [0.0; 2];
    if let Workload::Exchange(_) | Workload::Recorded = workload {
        let tests = [
            cost(1, "test-send.callgrind")?,
            cost(2, "test-receive.callgrind")?,
        ];
        unsuccessful = tests.map(|cost| cost.plugin as f64 / exchange::IDLE_TESTS as f64);
    }
    fs::remove_dir_all(&parts)?;
    let waiting: f64 = std::iter::zip(unsuccessful, tally.unsuccessful)
        .map(|(cost, count)| cost * count as f64)
        .sum();
    let each = |cost: u64| (cost as f64 - waiting) / tally.operations as f64;
    Ok(Counts {
        each: each(plugin),
        with_host: each(total),
        unsuccessful,
    })
}

/// For each message.
pub fn doorbells(contender: &Contender, traffic: Traffic) -> Result<f64> {
    let command = Command::new(std::env::current_exe()?);
    let tally = run(contender, command, Workload::Exchange(traffic))?;
    Ok(tally.doorbells as f64 / tally.operations as f64)
}

fn run(contender: &Contender, mut command: Command, workload: Workload) -> Result<Tally> {
    command.args(["count", &serde_json::to_string(&workload)?]);
    let output = match contender.equip(command).stderr(Stdio::inherit()).output() {
        Err(error) if error.kind() == ErrorKind::NotFound => {
            bail!("counting instructions needs valgrind (Debian: apt-get install valgrind)")
        }
        output => output?,
    };
    let status = output.status;
    ensure!(status.success(), "the counted process failed ({status})");
    let printed = String::from_utf8_lossy(&output.stdout);
    Ok(serde_json::from_str(printed.lines().last().unwrap_or(""))?)
}

/// The counted process.
pub fn serve(load: impl FnOnce() -> Result<Plugin>, workload: &str) -> Result<()> {
    // SAFETY: no memory is involved. The signal ends a hang at no cost to the loops.
    unsafe { libc::alarm(TIME_LIMIT_SECONDS) };
    braid_host::log::echo(braid_host::log::WARN);
    clock::take_over()?;
    let plugin = load()?;
    let tally = match serde_json::from_str(workload)? {
        Workload::Exchange(traffic) => exchange::count(&plugin, traffic),
        Workload::Recorded => exchange::count_recorded(&plugin),
        Workload::Direct(size) => direct::count(&plugin, size),
        Workload::Flush => flush::count(&plugin),
        Workload::Registration(regions) => registration::count(&plugin, regions),
    }?;
    println!("{}", serde_json::to_string(&tally)?);
    Ok(())
}

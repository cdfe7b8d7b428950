//! `make soak`.

use std::path::PathBuf;
use std::process::ExitCode;
use std::time::{Duration, SystemTime};
use std::{env, thread};

use anyhow::{Result, ensure};
use braid_faults::soak::{self, Plan, Transport};
use braid_host::Plugin;
use clap::Parser;

/// Checked traffic on many connections and threads, under path faults, churn and killed peers
#[derive(Parser)]
struct Options {
    /// How long the faults go on, such as 90s or 12h
    #[arg(long, default_value = "30m", value_parser = humantime::parse_duration)]
    duration: Duration,

    /// The transports, which run side by side
    #[arg(
        long,
        default_value = "verbs,tcp",
        value_delimiter = ',',
        ignore_case = true
    )]
    transport: Vec<Transport>,

    /// Fixes the random choices, but not the timing
    #[arg(long)]
    seed: Option<u64>,

    /// What `make all soft-fabric` filled; the logs go to soak/ in it
    #[arg(long, default_value = "build")]
    build: PathBuf,

    #[arg(long, hide = true)]
    worker: bool,
}

fn main() -> Result<ExitCode> {
    let mut options = Options::parse();
    let library = options.build.join("lib/libnccl-net-braid.so");
    ensure!(
        library.exists(),
        "{} is missing: run make",
        library.display()
    );
    if options.worker {
        // SAFETY: the library is braid.
        soak::work(unsafe { Plugin::load(library) }?)?;
        return Ok(ExitCode::SUCCESS);
    }

    let clock = SystemTime::UNIX_EPOCH.elapsed()?;
    let seed = options.seed.unwrap_or(clock.as_secs());
    println!(
        "seed {seed}; logs in {}",
        options.build.join("soak").display()
    );
    options.transport.sort();
    options.transport.dedup();
    let program = env::current_exe()?;
    let plans = options.transport.iter().map(|&transport| Plan {
        transport,
        duration: options.duration,
        seed,
        build: options.build.clone(),
        worker: vec![
            program.clone(),
            "--worker".into(),
            "--build".into(),
            options.build.clone(),
        ],
    });
    let soaks: Vec<_> = plans
        .map(|plan| thread::spawn(move || passes(&plan)))
        .collect();
    let verdicts = soaks.into_iter().map(|soak| soak.join().unwrap_or(false));
    let failures = verdicts.filter(|passed| !passed).count();
    Ok(ExitCode::from(u8::from(failures > 0)))
}

fn passes(plan: &Plan) -> bool {
    let outcome = soak::run(plan);
    match &outcome {
        Ok(totals) => println!("{}: passed: {totals}", plan.transport),
        Err(error) => println!("{}: FAILED: {error:#}", plan.transport),
    }
    outcome.is_ok()
}

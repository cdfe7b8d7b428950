//! `braid shakedown`: a first trial on two machines. Each step is another of braid's commands, in
//! processes of its own, so that one that crashes or hangs costs only itself.

mod report;
mod steps;
mod trial;

use std::io::{self, Write};
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use braid::launch::Meeting;

use crate::job::{Greeting, JobFlags, json};
use crate::results::Destination;
use report::{Entry, Report, Verdict};
use steps::{Plan, Step};
use trial::{Runner, STEP_LIMIT};

pub const EXAMPLES: &str = "\
Examples:
  srun -N 2 --ntasks-per-node 1 braid env --strict -- braid shakedown
  mpirun --host node1,node2 braid env --strict -- braid shakedown --root node1
  braid shakedown --ranks 2 --output /tmp/here.json      Both ranks on this machine

Exit status: 0 if no step failed, else 1.";

/// How long a rank waits for the other to end a step.
const PATIENCE: Duration = STEP_LIMIT.saturating_mul(2);

#[derive(clap::Args)]
pub struct Options {
    /// Where rank 0 writes the report
    #[arg(long, value_name = "FILE", default_value = "braid-shakedown.json")]
    output: PathBuf,

    /// The libnccl.so.2 whose net_ib is measured, from a wheel of NCCL 2.20 to 2.23, or 2.30 on
    /// [default: such a wheel that is installed]
    #[arg(long, value_name = "PATH")]
    nccl: Option<PathBuf>,

    /// The plugin's device on both machines
    #[arg(long, value_name = "INDEX", default_value_t = 0)]
    device: u16,

    /// The GPU on both machines; choose the one nearest to the device
    #[arg(long, value_name = "INDEX", default_value_t = 0)]
    gpu: u16,

    /// Whose GPU memory to try [default: by the GPUs of rank 0's machine]
    #[arg(long, value_name = "KIND", value_parser = ["cuda", "hip", "ze"], ignore_case = true)]
    memory: Option<String>,

    #[command(flatten)]
    job: JobFlags,
}

pub fn run(options: &Options) -> Result<ExitCode> {
    options.job.run(|meeting| {
        let meeting = meeting.filter(|meeting| meeting.size() == 2).context(
            "a shakedown takes two ranks: start one on each of two machines with mpirun, srun or \
             torchrun, or give --ranks 2",
        )?;
        let greeting = Greeting::led_by_rank_0();
        Greeting::check(&json::gather(meeting, &greeting, options.job.timeout)?)?;
        let runner = Runner::new(&options.job);
        let has_passed = match meeting.rank() {
            0 => lead(options, &runner, meeting)?,
            _ => follow(&runner, meeting)?,
        };
        Ok(u8::from(!has_passed).into())
    })
}

/// What rank 0 tells the other.
#[derive(Clone, serde::Serialize, serde::Deserialize)]
enum Order {
    Run(Vec<String>),
    Finish { has_passed: bool },
}

fn lead(options: &Options, runner: &Runner, meeting: &mut Meeting) -> Result<bool> {
    let destination = Destination::check(&options.output)?;
    let say = |line: &str| match destination {
        Destination::Stdout => crate::text::complain(line),
        _ => drop(writeln!(io::stdout(), "{line}")),
    };
    let mut tell = |order: Order| -> Result<_> {
        json::scatter(meeting, &vec![order.clone(); 2], PATIENCE)?;
        match order {
            Order::Run(words) => json::gather(meeting, &runner.run(&words), PATIENCE),
            Order::Finish { .. } => Ok(Vec::new()),
        }
    };
    let mut report = Report::default();
    for step in Step::ALL {
        let start = Instant::now();
        let mut entry = match step.plan(options, &report) {
            Plan::Skip(why) => Entry::new(step, Verdict::skipped(why)),
            Plan::Run(words) => match tell(Order::Run(words.clone())) {
                Ok(trials) => Entry::of_trials(step, words, trials),
                Err(cause) => Entry::new(step, Verdict::failed(format!("{cause:#}"))),
            },
        };
        entry.seconds = start.elapsed().as_millis() as f64 / 1e3;
        say(&entry.to_string());
        report.steps.push(entry);
    }
    let text = serde_json::to_string_pretty(&report)? + "\n";
    destination.write(text.as_bytes(), &mut io::stdout())?;
    if destination != Destination::Stdout {
        say(&format!(
            "The report is {}. It names hosts, addresses and settings, so read it before you send it.",
            options.output.display()
        ));
    }
    // Launchers end all ranks when one fails, so the other leaves only now.
    let has_passed = report.has_passed();
    tell(Order::Finish { has_passed })?;
    Ok(has_passed)
}

fn follow(runner: &Runner, meeting: &mut Meeting) -> Result<bool> {
    loop {
        match json::scatter(meeting, &[], PATIENCE)? {
            Order::Run(words) => json::gather(meeting, &runner.run(&words), PATIENCE)?,
            Order::Finish { has_passed } => return Ok(has_passed),
        };
    }
}

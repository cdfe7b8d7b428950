//! Measures braid beside NCCL's own transports, with the same host code, turn about.

mod bare;
mod contender;
mod counted;
mod cpu_time;
mod crowd;
mod disturbed;
mod ground;
mod jobs;
mod nic_loss;
mod operations;
mod outcome;
mod peer;
mod report;
mod rounds;
mod rows;
mod scale;
mod setup;
mod summary;
mod timed;
mod timeline;

use std::env::consts::ARCH;
use std::io::{self, Write};
use std::process::ExitCode;

use anyhow::{Result, ensure};
use braid_cli::ranks;
use clap::Parser;

use contender::Source;
use rounds::{Method, Rounds};

/// Measures braid beside NCCL's own transports. A missed target is reported, but is no failure
#[derive(Parser)]
#[command(args_conflicts_with_subcommands = true, disable_help_subcommand = true)]
struct Options {
    /// Run only the rows whose names contain one of these
    #[arg(value_name = "FILTER")]
    filters: Vec<String>,

    /// Show the rows without running them
    #[arg(long)]
    list: bool,

    /// Include the rows that wait or repeat for minutes, which otherwise have to be named in full
    #[arg(long)]
    long: bool,

    #[command(flatten)]
    method: Method,

    #[command(subcommand)]
    child: Option<Child>,
}

/// The processes that this program starts.
#[derive(clap::Subcommand)]
enum Child {
    #[command(hide = true)]
    Rank(Source),
    #[command(hide = true)]
    Stream(Source),
    #[command(hide = true)]
    Crowd {
        order: String,
        #[command(flatten)]
        source: Source,
    },
    #[command(hide = true)]
    Count {
        workload: String,
        #[command(flatten)]
        source: Source,
    },
}

fn main() -> ExitCode {
    let options = Options::parse();
    let outcome = match &options.child {
        None => compare(&options),
        Some(Child::Rank(source)) => ranks::serve(|| source.load()),
        Some(Child::Stream(source)) => disturbed::serve(source),
        Some(Child::Crowd { order, source }) => {
            (source.load()).and_then(|plugin| crowd::serve(&plugin, order))
        }
        Some(Child::Count { workload, source }) => counted::serve(|| source.load(), workload),
    };
    match outcome {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        }
    }
}

fn compare(options: &Options) -> Result<()> {
    let out = &mut io::stdout();
    let rows = rows::select(&options.filters, options.long || options.list)?;
    if options.list {
        for row in rows {
            writeln!(out, "{}", report::describe(row))?;
        }
        return Ok(());
    }
    let mut measurable = rows.iter().filter(|row| row.obstacle(ARCH).is_none());
    measurable.try_for_each(|row| options.method.check(row))?;

    writeln!(out, "{}", report::heading())?;
    let (mut met, mut missed, mut failed) = (0, 0, 0);
    let mut rounds = Rounds::new(&options.method);
    for row in rows {
        if let Some(reason) = row.obstacle(ARCH) {
            writeln!(out, "{}  skipped: {reason}", report::describe(row))?;
            continue;
        }
        let rest = match rounds.outcome(row) {
            Ok(outcome) => {
                met += u32::from(outcome.meets(row) == Some(true));
                missed += u32::from(outcome.meets(row) == Some(false));
                report::conclude(row, &outcome)
            }
            Err(error) => {
                failed += 1;
                format!("  FAILED: {error:#}")
            }
        };
        writeln!(out, "{}{rest}", report::describe(row))?;
    }
    writeln!(
        out,
        "\n{}\nTargets: {met} met, {missed} missed.",
        report::LEGEND
    )?;
    ensure!(failed == 0, "{failed} of the rows could not be measured");
    Ok(())
}

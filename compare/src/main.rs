//! Measures braid beside NCCL's own transports, with the same host code, turn about.

mod contender;
mod counted;
mod nccl;
mod report;
mod rows;
mod timed;

use std::io::{self, Write};
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use braid_cli::{ranks, units};
use clap::Parser;

use contender::{Setup, Side, Source};
use report::{Outcome, Samples};
use rows::{Ground, Measure, Row};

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

    /// Rounds of each timed row [default: 5 on the soft fabric, 15 on TCP, 1 if bytes are checked]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u16).range(1..))]
    rounds: Option<u16>,

    /// Each side's time in a round [default: 700ms on the soft fabric, 250ms on TCP]
    #[arg(long, value_name = "TIME", value_parser = units::parse_duration)]
    duration: Option<Duration>,

    /// Where callgrind's profiles are left, for callgrind_annotate
    #[arg(long, value_name = "DIR", default_value = "build/profiles")]
    profiles: PathBuf,

    #[command(flatten)]
    setup: Setup,

    #[command(subcommand)]
    child: Option<Child>,
}

/// The processes that this program starts.
#[derive(clap::Subcommand)]
enum Child {
    #[command(hide = true)]
    Rank(Source),
    #[command(hide = true)]
    Exchange {
        #[arg(long)]
        size: usize,
        #[arg(long)]
        messages: Vec<u64>,
        #[command(flatten)]
        source: Source,
    },
}

fn main() -> ExitCode {
    let options = Options::parse();
    let outcome = match &options.child {
        None => compare(&options),
        Some(Child::Rank(source)) => ranks::serve(|| source.load()),
        Some(Child::Exchange {
            size,
            messages,
            source,
        }) => counted::exchange(|| source.load(), *size, messages),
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
    let rows = rows::select(&options.filters)?;
    if options.list {
        for row in rows {
            writeln!(out, "{}", report::describe(row))?;
        }
        return Ok(());
    }
    rows.iter().try_for_each(|row| options.setup.check(row))?;

    writeln!(out, "{}", report::heading())?;
    let (mut met, mut missed, mut failed) = (0, 0, 0);
    for row in rows {
        let rest = match run(row, options) {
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

fn run(row: &Row, options: &Options) -> Result<Outcome> {
    // Modelled paths are steady. Loopback is noisy, and a median of many short rounds steadies it.
    let (rounds, milliseconds) = match row.ground {
        Ground::SoftFabric(_) => (5, 700),
        Ground::Loopback => (15, 250),
    };
    let time = options
        .duration
        .unwrap_or(Duration::from_millis(milliseconds));
    let rounds = match row.measure {
        Measure::Bandwidth(_) | Measure::BandwidthAfterSmall(_) | Measure::Latency(_) => {
            options.rounds.unwrap_or(rounds)
        }
        Measure::CheckedBandwidth(_) => options.rounds.unwrap_or(1),
        Measure::Instructions(_) | Measure::Doorbells(_) => 1,
    };
    let (mut peer, mut braid) = (Samples::default(), Samples::default());
    let mut turns = [(Side::Peer, &mut peer), (Side::Braid, &mut braid)];
    for _ in 0..rounds {
        for (side, samples) in &mut turns {
            let mut figure = sample(row, *side, time, options);
            // NCCL's socket transport can lose its place when a full TCP window parts a header
            // from its inline data. Turning inline data off would slow the peer down.
            if let (Err(error), Side::Peer, Ground::Loopback) = (&figure, *side, row.ground) {
                eprintln!("{}: repeating the peer's round after: {error:#}", row.name);
                figure = sample(row, *side, time, options);
            }
            samples.push(figure.context(side.name())?);
        }
        turns.reverse();
    }
    Ok(Outcome { peer, braid })
}

fn sample(row: &Row, side: Side, time: Duration, options: &Options) -> Result<f64> {
    let contender = options.setup.enter(row, side)?;
    let figure = match row.measure {
        Measure::Bandwidth(size) => timed::bandwidth(&contender, size, false, time),
        Measure::BandwidthAfterSmall(size) => timed::bandwidth_after_small(&contender, size, time),
        Measure::CheckedBandwidth(size) => timed::bandwidth(&contender, size, true, time),
        Measure::Latency(size) => timed::latency(&contender, size, time),
        Measure::Instructions(size) => {
            let name = format!("{}.{}.callgrind", row.name, side.name());
            counted::instructions(&contender, size, &options.profiles.join(name))
        }
        Measure::Doorbells(size) => counted::doorbells(&contender, size),
    }?;
    contender.leave()?;
    Ok(figure)
}

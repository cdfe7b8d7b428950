//! Measures braid beside NCCL's own transports, with the same host code, turn about.

mod contender;
mod counted;
mod disturbed;
mod nccl;
mod report;
mod rows;
mod timed;
mod timeline;

use std::io::{self, Write};
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use braid_cli::{ranks, units};
use braid_faults::Network;
use clap::Parser;

use contender::{Setup, Side, Source};
use disturbed::Shortfall;
use report::{Outcome, Samples, Summary};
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

    /// Include the rows that take more than 20 s, which otherwise have to be named in full
    #[arg(long)]
    long: bool,

    /// Rounds of each timed row [default: 1 to 20, by the row]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u16).range(1..))]
    rounds: Option<u16>,

    /// Each side's time in a round; of a fault's row, how long it waits [default: by the row]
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
    Stream(Source),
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
        Some(Child::Stream(source)) => disturbed::serve(source),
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
    let rows = rows::select(&options.filters, options.long || options.list)?;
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
        let obstacle = row.ground.has_namespaces().then(Network::obstacle);
        if let Some(reason) = obstacle.flatten() {
            writeln!(out, "{}  skipped: {reason}", report::describe(row))?;
            continue;
        }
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
    let (rounds, milliseconds, summary) = match (row.measure, row.ground) {
        (Measure::Stream(trial, _), ground) => trial.pace(ground),
        (Measure::CheckedBandwidth(_), _) => (1, 700, Summary::Median),
        (_, Ground::Loopback) => (15, 250, Summary::Median),
        _ => (5, 700, Summary::Median),
    };
    let time = options
        .duration
        .unwrap_or(Duration::from_millis(milliseconds));
    let rounds = match row.measure {
        Measure::Instructions(_) | Measure::Doorbells(_) => 1,
        _ => options.rounds.unwrap_or(rounds),
    };
    let (mut peer, mut braid) = (Samples::new(summary), Samples::new(summary));
    let mut turns = [(Side::Peer, &mut peer), (Side::Braid, &mut braid)];
    for round in 0..rounds {
        for (side, samples) in turns.iter_mut().filter(|turn| turn.1.shortfall.is_none()) {
            let mut figure = sample(row, *side, round, time, options);
            // NCCL's socket transport can lose its place when a full TCP window parts a header
            // from its inline data. Turning inline data off would slow the peer down.
            if let (Err(error), Side::Peer, Ground::Loopback) = (&figure, *side, row.ground) {
                eprintln!("{}: repeating the peer's round after: {error:#}", row.name);
                figure = sample(row, *side, round, time, options);
            }
            let shortfall = figure.as_ref().err().and_then(|error| error.downcast_ref());
            match (shortfall, *side) {
                (None, _) | (Some(Shortfall::Fatal), Side::Braid) => {
                    samples.push(figure.context(side.name())?)
                }
                (Some(&shortfall), _) => samples.shortfall = Some(shortfall),
            }
        }
        turns.reverse();
    }
    Ok(Outcome { peer, braid })
}

fn sample(row: &Row, side: Side, round: u16, time: Duration, options: &Options) -> Result<f64> {
    let contender = options.setup.enter(row, side, round)?;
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
        Measure::Stream(trial, size) => trial.run(&contender, row.ground, size, round, time),
    }?;
    contender.leave()?;
    Ok(figure)
}

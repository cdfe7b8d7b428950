//! `braid top`.

mod causes;
mod screen;
pub(crate) mod source;
pub(crate) mod view;

use std::io::{self, BufWriter, IsTerminal, Write};
use std::process::ExitCode;
use std::time::Duration;

use anyhow::Result;
use braid::live::{Process, Reading};
use screen::Screen;
use source::{Source, warn_of};

use crate::units::parse_duration;

pub const EXAMPLES: &str = "\
Examples:
  braid top                                    your jobs on this machine; q quits
  braid top --dir /var/log/braid               every job that writes there
  braid top --dir /var/log/braid --job 4711 --since 12h --once
                                               what a job saw before it died
  braid top --json | jq '.processes[].snapshot.connections[0]'";

/// Of `--json`.
const FORMAT: u32 = 1;

#[derive(clap::Args)]
pub struct Options {
    #[command(flatten)]
    source: Source,

    /// Print once and exit, as when the output is not a terminal
    #[arg(long)]
    once: bool,

    /// Print every counter once, as JSON
    #[arg(long, conflicts_with = "lanes")]
    json: bool,

    /// Show at most this many lanes [default: what fits the screen; all if printed once]
    #[arg(short = 'n', long, value_name = "N")]
    lanes: Option<usize>,

    /// The time between updates; jobs write once a second
    #[arg(long, value_name = "TIME", default_value = "1s", value_parser = parse_duration,
          conflicts_with_all = ["once", "json"])]
    interval: Duration,
}

pub fn run(options: &Options) -> Result<ExitCode> {
    let mut reading = options.source.read(true)?;
    let mut out = io::stdout().lock();
    if options.json {
        write_json(&reading, &mut out)?;
    } else if options.once || !out.is_terminal() {
        warn_of(&reading);
        let mut out = BufWriter::new(out);
        for line in view::lines(&reading, options.lanes, None) {
            writeln!(out, "{}", line.text)?;
        }
        out.flush()?;
    } else {
        let mut screen = Screen::open()?;
        loop {
            screen.draw(&view::lines(&reading, options.lanes, Some(screen.rows())))?;
            if !screen.wait(options.interval)? {
                break;
            }
            reading = options.source.read(true)?;
        }
    }
    Ok(ExitCode::SUCCESS)
}

/// Straight from the counters, since as a tree of JSON values they would take ten times the memory.
fn write_json(reading: &Reading, out: impl Write) -> io::Result<()> {
    #[derive(serde::Serialize)]
    struct Document<'a> {
        format: u32,
        problems: &'a [String],
        processes: &'a [Process],
    }
    let document = Document {
        format: FORMAT,
        problems: &reading.problems,
        processes: &reading.processes,
    };
    let mut out = BufWriter::new(out);
    serde_json::to_writer_pretty(&mut out, &document)?;
    writeln!(out)?;
    out.flush()
}

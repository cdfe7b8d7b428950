//! `braid report`: shows saved results, or compares two.

use std::io::Write;
use std::path::PathBuf;

use anyhow::{Result, anyhow, ensure};
use clap::ValueHint;

use crate::results::comparison::Comparison;
use crate::results::footprint::ensure_room;
use crate::results::{Destination, csv, load, page, starts_like_results, table};

pub const EXAMPLES: &str = "\
Examples:
  braid report run.json                         The table again
  braid report run.json --html run.html         One self-contained page with plots
  braid report run.json --csv > run.csv
  braid report before.json after.json           Both figures and their ratio, for each size
  braid report before.json after.json --html change.html";

#[derive(Debug, clap::Args)]
pub struct Options {
    /// A file from `braid bench --json`
    #[arg(value_name = "A", value_hint = ValueHint::FilePath)]
    first: PathBuf,

    /// Another, to compare with it
    #[arg(value_name = "B", value_hint = ValueHint::FilePath)]
    second: Option<PathBuf>,

    /// Also save one self-contained page with plots
    #[arg(long, value_name = "FILE")]
    html: Option<PathBuf>,

    /// Print CSV instead of the table
    #[arg(long, conflicts_with = "second")]
    csv: bool,
}

pub fn run(options: &Options, out: &mut impl Write) -> Result<()> {
    let destination = options
        .html
        .as_deref()
        .map(Destination::check)
        .transpose()?;
    if let Some(Destination::File(path)) = &destination {
        // As in `braid report --html a.json b.json`.
        ensure!(
            !starts_like_results(path) && path.extension().is_none_or(|ending| ending != "json"),
            "--html names the page to write, and {} looks like a results file",
            path.display()
        );
    }
    let page_is_printed = destination == Some(Destination::Stdout);
    ensure!(
        !(page_is_printed && options.csv),
        "--csv and --html cannot both be printed; give --html a file"
    );
    let first = load(&options.first)?;
    let second = options.second.as_deref().map(load).transpose()?;
    let comparison = second.as_ref().zip(options.second.as_ref());
    let comparison = comparison.map(|(second, path)| {
        let files = [&options.first, path].map(|path| path.to_string_lossy().into());
        Comparison::new([&first, second], files)
    });
    let comparison = comparison.transpose()?;
    if let Some(destination) = destination {
        let runs: Vec<_> = [&first].into_iter().chain(&second).collect();
        ensure_room(page::footprint(&runs)).map_err(|error| anyhow!("the page {error}"))?;
        let page = comparison
            .as_ref()
            .map_or_else(|| page::of_run(&first), page::of_comparison);
        destination.write(page.as_bytes(), out)?;
    }
    match comparison {
        _ if page_is_printed => {}
        Some(comparison) => comparison.write(out)?,
        None if options.csv => csv::write(&first, out)?,
        None => table::write(&first, out)?,
    }
    Ok(())
}

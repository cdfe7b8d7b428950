//! `braid metrics`.

mod rollups;
pub(crate) mod series;

use std::fs::Permissions;
use std::io::{self, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, Result, ensure};

use crate::replace::replace;
use crate::top::source::{Source, warn_of};

pub const EXAMPLES: &str = "\
Examples:
  braid metrics                                your jobs on this machine
  braid metrics --dir /var/log/braid --output /var/lib/node_exporter/braid.prom
                                               from a timer, for the textfile collector
  braid metrics --max-processes 0              only the rollups, ten series for each NIC
  braid metrics --print rules > braid.yml      alert rules for Prometheus";

#[derive(clap::Args)]
pub struct Options {
    #[command(flatten)]
    source: Source,

    /// Replace this file in one step, so that a collector never reads half of it
    #[arg(short, long, value_name = "FILE")]
    output: Option<PathBuf>,

    /// Export at most this many processes one by one, living ones first; rollups sum them all
    #[arg(long, value_name = "N", default_value_t = 64)]
    max_processes: usize,

    /// Print a file for the monitoring system, and no series
    #[arg(long, value_name = "WHAT", ignore_case = true)]
    print: Option<Companion>,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Companion {
    /// Alert rules for Prometheus
    Rules,
    /// A dashboard for Grafana
    Dashboard,
}

pub fn run(options: &Options) -> Result<ExitCode> {
    let text = match options.print {
        Some(Companion::Rules) => include_str!("rules.yml").into(),
        Some(Companion::Dashboard) => include_str!("dashboard.json").into(),
        None => {
            let reading = options.source.read(false)?;
            warn_of(&reading);
            series::text(reading, options.max_processes)?
        }
    };
    match options.output.as_deref().filter(|&path| path != "-") {
        Some(path) => publish(path, &text).with_context(|| format!("cannot write {path:?}"))?,
        None => io::stdout().write_all(text.as_bytes())?,
    }
    Ok(ExitCode::SUCCESS)
}

/// A timer may run this as root, so it follows no link.
fn publish(path: &Path, text: &str) -> Result<()> {
    let is_special = path
        .symlink_metadata()
        .is_ok_and(|metadata| !metadata.is_file());
    ensure!(!is_special, "it is not a plain file, so it is not replaced");
    // The collector runs as another user, whatever the umask is.
    let for_all = Permissions::from_mode(0o644);
    Ok(replace(path, text.as_bytes(), Some(for_all))?)
}

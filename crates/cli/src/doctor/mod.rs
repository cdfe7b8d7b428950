//! `braid doctor`: checks this machine and, with several ranks, every pair of their NICs.

mod coordinator;
mod devices;
mod differences;
mod fabric;
mod finding;
mod local;
mod report;
mod text;

use std::io::{self, ErrorKind, Write};
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Result, anyhow};
use braid::launch::Meeting;
use clap::value_parser;

use crate::env::hosts::Release;
use crate::job::{self, Greeting, JobFlags, json};
use crate::units::parse_duration;
use finding::Severity;
pub(crate) use local::settings_in_files;
use report::{Report, Status};

pub const EXAMPLES: &str = "\
Examples:
  braid doctor                              Check this machine
  srun -N 64 braid doctor                   Also probe every pair of NICs
  mpirun braid doctor --root node1-mgmt     Meet on a network other than the one in doubt
  braid doctor --ranks 8                    Probe this machine's NICs against each other
  braid doctor --json --fail-on fault       For a health check

Exit status: 0 healthy, 1 findings, 2 could not run.";

/// The link that is sought may be the one that keeps the ranks from meeting.
const IF_ALL_RUN: &str = "if every rank is running, suspect that rank's link to the root address, \
    and give --root an address on another network so that the link can be probed";

#[derive(clap::Args)]
pub struct Options {
    /// Print one JSON document
    #[arg(long)]
    json: bool,

    /// Show every rank, NIC and finding, and the settings that are at their defaults
    #[arg(short, long)]
    verbose: bool,

    /// The mildest finding that gives exit status 1
    #[arg(
        long,
        value_name = "SEVERITY",
        default_value = "warning",
        ignore_case = true
    )]
    fail_on: Severity,

    /// Whose files and library names to look for [default: rccl with an AMD GPU, else nccl]
    #[arg(long = "for", value_name = "LIBRARY", ignore_case = true)]
    host: Option<local::Host>,

    /// The release of NCCL to predict for, such as 2.29.7 [default: the one that is installed]
    #[arg(long, value_name = "VERSION")]
    release: Option<Release>,

    /// Flow labels or TCP source ports to try between each pair of NICs, 1 to 16
    #[arg(long, value_name = "N", default_value_t = 4, value_parser = value_parser!(u8).range(1..=16))]
    flows: u8,

    /// Fit the probe into about this long, leaving pairs out if need be
    #[arg(long, value_name = "TIME", value_parser = parse_duration, default_value = "60s")]
    time_limit: Duration,

    #[command(flatten)]
    job: JobFlags,
}

pub fn run(options: &Options) -> Result<ExitCode> {
    let mut have_met = false;
    let status = options.job.run(|meeting| {
        have_met = true;
        examine(options, meeting)
    });
    // The command's usual status for an error would read as a finding.
    Ok(status.unwrap_or_else(|mut error| {
        let kind = error.downcast_ref().map(braid::Error::kind);
        if !have_met && kind == Some(braid::ErrorKind::Remote) {
            error = anyhow!("{error:#}; {IF_ALL_RUN}");
        }
        job::report(&error);
        Status::CouldNotRun.into()
    }))
}

fn examine(options: &Options, mut meeting: Option<&mut Meeting>) -> Result<ExitCode> {
    if let Some(meeting) = &mut meeting {
        let own = Greeting::led_by_rank_0();
        Greeting::check(&json::gather(meeting, &own, options.job.timeout)?)?;
    }
    let (machine, own) = local::examine(options.host, options.release)?;
    let Some(meeting) = meeting else {
        return Ok(present(options, &[own], None)?.into());
    };
    let mut coordinator = coordinator::Coordinator::new(meeting, &machine, options.job.timeout);
    let Some(ranks) = coordinator.gather_ranks(&own)? else {
        return Ok(coordinator.follow()?.into());
    };
    let limits = fabric::Limits {
        flows: options.flows.into(),
        time: options.time_limit,
    };
    let probe = (ranks.len() > 1).then(|| coordinator.probe(fabric::deal(&ranks), limits));
    // Launchers end all ranks when one fails, so the others leave only once this is printed.
    let status = present(options, &ranks, probe.transpose()?)?;
    coordinator.finish(status)?;
    Ok(status.into())
}

fn present(
    options: &Options,
    ranks: &[local::Rank],
    probe: Option<fabric::Probe>,
) -> Result<Status> {
    let report = Report::new(ranks, probe, options.fail_on);
    let text = if options.json {
        serde_json::to_string_pretty(&report)? + "\n"
    } else {
        text::render(&report, options.verbose)
    };
    match io::stdout().write_all(text.as_bytes()) {
        Err(cause) if cause.kind() != ErrorKind::BrokenPipe => Err(cause.into()),
        _ => Ok(report.status),
    }
}

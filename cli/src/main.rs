//! The `braid` command.

use std::io::{self, ErrorKind};
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Result;
use braid_cli::{bench, doctor, job, metrics, ranks, top};
use braid_host::{Inspect, Plugin, Table};
use clap::Parser;

/// Tools for braid, a network plugin for NCCL and RCCL
#[derive(Parser)]
#[command(name = "braid", version)]
enum Command {
    /// Measure bandwidth, latency and each lane's share between two local ranks
    #[command(after_help = bench::EXAMPLES)]
    Bench(bench::Options),

    /// Check this machine, or under a launcher every pair of NICs
    #[command(after_help = doctor::EXAMPLES)]
    Doctor(doctor::Options),

    /// Watch the lanes of the jobs on this machine, worst first
    #[command(after_help = top::EXAMPLES)]
    Top(top::Options),

    /// Print the lanes of the jobs on this machine as Prometheus text
    #[command(after_help = metrics::EXAMPLES)]
    Metrics(metrics::Options),

    /// One rank of a benchmark
    #[command(hide = true)]
    Rank { plugin: Option<PathBuf> },
}

fn main() -> ExitCode {
    let outcome = match Command::parse() {
        Command::Bench(options) => {
            bench::run(&options, &mut io::stdout()).map(|()| ExitCode::SUCCESS)
        }
        Command::Doctor(options) => doctor::run(&options),
        Command::Top(options) => top::run(&options),
        Command::Metrics(options) => metrics::run(&options),
        Command::Rank { plugin } => ranks::serve(|| load(plugin)).map(|()| ExitCode::SUCCESS),
    };
    let error = match outcome {
        Ok(status) => return status,
        Err(error) => error,
    };
    // A reader such as `head` has seen enough, which needs no comment.
    if error.downcast_ref().map(io::Error::kind) != Some(ErrorKind::BrokenPipe) {
        job::report(&error);
    }
    ExitCode::FAILURE
}

fn load(path: Option<PathBuf>) -> Result<Plugin> {
    let inspect = Inspect {
        get_sched_state: Some(braid_plugin::ncclIbCastGetSchedState),
        set_tokens: Some(braid_plugin::ncclIbCastSetTokens),
        set_sched_parms: Some(braid_plugin::ncclIbCastSetSchedParms),
        get_lane_count: Some(braid_plugin::braidGetLaneCount),
        get_lane_stats: Some(braid_plugin::braidGetLaneStats),
    };
    // SAFETY: the plugin is our own, or a library that the user named as one.
    let plugin = unsafe {
        match path {
            Some(path) => Plugin::load(path),
            None => Plugin::new(Table::V8(&braid_plugin::ncclNetPlugin_v8), inspect),
        }
    };
    Ok(plugin?)
}

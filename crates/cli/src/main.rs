//! The `braid` command.

use std::io::{self, ErrorKind, Write};
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Result;
use braid_cli::{bench, doctor, env, job, manual, metrics, ranks, report, shakedown, top, why};
use braid_host::{Inspect, Plugin, Table};
use clap::{CommandFactory, Parser};
use clap_complete::Shell;

const OVERVIEW: &str = "\
Examples:
  eval \"$(braid env)\"                           Make NCCL or RCCL use braid
  braid doctor                                  Is this machine set up?
  braid bench                                   Bandwidth and latency between two local ranks
  braid why                                     Which rank or link is holding up the job?
  braid top                                     The lanes of the running jobs
  braid bench --help                            A command's flags, with examples

Sizes are written like 4096, 64K, 64KiB or 1m, in powers of 1024. Times are written like 250ms,
2s or 5m. 1 MB/s is a million bytes a second.";

const COMPLETIONS_EXAMPLES: &str = "\
Examples:
  source <(braid completions bash)
  braid completions zsh > ~/.zfunc/_braid
  braid completions fish > ~/.config/fish/completions/braid.fish";

const MANUAL_EXAMPLES: &str = "\
Examples:
  braid manual | man -l -
  braid manual > ~/.local/share/man/man1/braid.1";

/// Tools for braid, a network plugin for NCCL and RCCL
#[derive(Parser)]
#[command(name = "braid", version, after_help = OVERVIEW)]
enum Command {
    /// Set the variables by which NCCL or RCCL finds braid, for a shell or for one command
    #[command(after_help = env::EXAMPLES)]
    Env(env::Options),

    /// Measure bandwidth, latency and each lane's share, on this machine or under a launcher
    #[command(after_help = bench::EXAMPLES)]
    Bench(Box<bench::Options>),

    /// Show the saved results of a benchmark, or compare two
    #[command(after_help = report::EXAMPLES)]
    Report(report::Options),

    /// Check this machine, or under a launcher every pair of NICs
    #[command(after_help = doctor::EXAMPLES)]
    Doctor(doctor::Options),

    /// Try data, GPUDirect, bandwidth and failover between two machines, and write one report
    #[command(after_help = shakedown::EXAMPLES)]
    Shakedown(shakedown::Options),

    /// Name the rank or link that is holding up a job, from any one of its machines
    #[command(after_help = why::EXAMPLES)]
    Why(why::Options),

    /// Watch the lanes of the jobs on this machine, worst first
    #[command(after_help = top::EXAMPLES)]
    Top(top::Options),

    /// Print the lanes of the jobs on this machine as Prometheus text
    #[command(after_help = metrics::EXAMPLES)]
    Metrics(metrics::Options),

    /// Print completions for a shell
    #[command(after_help = COMPLETIONS_EXAMPLES)]
    Completions {
        /// The shell that will load them
        #[arg(ignore_case = true)]
        shell: Shell,
    },

    /// Print the manual page
    #[command(after_help = MANUAL_EXAMPLES)]
    Manual,

    /// One rank of a benchmark
    #[command(hide = true)]
    Rank { plugin: Option<PathBuf> },
}

fn main() -> ExitCode {
    let success = |()| ExitCode::SUCCESS;
    let outcome = match parse() {
        Command::Env(options) => env::run(&options).map(success),
        Command::Bench(options) => bench::run(&options, &mut io::stdout()).map(success),
        Command::Report(options) => report::run(&options, &mut io::stdout()).map(success),
        Command::Doctor(options) => doctor::run(&options),
        Command::Shakedown(options) => shakedown::run(&options),
        Command::Why(options) => why::run(&options).map(success),
        Command::Top(options) => top::run(&options),
        Command::Metrics(options) => metrics::run(&options),
        Command::Completions { shell } => print_completions(shell).map(success),
        Command::Manual => manual::write(Command::command(), &mut io::stdout()).map(success),
        Command::Rank { plugin } => ranks::serve(|| load(plugin)).map(success),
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

fn parse() -> Command {
    Command::try_parse().unwrap_or_else(|error| {
        let arguments: Vec<_> = std::env::args_os().skip(1).collect();
        if error.use_stderr() && arguments.first().is_some_and(|word| word == "env") {
            env::refuse(&arguments);
        }
        error.exit()
    })
}

fn print_completions(shell: Shell) -> Result<()> {
    // The generator offers hidden commands too, and panics if it cannot write.
    let all = Command::command();
    let shown = all.get_subcommands().filter(|part| !part.is_hide_set());
    let mut command = clap::Command::new("braid")
        .version(env!("CARGO_PKG_VERSION"))
        .subcommands(shown.cloned());
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut command, "braid", &mut script);
    Ok(io::stdout().write_all(&script)?)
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
            None => Plugin::new(Table::V8(&braid_plugin::ncclNetPlugin_v8), inspect)
                .map(|plugin| plugin.with_kill_lane(braid_plugin::braidKillLane)),
        }
    };
    Ok(plugin?)
}

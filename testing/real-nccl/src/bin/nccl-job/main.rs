//! Runs jobs of real NCCL, and is their ranks.

mod demo;
mod record;
mod side_by_side;
mod why;

use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use braid_real_nccl::{Build, Gpu, Ground, NEWEST, Operation, Plan, Work, parse_setting};
use clap::{Parser, ValueEnum};

/// Runs jobs of real NCCL over braid and over NCCL's own transports, and checks every element
#[derive(Parser)]
#[command(disable_help_subcommand = true)]
enum Command {
    /// Shows an allreduce over net_ib and over braid, with a slow path and with one that dies
    Demo(Options),
    /// Times operations over braid and over NCCL's own transport, turn about
    Time {
        #[command(flatten)]
        options: Options,
        /// The jobs over each
        #[arg(long, value_name = "N", default_value_t = 3, value_parser = clap::value_parser!(u8).range(1..))]
        runs: u8,
        /// Such as allreduce:8M. The others are reducescatter, allgather, broadcast, sendrecv and alltoall
        #[arg(value_name = "OPERATION:SIZE", required = true, value_parser = parse_work)]
        work: Vec<Work>,
    },
    /// Prints how NCCL calls braid, as a line of JSON for each operation, size and protocol
    Record(Options),
    /// Strikes jobs with seeded faults, and scores what braid why says; it needs root
    Faults {
        #[command(flatten)]
        options: Options,
        /// One job for each, as in $(seq 200)
        #[arg(required = true)]
        seeds: Vec<u64>,
    },
    /// Keeps asking braid why about healthy jobs on verbs and TCP; it needs root
    Healthy {
        #[command(flatten)]
        options: Options,
        #[arg(long, value_name = "N", default_value_t = 10)]
        minutes: u64,
    },
    #[command(hide = true)]
    Rank,
}

#[derive(clap::Args)]
struct Options {
    /// What make has left
    #[arg(long, value_name = "DIR", default_value = "build")]
    build: PathBuf,

    /// The release of NCCL to run on the stand-in GPU
    #[arg(long, default_value = NEWEST, conflicts_with = "nccl")]
    release: String,

    /// Runs this libnccl.so.2 on the machine's real GPU instead
    #[arg(long, value_name = "PATH", requires = "cudart")]
    nccl: Option<PathBuf>,

    /// The libcudart.so for that
    #[arg(long, value_name = "PATH", requires = "nccl")]
    cudart: Option<PathBuf>,

    /// Verbs on a soft fabric with these rates in MB/s, as in 30,30,30,6 [default: TCP on loopback]
    #[arg(long, value_name = "RATES", value_parser = Ground::verbs)]
    paths: Option<Ground>,

    #[arg(long, value_name = "N", default_value_t = 2)]
    ranks: usize,

    /// A setting for NCCL or braid; inherited ones are dropped
    #[arg(long = "set", value_name = "NAME=VALUE", value_parser = parse_setting)]
    settings: Vec<(String, String)>,
}

impl Options {
    fn plan(self) -> Plan {
        let plan = Plan::new(&self.release, self.paths.unwrap_or(Ground::Loopback));
        let real = self.nccl.zip(self.cudart);
        Plan {
            build: Build::at(&self.build),
            gpu: real.map_or(plan.gpu, |(nccl, cudart)| Gpu::Real { nccl, cudart }),
            ranks: self.ranks,
            settings: self.settings,
            ..plan
        }
    }
}

fn parse_work(text: &str) -> Result<Work> {
    let (name, size) = text.split_once(':').context("expected OPERATION:SIZE")?;
    let operation = Operation::from_str(name.trim(), true).map_err(anyhow::Error::msg)?;
    let bytes = parse_size::Config::new()
        .with_binary()
        .parse_size(size.trim())?;
    let is_usable = (4..=1 << 30).contains(&bytes) && bytes.is_multiple_of(4);
    ensure!(is_usable, "a size is a multiple of 4 bytes, up to 1 GiB");
    Ok(operation.of(bytes as usize))
}

fn main() -> ExitCode {
    let outcome = match Command::parse() {
        Command::Demo(options) => demo::show(options.plan()),
        Command::Time {
            options,
            runs,
            work,
        } => side_by_side::show(&options.plan(), &work, runs.into()),
        Command::Record(options) => record::print(options.plan()),
        Command::Faults { options, seeds } => why::score(&options.plan(), seeds.into_iter()),
        Command::Healthy { options, minutes } => {
            why::watch_healthy(&options.plan(), Duration::from_mins(minutes))
        }
        Command::Rank => braid_real_nccl::rank::serve(),
    };
    if let Err(error) = &outcome {
        eprintln!("error: {error:#}");
    }
    u8::from(outcome.is_err()).into()
}

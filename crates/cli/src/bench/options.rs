//! The flags of `braid bench`.

use std::path::PathBuf;
use std::time::Duration;

use braid_host::abi::inspect::MAX_LANES;
use clap::{ValueEnum, value_parser};

use super::pairing::Pairing;
use crate::job::JobFlags;
use crate::measure::{Completion, Operation, Registering};
use crate::memory_flags::MemoryFlags;
use crate::text::split_list;
use crate::units::{parse_duration, parse_size};

const POLICIES: [&str; 3] = ["adaptive", "cast", "even"];

pub const EXAMPLES: &str = "\
Examples:
  braid bench                                   Two local ranks, 16 B to 2 MiB
  braid bench --check --max-size 64M            Verify every byte
  braid bench --policy even,cast --lanes 4      Two policies side by side
  braid bench --plugin built-in --plugin ./libnccl-net-other.so
  braid bench --drill --min-size 1M             Kill a lane and watch the failover
  braid bench --memory cuda --gpu 0,1           From one GPU's memory to another's
  braid bench --op allreduce --ranks 4 --check
  braid bench --json before.json                Save results for `braid report`
  mpirun -np 16 braid bench --root node1 --pairing all --min-size 1M --html fabric.html
  srun -N 2 --ntasks-per-node 4 braid bench --pairing halves --device 0,1,2,3

The ranks inherit every NCCL_* setting. If all are on this machine, NCCL_SOCKET_IFNAME is lo
unless you set it. NCCL_DEBUG=INFO shows the plugin's log.";

const SIZES: &str = "Sizes and length";
const TRAFFIC: &str = "Traffic";
const PLUGINS: &str = "Plugins";
const OUTPUT: &str = "Output";

#[derive(Debug, clap::Args)]
pub struct Options {
    /// The first message size, such as 4096, 64K or 1m; it doubles from there [default: 16]
    #[arg(long, value_name = "SIZE", value_parser = parse_size, help_heading = SIZES)]
    pub(super) min_size: Option<usize>,

    /// The last message size, at most 1G [default: 2M]
    #[arg(long, value_name = "SIZE", value_parser = parse_size, help_heading = SIZES)]
    pub(super) max_size: Option<usize>,

    /// Sizes grow by at most this much, instead of doubling all the way
    #[arg(long, value_name = "SIZE", value_parser = parse_size, help_heading = SIZES)]
    pub(super) max_step: Option<usize>,

    /// Messages in each measurement, instead of a duration
    #[arg(long, value_name = "N", conflicts_with = "duration", help_heading = SIZES)]
    #[arg(value_parser = value_parser!(u64).range(1..=1_000_000_000_000))]
    pub(super) iterations: Option<u64>,

    /// Length of each measurement, such as 250ms or 2s; there are two for each size
    #[arg(long, value_name = "TIME", value_parser = parse_duration, help_heading = SIZES)]
    #[arg(default_value = "100ms")]
    pub(super) duration: Duration,

    /// Skip the untimed run, a tenth as long, before each measurement
    #[arg(long, alias = "no-warmup", help_heading = SIZES)]
    pub(super) no_warm_up: bool,

    /// What to measure
    #[arg(long, value_name = "OPERATION", ignore_case = true, help_heading = TRAFFIC)]
    #[arg(default_value = "send")]
    pub(super) op: Operation,

    /// Make only one of the two measurements
    #[arg(long, value_name = "MEASUREMENT", ignore_case = true, help_heading = TRAFFIC)]
    pub(super) only: Option<Measurement>,

    /// Which ranks talk to each other [default: neighbours]
    #[arg(long, ignore_case = true, help_heading = TRAFFIC)]
    pub(super) pairing: Option<Pairing>,

    /// Flood in both directions at once
    #[arg(long, help_heading = TRAFFIC)]
    pub(super) duplex: bool,

    /// Messages kept in flight in a flood, 1 to 256 [default: 8]
    #[arg(long, value_name = "N", help_heading = TRAFFIC)]
    #[arg(value_parser = value_parser!(u16).range(1..=256))]
    pub(super) in_flight: Option<u16>,

    /// How a flood waits for its messages [default: handle]
    #[arg(long, value_name = "HOW", ignore_case = true, help_heading = TRAFFIC)]
    pub(super) completion: Option<Completion>,

    /// When the sender's buffers are registered [default: before]
    #[arg(long, value_name = "WHEN", ignore_case = true, help_heading = TRAFFIC)]
    pub(super) register: Option<Registering>,

    /// Buffers that the sender cycles over, 1 to 65536 [default: one for each message in flight]
    #[arg(long, value_name = "N", help_heading = TRAFFIC)]
    #[arg(value_parser = value_parser!(u32).range(1..=65536))]
    pub(super) buffers: Option<u32>,

    /// Verify every byte of every message; the time this takes is in the figures
    #[arg(long, help_heading = TRAFFIC)]
    pub(super) check: bool,

    /// Finally flood the first pair for this long, verifying every byte, and kill its busiest lane
    /// on the way [default: 3s]
    #[arg(long, value_name = "TIME", value_parser = parse_duration, help_heading = TRAFFIC)]
    #[arg(num_args = 0..=1, default_missing_value = "3s")]
    pub(super) drill: Option<Duration>,

    /// A net plugin to load, with a v8 or v12 table, or a libnccl.so.2 for its net_ib; repeat it to
    /// run several side by side [default: the library installed with this command, else built-in]
    #[arg(long, value_name = "PATH", help_heading = PLUGINS)]
    pub(super) plugin: Vec<PathBuf>,

    /// The plugin's device, or a list that is dealt to each machine's ranks in turn
    #[arg(long, value_name = "INDEX,...", value_parser = parse_devices, help_heading = PLUGINS)]
    #[arg(default_value = "0")]
    pub(super) device: List<i32>,

    /// Policies to run side by side: adaptive, cast, even [default: NCCL_BRAID_POLICY, or braid's own]
    #[arg(long, value_name = "NAME,...", value_parser = parse_policies, help_heading = PLUGINS)]
    pub(super) policy: Vec<List<&'static str>>,

    /// Lanes in each connection, 1 to 128 [default: NCCL_BRAID_LANES, or braid's own]
    #[arg(long, value_name = "N", help_heading = PLUGINS)]
    #[arg(value_parser = value_parser!(u8).range(1..=MAX_LANES as i64))]
    pub(super) lanes: Option<u8>,

    /// Save the results as JSON; with no file, print that instead of the table
    #[arg(long, value_name = "FILE", help_heading = OUTPUT)]
    #[arg(num_args = 0..=1, default_missing_value = "-")]
    pub(super) json: Option<PathBuf>,

    /// Save the table as CSV; with no file, print that instead of the table
    #[arg(long, value_name = "FILE", help_heading = OUTPUT)]
    #[arg(num_args = 0..=1, default_missing_value = "-")]
    pub(super) csv: Option<PathBuf>,

    /// Save one self-contained page with plots
    #[arg(long, value_name = "FILE", help_heading = OUTPUT)]
    pub(super) html: Option<PathBuf>,

    #[command(flatten)]
    pub(super) job: JobFlags,

    #[command(flatten)]
    pub(super) memory: MemoryFlags,
}

impl Options {
    /// An installed command measures the library that jobs will load.
    pub(super) fn default_plugin(&self) -> Option<PathBuf> {
        let is_wanted = self.plugin.is_empty() && self.op == Operation::Send;
        crate::env::library::installed().filter(|_| is_wanted)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub(super) enum Measurement {
    /// Many messages in flight, for bandwidth and rate
    #[value(alias = "bandwidth")]
    Flood,
    /// One message at a time, for latency
    #[value(aliases = ["pingpong", "latency"])]
    PingPong,
}

/// Never empty.
#[derive(Clone, Debug)]
pub(super) struct List<T>(pub Vec<T>);

fn parse_list<T>(
    text: &str,
    item: impl Fn(&str) -> Result<T, String>,
    if_empty: String,
) -> Result<List<T>, String> {
    let items = split_list(text).map(item).collect::<Result<Vec<_>, _>>()?;
    if items.is_empty() {
        return Err(if_empty);
    }
    Ok(List(items))
}

fn parse_policies(text: &str) -> Result<List<&'static str>, String> {
    let choices = POLICIES.join(", ");
    let policy = |name: &str| {
        let known = POLICIES
            .into_iter()
            .find(|known| known.eq_ignore_ascii_case(name));
        known.ok_or_else(|| format!("there is no policy '{name}'; choose from {choices}"))
    };
    parse_list(text, policy, format!("name at least one of {choices}"))
}

fn parse_devices(text: &str) -> Result<List<i32>, String> {
    let expected = "expected a device's number, or a list such as 0,1,2,3";
    let device = |index: &str| {
        let index = index.parse().ok().filter(|&index| index >= 0);
        index.ok_or_else(|| expected.into())
    };
    parse_list(text, device, expected.into())
}

/// A choice as the user writes it.
pub(super) fn word(choice: impl ValueEnum) -> String {
    let value = choice.to_possible_value();
    value.map_or_else(String::new, |value| value.get_name().into())
}

//! `braid bench`: its flags, its sweep and its table.

use std::ffi::OsString;
use std::io::Write;
use std::iter;
use std::path::PathBuf;
use std::process::Command;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use braid_host::abi::inspect::MAX_LANES;
use clap::value_parser;

use crate::measure::{Amount, Flood, Latency, Work};
use crate::memory_flags::MemoryFlags;
use crate::ranks::{Carrier, Pair};
use crate::units::{format_number, format_size, parse_duration, parse_size};

const POLICIES: [&str; 3] = ["adaptive", "cast", "even"];
const DEFAULT_MIN_SIZE: usize = 16;
const DEFAULT_MAX_SIZE: usize = 2 << 20;
/// The most memory that a rank's posted messages may take.
const MAX_WINDOW_BYTES: usize = 8 << 30;
/// With more lanes than this, the table gives the range of their shares.
const MAX_LANES_LISTED: usize = 8;

pub const EXAMPLES: &str = "\
Examples:
  braid bench                                   The built-in plugin, 16 B to 2 MiB
  braid bench --check --max-size 64M            Verify every byte
  braid bench --policy even,cast --lanes 4      Two policies side by side
  braid bench --memory cuda --gpu 0,1           From one GPU's memory to another's
  braid bench --min-size 512K --max-size 512K --duration 5s
  braid bench --plugin build/lib/libnccl-net-braid.so

The ranks inherit every NCCL_* setting. Both run on this machine, so NCCL_SOCKET_IFNAME is lo
unless you set it. NCCL_DEBUG=INFO shows the plugin's log.";

#[derive(Debug, clap::Args)]
pub struct Options {
    /// A net plugin to load, with a v8 or v12 table [default: the built-in braid]
    #[arg(long, value_name = "PATH")]
    plugin: Option<PathBuf>,

    /// The first message size, such as 4096, 64K or 1m; it doubles from there [default: 16]
    #[arg(long, value_name = "SIZE", value_parser = parse_size)]
    min_size: Option<usize>,

    /// The last message size, at most 1G [default: 2M]
    #[arg(long, value_name = "SIZE", value_parser = parse_size)]
    max_size: Option<usize>,

    /// Messages in each measurement, instead of a duration
    #[arg(long, value_name = "N", conflicts_with = "duration")]
    #[arg(value_parser = value_parser!(u64).range(1..=1_000_000_000_000))]
    iterations: Option<u64>,

    /// Length of each measurement, such as 250ms or 2s; there are two for each size
    #[arg(long, value_name = "TIME", value_parser = parse_duration, default_value = "100ms")]
    duration: Duration,

    /// Messages kept in flight while bandwidth is measured, 1 to 256
    #[arg(long, value_name = "N", default_value_t = 8)]
    #[arg(value_parser = value_parser!(u16).range(1..=256))]
    in_flight: u16,

    /// The plugin's device that both ranks use
    #[arg(long, value_name = "INDEX", default_value_t = 0)]
    #[arg(value_parser = value_parser!(i32).range(0..))]
    device: i32,

    /// Verify every byte of every message; the time this takes is in the figures
    #[arg(long)]
    check: bool,

    /// Policies to run side by side: adaptive, cast, even [default: NCCL_BRAID_POLICY, or braid's own]
    #[arg(long, value_name = "NAME,...", value_parser = parse_policies)]
    policy: Vec<Policies>,

    /// Lanes in each connection, 1 to 128 [default: NCCL_BRAID_LANES, or braid's own]
    #[arg(long, value_name = "N", value_parser = value_parser!(u8).range(1..=MAX_LANES as i64))]
    lanes: Option<u8>,

    /// Give up after this long without progress, at least 1s
    #[arg(long, value_name = "TIME", value_parser = parse_timeout, default_value = "30s")]
    timeout: Duration,

    #[command(flatten)]
    memory: MemoryFlags,
}

#[derive(Clone, Debug)]
struct Policies(Vec<&'static str>);

fn parse_policies(text: &str) -> Result<Policies, String> {
    let choices = POLICIES.join(", ");
    let names = text
        .split(',')
        .map(str::trim)
        .filter(|name| !name.is_empty());
    let policies = names
        .map(|name| {
            let known = POLICIES
                .into_iter()
                .find(|known| known.eq_ignore_ascii_case(name));
            known.ok_or_else(|| format!("there is no policy '{name}'; choose from {choices}"))
        })
        .collect::<Result<Vec<_>, _>>()?;
    if policies.is_empty() {
        return Err(format!("name at least one of {choices}"));
    }
    Ok(Policies(policies))
}

fn parse_timeout(text: &str) -> Result<Duration, String> {
    // The ranks report their progress only a few times a second.
    Some(parse_duration(text)?)
        .filter(|timeout| timeout.as_secs() >= 1)
        .ok_or_else(|| "the timeout is at least 1s".into())
}

impl Options {
    /// A default gives way to the other end of the range.
    fn sizes(&self) -> Result<Vec<usize>> {
        let max = self
            .max_size
            .unwrap_or(DEFAULT_MAX_SIZE.max(self.min_size.unwrap_or(0)));
        let min = self.min_size.unwrap_or(DEFAULT_MIN_SIZE.min(max));
        let (least, most) = (format_size(min), format_size(max));
        ensure!(
            min <= max,
            "--min-size ({least}) is above --max-size ({most})"
        );
        ensure!(
            max * usize::from(self.in_flight) <= MAX_WINDOW_BYTES,
            "{} messages of {most} in flight take more than {}; lower --in-flight or --max-size",
            self.in_flight,
            format_size(MAX_WINDOW_BYTES)
        );
        let doubling = iter::successors(Some(min), |size| Some(size * 2));
        Ok(doubling
            .take_while(|&size| size < max)
            .chain([max])
            .collect())
    }

    /// `None` leaves the choice to the plugin.
    fn policies(&self) -> Vec<Option<&'static str>> {
        let mut policies = Vec::new();
        for &policy in self.policy.iter().flat_map(|list| &list.0) {
            if !policies.contains(&Some(policy)) {
                policies.push(Some(policy));
            }
        }
        if policies.is_empty() {
            policies.push(None);
        }
        policies
    }

    fn work(&self, size: usize) -> Work {
        let (warm_up, amount) = match self.iterations {
            Some(count) => (
                Amount::Messages(count.div_ceil(10)),
                Amount::Messages(count),
            ),
            None => (
                Amount::Time(self.duration / 10),
                Amount::Time(self.duration),
            ),
        };
        Work {
            size,
            in_flight: self.in_flight.into(),
            warm_up,
            amount,
            check: self.check,
        }
    }

    fn start(&self, policy: Option<&str>) -> Result<Pair> {
        let program = std::env::current_exe().context("finding this program")?;
        let mut arguments = vec![OsString::from("rank")];
        if let Some(path) = &self.plugin {
            // The loader would look for a bare file name everywhere but here.
            let path = path.canonicalize().unwrap_or_else(|_| path.clone());
            arguments.extend(["--".into(), path.into()]);
        }
        let interface = interface(std::env::var_os("NCCL_SOCKET_IFNAME"));
        let command = || {
            let mut command = Command::new(&program);
            command
                .args(&arguments)
                .env("NCCL_SOCKET_IFNAME", &interface)
                .envs(policy.map(|policy| ("NCCL_BRAID_POLICY", policy)))
                .envs(
                    self.lanes
                        .map(|lanes| ("NCCL_BRAID_LANES", lanes.to_string())),
                );
            command
        };
        let pair = Pair::start(command, self.device, self.timeout)?;
        let plugin = &pair.carrier().plugin;
        ensure!(
            plugin == "braid" || (policy.is_none() && self.lanes.is_none()),
            "--policy and --lanes are braid's settings, and this plugin is {plugin}"
        );
        Ok(pair)
    }
}

/// Both ranks are on this machine, so they stay off the network unless the user says otherwise.
fn interface(inherited: Option<OsString>) -> OsString {
    inherited
        .filter(|name| !name.as_encoded_bytes().trim_ascii().is_empty())
        .unwrap_or_else(|| "lo".into())
}

/// Runs the sweep, writing each row as it is measured. This program's `rank [PATH]` must serve.
pub fn run(options: &Options, out: &mut impl Write) -> Result<()> {
    let sizes = options.sizes()?;
    let choices = options.memory.choices()?;
    let mut pairs = options
        .policies()
        .into_iter()
        .map(|policy| Ok((policy, options.start(policy)?)))
        .collect::<Result<Vec<_>>>()?;

    let mut memories = String::new();
    if choices.iter().any(Option::is_some) {
        for (_, pair) in &mut pairs {
            let [sender, receiver] = pair.use_memory(choices.clone())?;
            memories = format!("sender:   {sender}\nreceiver: {receiver}\n");
        }
    }

    writeln!(out, "{}\n{memories}", title(options, pairs[0].1.carrier()))?;
    let policy_heading = pairs[0].0.map(|_| "policy");
    let names = [
        "size",
        "bandwidth",
        "message rate",
        "latency",
        "latency",
        "lane shares",
    ];
    let units = [
        "",
        "MB/s",
        "messages/s",
        "median µs",
        "p99 µs",
        "% of bytes",
    ];
    write_row(out, policy_heading, names.map(String::from))?;
    write_row(out, policy_heading.map(|_| ""), units.map(String::from))?;
    for size in sizes {
        let work = options.work(size);
        for (policy, pair) in &mut pairs {
            let during = |what| format!("measuring {what} at {}", format_size(size));
            let flood = pair.flood(work).with_context(|| during("bandwidth"))?;
            let latency = pair.ping_pong(work).with_context(|| during("latency"))?;
            write_row(out, *policy, cells(&flood, latency))?;
        }
    }
    pairs.into_iter().try_for_each(|(_, pair)| pair.close())?;
    writeln!(out, "\nLatency is half a round trip.")?;
    if options.check {
        writeln!(
            out,
            "Every byte arrived intact. The figures include the time to check them."
        )?;
    }
    Ok(())
}

fn title(options: &Options, carrier: &Carrier) -> String {
    let mut title = carrier.plugin.clone();
    if let Some(transport) = &carrier.transport {
        title += &format!(" over {transport}");
    }
    title += &format!(", device {} ({})", options.device, carrier.device);
    match carrier.lanes {
        Some(1) => title += ", 1 lane",
        Some(lanes) => title += &format!(", {lanes} lanes"),
        None => {}
    }
    title + &format!(", 2 local ranks, {} in flight", options.in_flight)
}

fn cells(flood: &Flood, latency: Latency) -> [String; 6] {
    let microseconds = |time: Duration| format_number(time.as_secs_f64() * 1e6);
    [
        format_size(flood.size),
        format_number(flood.megabytes_per_second()),
        format_number(flood.messages_per_second()),
        microseconds(latency.median),
        microseconds(latency.p99),
        shares(&flood.lane_bytes),
    ]
}

fn shares(lane_bytes: &[u64]) -> String {
    let total = lane_bytes.iter().sum::<u64>();
    let percent = |bytes: &u64| 100.0 * *bytes as f64 / total as f64;
    match (lane_bytes.iter().min(), lane_bytes.iter().max()) {
        _ if total == 0 => "-".into(),
        (Some(least), Some(most)) if lane_bytes.len() > MAX_LANES_LISTED => {
            format!("{:.1} to {:.1}", percent(least), percent(most))
        }
        _ => {
            let shares = lane_bytes
                .iter()
                .map(|bytes| format!("{:2.0}", percent(bytes)));
            shares.collect::<Vec<_>>().join(" ")
        }
    }
}

fn write_row(out: &mut impl Write, policy: Option<&str>, cells: [String; 6]) -> Result<()> {
    let [size, bandwidth, rate, median, p99, shares] = cells;
    let policy = policy.map_or_else(String::new, |policy| format!("  {policy:<8}"));
    writeln!(
        out,
        "{size:>9}{policy}{bandwidth:>11}{rate:>14}{median:>11}{p99:>10}  {shares}"
    )?;
    Ok(out.flush()?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_ranks_use_loopback_unless_an_interface_is_named() {
        assert_eq!(interface(None), "lo");
        assert_eq!(interface(Some(" \r".into())), "lo");
        assert_eq!(interface(Some("=ib0".into())), "=ib0");
    }

    #[test]
    fn rates_and_shares_follow_from_the_counts() {
        let flood = Flood {
            size: 512 << 10,
            messages: 3000,
            elapsed: Duration::from_secs(2),
            lane_bytes: vec![240, 240, 240, 60],
        };
        let latency = Latency {
            median: Duration::from_nanos(8250),
            p99: Duration::from_micros(1200),
        };
        let expected = ["512 KiB", "786", "1,500", "8.25", "1,200", "31 31 31  8"];
        assert_eq!(cells(&flood, latency), expected);
        assert_eq!(shares(&[]), "-");
        assert_eq!(shares(&[1, 1, 1, 1, 1, 1, 1, 1, 12]), "5.0 to 60.0");
    }
}

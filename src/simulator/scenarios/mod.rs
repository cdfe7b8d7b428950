//! What the `adaptive` policy and failover must achieve. Each test prints its figures.

mod congestion;
mod failures;
mod hashing;
mod scale;
mod shapes;
mod sharing;

use crate::clock::{MICROSECOND, MILLISECOND, Nanos, SECOND};
use crate::proto::RebuildBudget;
use crate::simulator::dice::Dice;
use crate::simulator::flood::{Flood, Load};
use crate::simulator::model::Model;
use crate::simulator::network::{Fault, Path};
use crate::simulator::tcp::Streams;
use crate::simulator::verbs::QueuePairs;
use crate::simulator::world::{Place, Polling, RECEIVER, SENDER};

const EVEN: &[(&str, &str)] = &[("NCCL_BRAID_POLICY", "even")];
const CAST: &[(&str, &str)] = &[("NCCL_BRAID_POLICY", "cast")];
const CAST_SPLIT: &[(&str, &str)] = &[CAST[0], ("NCCL_IB_SPLIT_DATA_ON_QPS", "1")];

const UNEVEN: [[f64; 4]; 2] = [[240.0, 240.0, 240.0, 60.0], [300.0, 30.0, 150.0, 90.0]];
const SIZES: [u32; 2] = [128 << 10, 512 << 10];

/// 400 Gb/s, in MB/s.
const FAST: f64 = 50_000.0;

/// Prints a figure and notes a miss, so that one miss does not hide the other figures.
#[derive(Default)]
struct Report {
    misses: Vec<String>,
}

impl Report {
    fn line(&mut self, holds: bool, line: String) {
        println!("{line}{}", if holds { "" } else { "  MISSED" });
        self.misses.extend((!holds).then_some(line));
    }

    fn finish(self) {
        assert!(self.misses.is_empty(), "{} missed", self.misses.len());
    }
}

fn capacity(load: &Load) -> f64 {
    let sum = load.fabric.paths.iter().map(|path| path.rate).sum();
    load.fabric
        .funnel
        .as_ref()
        .map_or(sum, |funnel| funnel.rate)
}

/// The time in which the fabric could carry this many messages.
fn time_of(load: &Load, messages: usize) -> Nanos {
    (messages as f64 * f64::from(load.size) * 1e3 / capacity(load)) as Nanos
}

/// Per cent of the capacity, after a warm-up.
fn steady_share<M: Model>(load: &Load) -> f64 {
    let mut flood = load.start::<M>();
    flood.rate(time_of(load, 100 * load.connections));
    100.0 * flood.rate(time_of(load, 1000 + 100 * load.connections)) / capacity(load)
}

/// Figures that are both at the fabric's limit differ by what is in flight at the window's ends.
fn is_no_less(ours: f64, theirs: f64) -> bool {
    ours > theirs - 0.5
}

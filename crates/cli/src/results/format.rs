//! The stored format, which the manual describes. Within a version, fields are only added, and a
//! new one must be optional.

use std::collections::BTreeMap;

use serde::{Deserialize, Deserializer, Serialize};

pub const FORMAT: &str = "braid-bench";
pub const VERSION: u64 = 1;

#[derive(Debug, Serialize, Deserialize)]
pub struct Results {
    pub format: String,
    pub version: u64,
    pub braid_version: String,
    /// RFC 3339.
    pub started: String,
    pub command: Vec<String>,
    pub setup: Setup,
    pub series: Vec<Series>,
}

/// Choices are the words of the flags, so that a word added later can still be shown.
#[derive(Debug, Serialize, Deserialize)]
pub struct Setup {
    pub operation: String,
    /// `None` for local ranks.
    pub launcher: Option<String>,
    /// One for each rank.
    pub hosts: Vec<String>,
    /// `None` for a collective.
    pub pairing: Option<String>,
    pub pairs: usize,
    pub flood: bool,
    pub ping_pong: bool,
    pub completion: String,
    pub in_flight: usize,
    pub duplex: bool,
    pub register: String,
    pub buffers: usize,
    pub checked: bool,
    pub warm_up: bool,
    pub seconds: Option<f64>,
    pub iterations: Option<u64>,
    /// The sender's and the receiver's, unless both use host memory.
    pub memory: Option<[String; 2]>,
    /// Rank 0's `NCCL_*` and `RCCL_*` variables.
    pub settings: BTreeMap<String, String>,
}

/// The figures of one plugin under one policy.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Series {
    pub label: String,
    pub plugin: String,
    /// `None` for the built-in one.
    pub library: Option<String>,
    pub policy: Option<String>,
    pub transport: Option<String>,
    /// Rank 0's.
    pub device_index: i32,
    /// One for each rank.
    pub devices: Vec<String>,
    pub lanes: Option<i32>,
    /// By rising size.
    pub rows: Vec<Row>,
    /// Bandwidth at the largest size, and latency at the smallest.
    #[serde(deserialize_with = "without_spare_capacity")]
    pub pairs: Vec<PairFigures>,
    /// The slowest pair's flood at the largest size.
    pub timeline: Option<Timeline>,
    pub drill: Option<Drill>,
}

/// There may be a million pairs, and a list that has grown by doubling may be half empty.
fn without_spare_capacity<'de, D: Deserializer<'de>>(
    from: D,
) -> Result<Vec<PairFigures>, D::Error> {
    Box::<[_]>::deserialize(from).map(Vec::from)
}

/// With several pairs, the median pair's figures, but the highest p99.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Row {
    pub size: usize,
    pub megabytes_per_second: Option<f64>,
    pub messages_per_second: Option<f64>,
    pub latency_median_us: Option<f64>,
    pub latency_p99_us: Option<f64>,
    /// The slowest pair's.
    pub lane_bytes: Vec<u64>,
    pub slowest: Option<PairFigures>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct PairFigures {
    pub from: usize,
    pub to: usize,
    pub megabytes_per_second: Option<f64>,
    pub latency_median_us: Option<f64>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Timeline {
    pub from: usize,
    pub to: usize,
    pub size: usize,
    pub samples: Vec<Sample>,
    /// When the last message was posted. From then on, lanes fall idle one by one.
    pub draining_seconds: Option<f64>,
}

/// What each lane has delivered since the start.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Sample {
    pub seconds: f64,
    pub lane_bytes: Vec<u64>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Drill {
    pub lane: usize,
    pub killed_seconds: f64,
    /// When its replacement came up, if it did.
    pub restored_seconds: Option<f64>,
    /// The longest time in which no message finished, after the kill and before it.
    pub stall_ms: f64,
    pub stall_before_ms: f64,
    pub resent_bytes: u64,
    pub verified_bytes: u64,
    pub timeline: Timeline,
}

impl Sample {
    /// What each lane has delivered since `earlier`, and the MB/s of all together.
    pub fn since(&self, earlier: &Self) -> (Vec<u64>, f64) {
        let bytes: Vec<_> = std::iter::zip(&self.lane_bytes, &earlier.lane_bytes)
            .map(|(now, then)| now.saturating_sub(*then))
            .collect();
        let rate = total(&bytes) / 1e6 / (self.seconds - earlier.seconds).max(1e-9);
        (bytes, rate)
    }
}

pub(super) fn total(bytes: &[u64]) -> f64 {
    bytes.iter().map(|&bytes| bytes as f64).sum()
}

pub fn median(mut figures: Vec<f64>) -> Option<f64> {
    figures.sort_by(f64::total_cmp);
    let lower = figures[figures.len().checked_sub(1)? / 2];
    Some(lower.midpoint(figures[figures.len() / 2]))
}

//! What is compared. To add a comparison, add a row.

use crate::contender::{NET_IB, NET_IB_2_21, Peer, SOCKET};

const KIB: usize = 1 << 10;

/// Environment variables.
pub type Settings = &'static [(&'static str, &'static str)];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Ground {
    /// Verbs, on paths with these rates in MB/s.
    SoftFabric(&'static str),
    /// TCP.
    Loopback,
}

/// Each has a message size in bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Measure {
    /// With 8 messages in flight.
    Bandwidth(usize),
    /// The same, while every byte is verified.
    CheckedBandwidth(usize),
    /// The same, unverified, on a connection that has carried some small messages.
    BandwidthAfterSmall(usize),
    /// The median half round trip.
    Latency(usize),
    /// For one message, both ends together.
    Instructions(usize),
    /// Calls that post work requests for one message, both ends together.
    Doorbells(usize),
}

/// A bound on braid's figure divided by the peer's.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Target {
    AtLeast(f64),
    AtMost(f64),
}

impl Target {
    pub fn is_met(self, ratio: f64) -> bool {
        match self {
            Self::AtLeast(bound) => ratio >= bound,
            Self::AtMost(bound) => ratio <= bound,
        }
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Row {
    pub name: &'static str,
    pub ground: Ground,
    pub measure: Measure,
    pub peer: Peer,
    /// Given to both sides; NCCL ignores braid's own.
    pub settings: Settings,
    pub target: Option<Target>,
}

const UNEVEN: Ground = Ground::SoftFabric("240,240,240,60");
const EQUAL: Ground = Ground::SoftFabric("240,240,240,240");
const INSTANT: Ground = Ground::SoftFabric("unlimited");

const SPLIT: Settings = &[
    ("NCCL_IB_QPS_PER_CONNECTION", "4"),
    ("NCCL_IB_SPLIT_DATA_ON_QPS", "1"),
    ("NCCL_BRAID_LANES", "4"),
    ("NCCL_BRAID_POLICY", "cast"),
];
/// Whole messages: net_ib rotates them, and braid follows its tokens.
const TOKENS: Settings = &[
    ("NCCL_IB_QPS_PER_CONNECTION", "4"),
    ("NCCL_IB_SPLIT_DATA_ON_QPS", "0"),
    ("NCCL_BRAID_LANES", "4"),
    ("NCCL_BRAID_POLICY", "cast"),
];
const DEFAULTS: Settings = &[];

#[rustfmt::skip]
pub const ROWS: &[Row] = {
    use Ground::Loopback;
    use Measure::*;
    use Target::*;
    &[
        row("checked-split-512k",   EQUAL,    CheckedBandwidth(512 * KIB), NET_IB,      SPLIT,    None),
        row("checked-2.21-64k",     EQUAL,    CheckedBandwidth(64 * KIB),  NET_IB_2_21, TOKENS,   None),
        row("uneven-split-512k",    UNEVEN,   Bandwidth(512 * KIB),        NET_IB,      SPLIT,    Some(AtLeast(1.5))),
        row("uneven-tokens-64k",    UNEVEN,   Bandwidth(64 * KIB),         NET_IB,      TOKENS,   Some(AtLeast(1.5))),
        row("uneven-tokens-512k",   UNEVEN,   Bandwidth(512 * KIB),        NET_IB,      TOKENS,   Some(AtLeast(1.5))),
        row("equal-split-512k",     EQUAL,    Bandwidth(512 * KIB),        NET_IB,      SPLIT,    Some(AtLeast(0.98))),
        row("equal-tokens-64k",     EQUAL,    Bandwidth(64 * KIB),         NET_IB,      TOKENS,   Some(AtLeast(0.98))),
        row("equal-tokens-512k",    EQUAL,    Bandwidth(512 * KIB),        NET_IB,      TOKENS,   Some(AtLeast(0.98))),
        row("equal-mixed-512k",     EQUAL,    BandwidthAfterSmall(512 * KIB), NET_IB,   TOKENS,   None),
        row("instructions-2.32-64", INSTANT,  Instructions(64),            NET_IB,      DEFAULTS, Some(AtMost(1.0))),
        row("instructions-2.21-64", INSTANT,  Instructions(64),            NET_IB_2_21, DEFAULTS, None),
        row("doorbells-64",         INSTANT,  Doorbells(64),               NET_IB,      DEFAULTS, None),
        row("tcp-64",               Loopback, Bandwidth(64),               SOCKET,      DEFAULTS, None),
        row("tcp-4k",               Loopback, Bandwidth(4 * KIB),          SOCKET,      DEFAULTS, None),
        row("tcp-128k",             Loopback, Bandwidth(128 * KIB),        SOCKET,      DEFAULTS, None),
        row("tcp-512k",             Loopback, Bandwidth(512 * KIB),        SOCKET,      DEFAULTS, Some(AtLeast(0.95))),
        row("tcp-4m",               Loopback, Bandwidth(4096 * KIB),       SOCKET,      DEFAULTS, None),
        row("tcp-latency-8",        Loopback, Latency(8),                  SOCKET,      DEFAULTS, None),
    ]
};

const fn row(
    name: &'static str,
    ground: Ground,
    measure: Measure,
    peer: Peer,
    settings: Settings,
    target: Option<Target>,
) -> Row {
    Row {
        name,
        ground,
        measure,
        peer,
        settings,
        target,
    }
}

/// The rows whose names contain any of the filters; all of them if there is no filter.
pub fn select(filters: &[String]) -> anyhow::Result<Vec<&'static Row>> {
    let filters: Vec<_> = filters
        .iter()
        .flat_map(|list| list.split(','))
        .map(|filter| filter.trim().to_lowercase())
        .filter(|filter| !filter.is_empty())
        .collect();
    for filter in &filters {
        anyhow::ensure!(
            ROWS.iter().any(|row| row.name.contains(filter)),
            "no row's name contains '{filter}'; --list shows them"
        );
    }
    let wanted = |row: &&Row| filters.iter().any(|filter| row.name.contains(filter));
    Ok(ROWS
        .iter()
        .filter(|row| filters.is_empty() || wanted(row))
        .collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn names(filters: &[&str]) -> Vec<&'static str> {
        let filters: Vec<_> = filters.iter().map(|filter| filter.to_string()).collect();
        select(&filters)
            .unwrap()
            .iter()
            .map(|row| row.name)
            .collect()
    }

    #[test]
    fn a_full_name_selects_one_row() {
        for row in ROWS {
            assert_eq!(names(&[row.name]), [row.name]);
        }
    }

    #[test]
    fn filters_add_up_and_one_that_matches_nothing_is_refused() {
        assert_eq!(names(&[]).len(), ROWS.len());
        assert_eq!(
            names(&[" TCP-4K,", "doorbells"]),
            ["doorbells-64", "tcp-4k"]
        );
        let error = select(&["tcp".into(), "udp".into()]).unwrap_err();
        assert!(error.to_string().contains("'udp'"));
    }
}

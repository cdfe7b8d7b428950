//! What is compared. To add a comparison, add a row.

use crate::contender::{CAST, NET_IB, NET_IB_2_21, NET_IB_4, Peer, SOCKET, SOCKET_4};
use crate::disturbed::Trial;

const KIB: usize = 1 << 10;

/// Environment variables.
pub type Settings = &'static [(&'static str, &'static str)];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Ground {
    /// Verbs, on paths with these rates in MB/s.
    SoftFabric(&'static str),
    /// The same as RoCE, with lanes hashed onto paths by the round's number.
    Hashed(&'static str),
    /// The same with two devices, fused. Lanes alternate between them.
    Fused(&'static str),
    /// The same with one device, and the set-up socket between network namespaces.
    Apart(&'static str),
    /// TCP.
    Loopback,
    /// TCP between network namespaces, on paths with these rates.
    Namespaces(&'static str),
}

impl Ground {
    pub fn is_tcp(self) -> bool {
        matches!(self, Self::Loopback | Self::Namespaces(_))
    }

    pub fn has_namespaces(self) -> bool {
        matches!(self, Self::Apart(_) | Self::Namespaces(_))
    }

    pub fn members(self) -> usize {
        1 + usize::from(matches!(self, Self::Fused(_)))
    }

    pub fn paths(self) -> &'static str {
        match self {
            Self::SoftFabric(paths)
            | Self::Hashed(paths)
            | Self::Fused(paths)
            | Self::Apart(paths)
            | Self::Namespaces(paths) => paths,
            Self::Loopback => "unlimited",
        }
    }

    pub fn rates(self) -> Vec<f64> {
        let rate = |text: &str| text.parse().unwrap_or(f64::INFINITY);
        self.paths().split(',').map(rate).collect()
    }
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
    /// With 8 messages in flight on a single connection.
    Stream(Trial, usize),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Target {
    /// A bound on braid's figure divided by the peer's.
    AtLeast(f64),
    AtMost(f64),
    /// A bound on braid's own figure.
    Reaches(f64),
    Within(f64),
}

impl Target {
    pub fn is_met(self, figure: f64, ratio: f64) -> bool {
        match self {
            Self::AtLeast(bound) => ratio >= bound,
            Self::AtMost(bound) => ratio <= bound,
            Self::Reaches(bound) => figure >= bound,
            Self::Within(bound) => figure <= bound,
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

impl Row {
    /// Whether it takes more than about 20 s.
    pub fn is_long(&self) -> bool {
        match self.measure {
            Measure::Stream(Trial::Outage(seconds), _) => seconds > 5,
            Measure::Stream(trial, _) => matches!(trial, Trial::MeanShare | Trial::Fences),
            _ => false,
        }
    }
}

const UNEVEN: Ground = Ground::SoftFabric("240,240,240,60");
const EQUAL: Ground = Ground::SoftFabric("240,240,240,240");
const INSTANT: Ground = Ground::SoftFabric("unlimited");
const RAGGED: Ground = Ground::SoftFabric("300,30,150,90");
const HASHED: Ground = Ground::Hashed("240,240,240,240");
const APART: Ground = Ground::Apart("240,240,240,240");
const FUSED: Ground = Ground::Fused("240,240,240,240");
const UNEQUAL: Ground = Ground::Fused("240,120");
// A quarter of the rates, because two cores also have to do the routing.
const NS_UNEVEN: Ground = Ground::Namespaces("60,60,60,15");
const NS_RAGGED: Ground = Ground::Namespaces("75,7.5,37.5,22.5");
const NS_EQUAL: Ground = Ground::Namespaces("60,60,60,60");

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
    use Trial::*;
    use braid_faults::End::*;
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

        row("share-uneven-128k",    UNEVEN,    Stream(Share, 128 * KIB),          NET_IB_4, DEFAULTS, Some(Reaches(90.0))),
        row("share-uneven-512k",    UNEVEN,    Stream(Share, 512 * KIB),          NET_IB_4, DEFAULTS, Some(Reaches(90.0))),
        row("share-ragged-128k",    RAGGED,    Stream(Share, 128 * KIB),          NET_IB_4, DEFAULTS, Some(Reaches(90.0))),
        row("share-ragged-512k",    RAGGED,    Stream(Share, 512 * KIB),          NET_IB_4, DEFAULTS, Some(Reaches(90.0))),
        row("cast-uneven-128k",     UNEVEN,    Stream(Share, 128 * KIB),          CAST,     DEFAULTS, Some(AtLeast(1.0))),
        row("cast-uneven-512k",     UNEVEN,    Stream(Share, 512 * KIB),          CAST,     DEFAULTS, Some(AtLeast(1.0))),
        row("cast-ragged-128k",     RAGGED,    Stream(Share, 128 * KIB),          CAST,     DEFAULTS, Some(AtLeast(1.0))),
        row("cast-ragged-512k",     RAGGED,    Stream(Share, 512 * KIB),          CAST,     DEFAULTS, Some(AtLeast(1.0))),
        row("share-equal-128k",     EQUAL,     Stream(Share, 128 * KIB),          NET_IB_4, DEFAULTS, Some(AtLeast(0.98))),
        row("share-equal-512k",     EQUAL,     Stream(Share, 512 * KIB),          NET_IB_4, DEFAULTS, Some(AtLeast(0.98))),
        row("share-fused",          UNEQUAL,   Stream(Share, 512 * KIB),          NET_IB_4, DEFAULTS, Some(Reaches(90.0))),
        row("share-hashed",         HASHED,    Stream(MeanShare, 512 * KIB),      NET_IB_4, DEFAULTS, Some(Reaches(85.0))),
        row("fault-slowdown",       EQUAL,     Stream(Slowdown, 512 * KIB),       NET_IB_4, DEFAULTS, Some(Within(50.0))),
        row("fault-speedup",        EQUAL,     Stream(Speedup, 512 * KIB),        NET_IB_4, DEFAULTS, Some(Within(50.0))),
        row("fault-silent",         EQUAL,     Stream(Silence, 512 * KIB),        NET_IB_4, DEFAULTS, Some(Within(100.0))),
        row("fault-lost-acks",      EQUAL,     Stream(LostAcks, 512 * KIB),       NET_IB_4, DEFAULTS, Some(Within(100.0))),
        row("fault-port-event",     FUSED,     Stream(PortDown, 512 * KIB),       NET_IB_4, DEFAULTS, Some(Within(20.0))),
        row("fault-return",         EQUAL,     Stream(Return, 512 * KIB),         NET_IB_4, DEFAULTS, Some(Within(2000.0))),
        row("fault-kill-sender",    EQUAL,     Stream(Kill(Sender), 512 * KIB),   NET_IB_4, DEFAULTS, Some(Within(1000.0))),
        row("fault-kill-receiver",  EQUAL,     Stream(Kill(Receiver), 512 * KIB), NET_IB_4, DEFAULTS, Some(Within(1000.0))),
        row("fault-none-loaded",    EQUAL,     Stream(Fences, 512 * KIB),         CAST,     DEFAULTS, Some(Within(0.0))),
        row("outage-5s",            APART,     Stream(Outage(5), 512 * KIB),      NET_IB_4, DEFAULTS, Some(Within(5000.0))),
        row("outage-30s",           APART,     Stream(Outage(30), 512 * KIB),     NET_IB_4, DEFAULTS, Some(Within(5000.0))),
        row("outage-120s",          APART,     Stream(Outage(120), 512 * KIB),    NET_IB_4, DEFAULTS, Some(Within(5000.0))),
        row("netns-uneven-128k",    NS_UNEVEN, Stream(Share, 128 * KIB),          SOCKET_4, DEFAULTS, Some(Reaches(85.0))),
        row("netns-uneven-512k",    NS_UNEVEN, Stream(Share, 512 * KIB),          SOCKET_4, DEFAULTS, Some(Reaches(85.0))),
        row("netns-ragged-128k",    NS_RAGGED, Stream(Share, 128 * KIB),          SOCKET_4, DEFAULTS, Some(Reaches(85.0))),
        row("netns-ragged-512k",    NS_RAGGED, Stream(Share, 512 * KIB),          SOCKET_4, DEFAULTS, Some(Reaches(85.0))),
        row("netns-silent",         NS_EQUAL,  Stream(Silence, 512 * KIB),        SOCKET_4, DEFAULTS, Some(Within(500.0))),
        row("netns-return",         NS_EQUAL,  Stream(Return, 512 * KIB),         SOCKET_4, DEFAULTS, Some(Within(5000.0))),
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

/// The rows whose names contain any of the filters; all of them if there is no filter. Without
/// `long`, a long row has to be named in full.
pub fn select(filters: &[String], long: bool) -> anyhow::Result<Vec<&'static Row>> {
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
    let rows: Vec<_> = ROWS
        .iter()
        .filter(|row| filters.is_empty() || wanted(row))
        .filter(|row| long || !row.is_long() || filters.iter().any(|filter| filter == row.name))
        .collect();
    anyhow::ensure!(!rows.is_empty(), "only long rows match; add --long");
    Ok(rows)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn names(filters: &[&str]) -> Vec<&'static str> {
        let filters: Vec<_> = filters.iter().map(|filter| filter.to_string()).collect();
        select(&filters, false)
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
        assert_eq!(select(&[], true).unwrap().len(), ROWS.len());
        assert_eq!(names(&["outage"]), ["outage-5s"]);
        assert!(select(&["hashed".into()], false).is_err());
        assert_eq!(
            names(&[" TCP-4K,", "doorbells"]),
            ["doorbells-64", "tcp-4k"]
        );
        let error = select(&["tcp".into(), "udp".into()], false).unwrap_err();
        assert!(error.to_string().contains("'udp'"));
    }
}

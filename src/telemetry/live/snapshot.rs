//! What a process publishes, as JSON. Within a format, fields may be added but never changed.

use crate::telemetry::who::{Who, shortened};
use crate::text::printable;
use serde::{Deserialize, Deserializer, Serialize};

/// The version of the snapshot and of the event log.
pub(crate) const FORMAT: u32 = 1;

/// Lanes that a snapshot lists one by one, and that its links may have between them.
pub(crate) const MAX_LISTED_LANES: usize = 512;
pub(crate) const MAX_LINK_LANES: usize = 256;

pub(crate) const MAX_WAITS: usize = 4;

/// One process's counters at one moment.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Snapshot {
    pub format: u32,
    pub origin: Origin,
    /// Milliseconds since 1970.
    pub written_ms: u64,
    /// The process has closed every connection, or has exited.
    pub closed: bool,
    /// Worst first: those that are open, and the last few that failed.
    pub connections: Vec<Connection>,
    /// Connections for which that list had no room.
    pub omitted_connections: u64,
    /// Sums over every connection that there has been.
    pub links: Vec<LinkTotals>,
    /// The last few, oldest first.
    pub events: Vec<Event>,
    /// The few longest, of a second or more, each for another peer. At the end, those that it gave up.
    #[serde(default, skip_serializing_if = "is_default")]
    pub waits: Vec<Wait>,
}

/// What a request lacks.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Awaited {
    Data,
    Credit,
    Acknowledgement,
    Network,
    Gone,
}

impl std::fmt::Display for Awaited {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(match self {
            Self::Data => "no data came",
            Self::Credit => "it posted no receive",
            Self::Acknowledgement => "no acknowledgement came",
            Self::Network => "the network is blocked",
            Self::Gone => "it has gone",
        })
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Wait {
    pub awaited: Awaited,
    pub milliseconds: u64,
    #[serde(deserialize_with = "text")]
    pub device: String,
    /// The peer's host name.
    #[serde(deserialize_with = "text")]
    pub peer: String,
    pub peer_rank: Option<u32>,
}

/// Whose counters they are.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Origin {
    #[serde(deserialize_with = "text")]
    pub job: String,
    pub rank: Option<u32>,
    #[serde(deserialize_with = "text")]
    pub program: String,
    /// In the process's own namespace.
    pub pid: u32,
    #[serde(deserialize_with = "text")]
    pub host: String,
    /// The kernel's boot id, which the containers of a machine share.
    #[serde(deserialize_with = "text")]
    pub boot: String,
    /// Of braid.
    #[serde(deserialize_with = "text")]
    pub version: String,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Direction {
    #[default]
    Send,
    Receive,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Ends {
    pub direction: Direction,
    #[serde(deserialize_with = "text")]
    pub device: String,
    /// The peer's host name.
    #[serde(deserialize_with = "text")]
    pub peer: String,
    #[serde(deserialize_with = "text")]
    pub peer_device: String,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Connection {
    /// From 1, in the order in which the process opened them.
    pub number: u64,
    pub ends: Ends,
    #[serde(default, skip_serializing_if = "is_default")]
    pub peer_rank: Option<u32>,
    /// Empty unless it has failed.
    #[serde(deserialize_with = "text")]
    pub failure: String,
    pub lanes: Vec<Lane>,
}

/// From best to worst.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum LaneState {
    /// It has been given back, and is built again if it is needed.
    Spare,
    #[default]
    Up,
    /// Far behind the best lane of its connection.
    Slow,
    Down,
    /// Its connection has failed.
    Failed,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Lane {
    pub state: LaneState,
    /// At one end or both, it uses a standby NIC in place of the device.
    #[serde(default, skip_serializing_if = "is_default")]
    pub standby: bool,
    pub counters: Counters,
    pub recent: Recent,
    /// The port or interface at this end.
    #[serde(deserialize_with = "text")]
    pub port: String,
    /// The addresses of its two ends. Only a sender knows them.
    #[serde(deserialize_with = "text")]
    pub flow: String,
    /// Why it last failed, if it has.
    #[serde(deserialize_with = "text")]
    pub evidence: String,
}

/// These only grow. A receiver counts no failovers and no re-sent bytes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Counters {
    pub bytes: u64,
    pub pieces: u64,
    pub failovers: u64,
    pub resent_bytes: u64,
}

/// Over the last second or so. A receiver times nothing.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Recent {
    pub bytes_per_second: u64,
    /// Its part of its connection's or link's bytes, from 0 to 1.
    pub share: f64,
    /// Bytes per second while it had something to carry.
    pub speed: Option<u64>,
    /// From queueing a piece to its acknowledgement.
    pub rtt_p50_ns: Option<u64>,
    pub rtt_p99_ns: Option<u64>,
}

/// All connections with the same ends.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct LinkTotals {
    pub ends: Ends,
    pub open_connections: u64,
    pub failed_connections: u64,
    /// The open ones that a standby NIC carries.
    #[serde(default, skip_serializing_if = "is_default")]
    pub on_standby: u64,
    pub lanes: Vec<LinkLane>,
}

/// The lanes with one number, over all connections of a link.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct LinkLane {
    pub counters: Counters,
    /// Rates are summed; the speed and times are the worst.
    pub recent: Recent,
    /// How many are in each state now.
    pub up: u64,
    pub slow: u64,
    pub down: u64,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Event {
    /// RFC 3339, in UTC.
    #[serde(deserialize_with = "text")]
    pub time: String,
    #[serde(deserialize_with = "text")]
    pub kind: String,
    #[serde(deserialize_with = "text")]
    pub text: String,
}

impl Wait {
    pub fn who(&self) -> Who {
        Who {
            rank: self.peer_rank,
            host: shortened(&self.peer),
            pid: 0,
        }
    }
}

impl Ends {
    pub fn with_rank(&self, peer_rank: Option<u32>) -> String {
        peer_rank.map_or_else(|| self.to_string(), |rank| format!("{self} (rank {rank})"))
    }

    pub(crate) fn new(direction: Direction, device: &str, peer: &str, peer_device: &str) -> Self {
        Self {
            direction,
            device: printable(device),
            peer: printable(peer),
            peer_device: printable(peer_device),
        }
    }
}

/// As in log lines: `mlx5_0 -> node2/mlx5_0`.
impl std::fmt::Display for Ends {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let arrow = match self.direction {
            Direction::Send => "->",
            Direction::Receive => "<-",
        };
        write!(
            f,
            "{} {arrow} {}/{}",
            self.device, self.peer, self.peer_device
        )
    }
}

impl Counters {
    pub(crate) fn add(&mut self, other: Self) {
        self.bytes += other.bytes;
        self.pieces += other.pieces;
        self.failovers += other.failovers;
        self.resent_bytes += other.resent_bytes;
    }
}

impl Connection {
    /// As events name it.
    pub fn title(&self) -> String {
        format!("{} #{}", self.ends.with_rank(self.peer_rank), self.number)
    }

    pub fn is_on_standby(&self) -> bool {
        self.lanes.iter().any(Lane::is_standing_in)
    }
}

impl Lane {
    pub fn is_standing_in(&self) -> bool {
        self.standby && matches!(self.state, LaneState::Up | LaneState::Slow)
    }

    /// Greater is worse: by state, then by standing in, then by failovers, then by the slowest pieces.
    pub fn badness(&self) -> impl Ord + use<> {
        (
            self.state,
            self.is_standing_in(),
            self.counters.failovers,
            self.recent.rtt_p99_ns,
        )
    }
}

fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}

/// Anyone may have written the file.
fn text<'de, D: Deserializer<'de>>(from: D) -> Result<String, D::Error> {
    String::deserialize(from).map(|text| printable(&text))
}

//! What the command and a rank say to each other.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::job::Failure;
use crate::measure::{
    Carrier, GpuChoice, Latency, Operation, Role, Streams, Style, Watching, Work,
};

/// What a rank says of itself.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Introduction {
    pub carrier: Carrier,
    pub host: String,
    pub can_drill: bool,
}

#[derive(Serialize, Deserialize)]
pub(super) enum Order {
    /// Comes first, and loads the plugin.
    Open {
        device: i32,
    },
    /// Comes first instead, for operations on endpoints. The environment tells the rank its place.
    Join {
        device: i32,
        root: Option<String>,
        timeout: Duration,
    },
    Listen,
    Connect {
        role: Role,
        handle: Vec<u8>,
    },
    ConnectToSelf,
    UseMemory(Option<GpuChoice>),
    Flood(Assignment, Watching),
    PingPong(Assignment),
    Disconnect,
    Close,
}

/// One rank's part in a measurement.
#[derive(Serialize, Deserialize)]
pub(super) struct Assignment {
    pub operation: Operation,
    pub work: Work,
    pub style: Style,
    /// The rank to which it starts one-sided operations.
    pub target: Option<usize>,
}

#[derive(Debug, Serialize, Deserialize)]
pub(super) enum Reply {
    Opened(Introduction),
    Listening {
        handle: Vec<u8>,
    },
    Connected {
        lanes: Option<i32>,
    },
    UsingMemory(String),
    Flooded(Streams),
    Bounced(Option<Latency>),
    Disconnected,
    Closed,
    /// Not an answer: requests have moved since the last of these.
    Progress,
    Failed(Failure),
}

//! Two ranks as child processes: [`Pair`] is the parent's side and [`serve`] the child's.
//!
//! They talk in lines of JSON over a socket pair, which the child gets as its standard input.
//! Both ends are the same program, so the format can change freely.

mod pair;
mod serve;

use std::io::{self, Write};
use std::os::unix::net::UnixStream;

use serde::{Deserialize, Serialize};

use crate::measure::{Flood, GpuChoice, Latency, Role, Work};
pub use pair::Pair;
pub use serve::serve;

/// What carries the messages.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Carrier {
    /// The name in the plugin's table.
    pub plugin: String,
    pub device: String,
    /// Known only for braid.
    pub transport: Option<String>,
    pub lanes: Option<i32>,
}

#[derive(Serialize, Deserialize)]
enum Order {
    Listen { device: i32 },
    Connect { role: Role, handle: Vec<u8> },
    UseMemory(Option<GpuChoice>),
    Flood(Work),
    PingPong(Work),
    Close,
}

#[derive(Debug, Serialize, Deserialize)]
enum Reply {
    Listening {
        handle: Vec<u8>,
    },
    Connected(Carrier),
    UsingMemory(String),
    Flooded(Flood),
    Bounced(Option<Latency>),
    Closed,
    /// Not an answer: requests have moved since the last of these.
    Progress,
    Failed(String),
}

pub(crate) fn write_line(mut socket: &UnixStream, message: &impl Serialize) -> io::Result<()> {
    let mut line = serde_json::to_vec(message)?;
    line.push(b'\n');
    socket.write_all(&line)
}

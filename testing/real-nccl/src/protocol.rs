//! What a job and its processes say to each other. A process gets an order for each of its ranks,
//! and gives an answer for each.

use std::fmt;
use std::path::PathBuf;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::Work;

/// The first thing that a process is told.
#[derive(Serialize, Deserialize)]
pub struct Setup {
    pub cudart: PathBuf,
    pub ranks: Vec<RankSetup>,
    pub hides_release: bool,
    /// The plugin whose calls are to be recorded.
    pub recorded: Option<PathBuf>,
}

#[derive(Serialize, Deserialize)]
pub struct RankSetup {
    pub machine: String,
    /// No other rank of the process has this file.
    pub nccl: PathBuf,
    pub log: PathBuf,
}

/// Each is for the newest communicator, unless it says otherwise.
#[derive(Clone, Serialize, Deserialize)]
pub enum Order {
    /// Answered by the bytes of an `ncclUniqueId`.
    NewId,
    Init {
        id: Vec<u8>,
        rank: usize,
        ranks: usize,
    },
    /// Ranks with the same remainder stay together, in the opposite order.
    Split {
        parts: usize,
    },
    /// Gives both buffers this size, and registers them.
    Register {
        bytes: usize,
    },
    Prepare {
        work: Work,
        round: usize,
    },
    /// Answered by the times at which it began and ended.
    Launch {
        patience: Duration,
    },
    Check,
    /// Prepares, launches and checks it again and again, as training does, with no word between ranks.
    Train(Training),
    /// Answered by the [`crate::shapes::Calls`] since the last such order.
    TakeCalls,
    Destroy,
    Abort,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Training {
    pub work: Work,
    pub steps: usize,
    pub patience: Duration,
    pub lateness: Option<Lateness>,
}

/// What holds up one rank before each step.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Lateness {
    pub rank: usize,
    /// On the clock that all processes share.
    pub from: Duration,
    pub time: Duration,
    /// Whether its CPU is on time, and other work is ahead of its kernel.
    pub is_on_gpu: bool,
}

pub type Answer = Result<serde_json::Value, Failure>;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Failure {
    /// A function of NCCL or CUDA gave this code, or NCCL reported it later.
    Code(String, i32),
    /// An operation had not ended when the job's patience ran out.
    Stuck,
    WrongData(String),
    Other(String),
}

impl Failure {
    /// `ncclRemoteError`.
    pub const REMOTE: i32 = 6;
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Code(function, code) => write!(f, "{function} gave error {code}"),
            Self::Stuck => f.write_str("the operation did not end"),
            Self::WrongData(what) => write!(f, "WRONG DATA: {what}"),
            Self::Other(what) => f.write_str(what),
        }
    }
}

impl std::error::Error for Failure {}

impl From<anyhow::Error> for Failure {
    fn from(error: anyhow::Error) -> Self {
        let other = |error| Self::Other(format!("{error:#}"));
        error.downcast().unwrap_or_else(other)
    }
}

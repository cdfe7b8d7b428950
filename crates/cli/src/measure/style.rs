//! What is measured, and the habits of the program that is imitated.

use clap::ValueEnum;
use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ValueEnum)]
pub(crate) enum Operation {
    /// Two-sided messages through the plugin's table, as NCCL sends them
    Send,
    /// Writes into the peer's memory
    Put,
    /// Reads from the peer's memory
    Get,
    /// Fetch-and-add on 8 bytes of the peer's memory
    Atomic,
    /// A barrier of all ranks
    Barrier,
    /// A sum of vectors over all ranks
    Allreduce,
}

impl Operation {
    pub fn is_collective(self) -> bool {
        matches!(self, Self::Barrier | Self::Allreduce)
    }
}

/// How a flood waits for its requests.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, ValueEnum)]
pub(crate) enum Completion {
    /// Each finishes before the next starts
    Blocking,
    /// The oldest is replaced as soon as it finishes, as in NCCL's proxy
    #[default]
    Handle,
    /// A whole window is started, then awaited together
    Bulk,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, ValueEnum)]
pub(crate) enum Registering {
    /// Before the clock starts
    #[default]
    Before,
    /// Before each message, and undone after it
    PerUse,
}

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Style {
    pub completion: Completion,
    /// Both ranks of a pair flood at once.
    pub duplex: bool,
    /// Of the local buffers of the rank that starts each transfer.
    pub registering: Registering,
    /// Local buffers to cycle over; `None` is one for each request in flight.
    pub buffers: Option<usize>,
    /// A test follows every post. NCCL's proxy tests only when it has nothing to post.
    pub in_turn: bool,
}

//! What the director and a worker say to each other, as lines of JSON.

use serde::{Deserialize, Serialize};

use super::usage::Usage;
use crate::{End, Failure};

/// Numbers a connection.
pub type Id = u64;

/// All that the two halves must agree on.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Spec {
    pub id: Id,
    /// Fixes every size, tag and byte.
    pub seed: u64,
    pub largest: usize,
    /// A round is one receive and its 1 to 8 sends.
    pub rounds: u64,
    /// Counts round the worker's devices, of which the last is fused if there are several.
    pub device: usize,
    /// The end that closes with requests open, and after how many rounds.
    pub closes_early: Option<(End, u64)>,
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Order {
    Listen(Spec),
    Connect(Spec, Vec<u8>),
    Half(Id, Instruction),
    Measure,
    /// Of the buffers that no connection has. The next measurement follows it.
    CheckIdle,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum Instruction {
    /// Ends a listener whose sender will never come. A connection must find that out by itself.
    StopListening,
    /// Post no further round, and say how many there were.
    Halt,
    EndAfter(u64),
    KillLane(u32),
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Report {
    /// It started while its link was down, and can do nothing.
    NoDevice,
    Listening(Id, Vec<u8>),
    Halted(Id, u64),
    Ended(Id, Outcome, Carried),
    Measured(Usage),
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Outcome {
    Finished,
    ClosedEarly,
    NeverConnected(String),
    Failed(Failure),
}

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Carried {
    pub checked_messages: u64,
    pub checked_bytes: u64,
    pub fences: u64,
}

//! How an operation is named, and how its end is told.

use super::PeerContext;
use crate::error::{Error, Result, error};

/// Names an operation on its context until it has been waited for or detached. Any other value is
/// refused.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[must_use = "wait for it or detach it, or it keeps its place among the context's operations"]
pub struct Operation {
    pub(super) context: u32,
    pub(super) id: u64,
}

/// What has finished.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Kind {
    /// A send, whose slices may be used again.
    Send,
    /// A receive.
    Receive,
    /// A put, whose bytes are in the peer's region.
    Put,
    /// A get.
    Get,
    /// An atomic of any form.
    Atomic,
    /// A peer's put with completion data, whose bytes are in our region.
    PutArrived,
}

/// How an operation ended.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Outcome {
    /// It did what was asked.
    Done,
    /// It was cancelled before it had any effect.
    Cancelled,
    /// The error says why.
    Failed(Error),
}

/// The end of an operation, after which its slices are no longer touched.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Completion {
    /// `None` for an injected operation that failed, and for a peer's put.
    pub operation: Option<Operation>,
    /// What it was.
    pub kind: Kind,
    /// How it ended.
    pub outcome: Outcome,
    /// Its bytes. For a receive, those of the message, even if they did not all fit.
    pub length: usize,
    /// The other end. `None` only for a receive from any source that got no message.
    pub peer: Option<PeerContext>,
    /// The tag of a tagged message.
    pub tag: Option<u64>,
    /// The completion data that the sender gave.
    pub data: Option<u64>,
}

impl Completion {
    /// An error unless the outcome is [`Outcome::Done`].
    pub fn into_result(self) -> Result<Self> {
        match self.outcome {
            Outcome::Done => Ok(self),
            Outcome::Cancelled => Err(error!(InvalidUsage, "the operation was cancelled")),
            Outcome::Failed(error) => Err(error),
        }
    }
}

/// The counters that each context has.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Counter {
    /// Its sends, puts, gets and atomics, injected or not.
    Transmit,
    /// Its receives.
    Receive,
    /// The puts, gets and atomics that peers have addressed to it.
    Served,
}

/// The value of a [`Counter`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Counts {
    /// Operations that were done.
    pub successes: u64,
    /// Operations that failed or were cancelled.
    pub errors: u64,
}

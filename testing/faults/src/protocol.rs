//! What a rank is told, and what it reports.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::{Resiliency, now};

/// Requests that a rank keeps posted.
pub const IN_FLIGHT: u64 = 8;

/// For [`crate::Rank::allow`].
pub const ENDLESS: u64 = u64::MAX;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum End {
    Sender,
    Receiver,
}

impl End {
    /// What a checked buffer holds while no request has it. A late write spoils the receiver's, and
    /// a late read carries the sender's across.
    pub(crate) fn filler(self) -> u8 {
        match self {
            Self::Sender => 0x5e,
            Self::Receiver => 0xec,
        }
    }
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Work {
    /// Between the two ranks. Each carries the same messages.
    pub connections: usize,
    /// Of each message, or of the largest if they vary.
    pub size: usize,
    pub varied: bool,
    /// Verifies every byte, and overwrites each buffer the moment its request finishes.
    pub check: bool,
    /// How many of the plugin's first devices are fused into the one that is used.
    pub members: usize,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Status {
    /// When its last connection was ready.
    pub opened_at: Duration,
    /// On the connection that is furthest.
    pub posted: u64,
    /// Messages that have finished on every connection, along with all before them.
    pub finished: u64,
    pub failure: Option<Failure>,
    /// Of all connections. Empty unless the plugin is braid.
    pub lanes: Vec<Lane>,
    /// If the rank was given [`crate::Calls`].
    pub resiliency: Option<Resiliency>,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Lane {
    pub bytes: u64,
    pub resent_bytes: u64,
    pub fences: u32,
    pub up: bool,
    pub spare: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Failure {
    pub cause: Cause,
    pub text: String,
    pub at: Duration,
}

impl Failure {
    pub(crate) fn of(error: anyhow::Error) -> Self {
        let cause = match error.downcast_ref().and_then(braid_host::Error::code) {
            Some(braid_host::Code::Remote) => Cause::RemoteError,
            Some(_) => Cause::OtherError,
            None => Cause::Damage,
        };
        Self {
            cause,
            text: format!("{error:#}"),
            at: now(),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Cause {
    RemoteError,
    OtherError,
    /// A wrong byte or size, or a broken contract.
    Damage,
}

#[derive(Serialize, Deserialize)]
pub(crate) enum Order {
    Listen(Work),
    Connect(Work, Vec<Vec<u8>>),
    Allow(u64),
    Test(bool),
    Close,
    Status,
    Timeline,
    Stall,
}

//! Child processes that stream through the plugin while their parent breaks things: one connection
//! between two [`Rank`]s for the tests, and many for the [`soak`].
//!
//! MPI would not do here: it ends a job whose rank is killed, and needs the network under test.

mod namespaces;
mod rank;
mod resiliency;
mod serve;
pub mod soak;
mod stream;

use std::process::Command;
use std::time::Duration;

use serde::{Deserialize, Serialize};

pub use namespaces::{Cable, Cluster, Network, Treatment};
pub use rank::{Rank, connect};
pub use resiliency::{Calls, Resiliency};
pub use serve::serve;

/// Requests that a rank keeps posted.
pub const IN_FLIGHT: u64 = 8;

/// For [`Rank::allow`].
pub const ENDLESS: u64 = u64::MAX;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum End {
    Sender,
    Receiver,
}

impl End {
    /// What a checked buffer holds while no request has it. A late write spoils the receiver's, and
    /// a late read carries the sender's across.
    fn filler(self) -> u8 {
        match self {
            Self::Sender => 0x5e,
            Self::Receiver => 0xec,
        }
    }
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Work {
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
    pub posted: u64,
    /// Messages that have finished, along with all before them.
    pub finished: u64,
    pub failure: Option<Failure>,
    /// Empty unless the plugin is braid.
    pub lanes: Vec<Lane>,
    /// If the rank was given [`Calls`].
    pub resiliency: Option<Resiliency>,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Lane {
    pub bytes: u64,
    pub resent_bytes: u64,
    pub fences: u32,
    pub up: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Failure {
    pub cause: Cause,
    pub text: String,
    pub at: Duration,
}

impl Failure {
    fn of(error: anyhow::Error) -> Self {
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
enum Order {
    Listen(Work),
    Connect(Work, Vec<u8>),
    Allow(u64),
    Test(bool),
    Close,
    Status,
    Timeline,
}

/// A clock that all processes share.
pub fn now() -> Duration {
    let mut time = libc::timespec {
        tv_sec: 0,
        tv_nsec: 0,
    };
    // SAFETY: the output is valid.
    unsafe { libc::clock_gettime(libc::CLOCK_MONOTONIC, &mut time) };
    Duration::new(time.tv_sec as u64, time.tv_nsec as u32)
}

/// Keeps this process's `NCCL_*` and `RCCL_*` variables from a child.
pub fn forget_host_settings(command: &mut Command) {
    for (name, _) in std::env::vars_os() {
        if matches!(name.as_encoded_bytes(), [b'N' | b'R', b'C', b'C', b'L', ..]) {
            command.env_remove(name);
        }
    }
}

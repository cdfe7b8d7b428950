//! RoCE peers whose addresses do not resolve.

use std::collections::BTreeMap;
use std::io::{self, ErrorKind};

use crate::locks::PerProcess;

/// The kernel looks for a neighbour for a second, and holds the calling thread meanwhile. So once
/// that has timed out, one thread at a time tries again for all connections.
pub struct Neighbours {
    /// By GID: whether a thread is trying.
    unresolved: PerProcess<BTreeMap<[u8; 16], bool>>,
}

impl Neighbours {
    pub fn new() -> Self {
        let unresolved = PerProcess::new();
        Self { unresolved }
    }

    pub fn resolve(
        &self,
        gid: [u8; 16],
        attempt: impl FnOnce() -> io::Result<()>,
    ) -> io::Result<()> {
        let is_taken = |is_tried: &mut bool| std::mem::replace(is_tried, true);
        if self.unresolved.lock().get_mut(&gid).is_some_and(is_taken) {
            return Err(io::Error::from_raw_os_error(libc::ETIMEDOUT));
        }
        let outcome = attempt();
        let mut unresolved = self.unresolved.lock();
        match &outcome {
            Err(cause) if cause.kind() == ErrorKind::TimedOut => unresolved.insert(gid, false),
            _ => unresolved.remove(&gid),
        };
        outcome
    }
}

//! What a worker holds of the machine, and whether that has grown.

use std::{fmt, fs};

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};

use super::plan::LIFELONG;

const KIB: usize = 1 << 10;

/// A TCP connection may open spare lanes at any time, and keeps them.
const LANE: usize = 64 * KIB;
/// Queues and tables grow to their high-water marks.
const HEAP_SLACK: usize = 512 * KIB;
/// The allocator keeps pages that a burst of connections once needed.
const RESIDENT_SLACK: usize = 8192 * KIB;

/// A half has a second set-up socket for as long as both ends' dials of the last one stand.
const SOCKET_SLACK: usize = LIFELONG;

/// Memory leaves out the soak's own message buffers.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Usage {
    /// Bytes allocated and not freed.
    heap: usize,
    /// Anonymous pages, in bytes.
    resident: usize,
    descriptors: usize,
    threads: usize,
    lanes: usize,
}

impl Usage {
    pub fn own(buffers: usize, lanes: usize) -> Result<Self> {
        // SAFETY: it takes no argument and returns plain numbers.
        let heap = unsafe { libc::mallinfo2() };
        let status = fs::read_to_string("/proc/self/status")?;
        let field = |name: &str| {
            let rest = status.lines().find_map(|line| line.strip_prefix(name));
            let number =
                rest.and_then(|rest| rest.split_whitespace().next()?.parse::<usize>().ok());
            number.with_context(|| format!("no {name} in /proc/self/status"))
        };
        // TCP's pool grows with the load, by a thread for itself and a descriptor for each worker.
        let tasks = fs::read_dir("/proc/self/task")?.flatten();
        let names = Vec::from_iter(tasks.flat_map(|it| fs::read_to_string(it.path().join("comm"))));
        let pooled = |name| names.iter().filter(|it| lanes > 0 && *it == name).count();
        let (workers, reviewers) = (pooled("braid worker\n"), pooled("braid pool\n"));
        Ok(Self {
            heap: (heap.uordblks + heap.hblkhd).saturating_sub(buffers),
            resident: (field("RssAnon:")? * KIB).saturating_sub(buffers),
            descriptors: fs::read_dir("/proc/self/fd")?.count() - workers,
            threads: names.len() - workers - reviewers,
            lanes,
        })
    }

    /// On TCP each lane is a descriptor, and a connection may have gained spare ones.
    pub fn besides_streams(mut self) -> Self {
        self.descriptors = self.descriptors.saturating_sub(self.lanes);
        self
    }

    /// With no connection open.
    pub fn check_at_rest(self, earlier: Self) -> Result<()> {
        self.check_handles(earlier, 0)
    }

    fn check_handles(self, earlier: Self, slack: usize) -> Result<()> {
        ensure!(
            self.descriptors <= earlier.descriptors + slack && self.threads <= earlier.threads,
            "a leak of descriptors or threads: from {earlier} to {self}"
        );
        Ok(())
    }

    /// With only the lifelong connections open.
    pub fn check_in_calm(self, earlier: Self) -> Result<()> {
        let spare_lanes = self.lanes.saturating_sub(earlier.lanes) * LANE;
        ensure!(
            self.heap <= earlier.heap + spare_lanes + HEAP_SLACK
                && self.resident <= earlier.resident + spare_lanes + RESIDENT_SLACK,
            "a leak of memory: from {earlier} to {self}"
        );
        self.check_handles(earlier, SOCKET_SLACK)
    }
}

impl fmt::Display for Usage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "heap {} KiB, resident {} KiB, {} descriptors, {} threads, {} lanes",
            self.heap / KIB,
            self.resident / KIB,
            self.descriptors,
            self.threads,
            self.lanes
        )
    }
}

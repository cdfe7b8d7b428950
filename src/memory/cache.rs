//! The registration cache of one port. A region lives exactly as long as someone holds a lease.

use std::collections::BTreeMap;
use std::io;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use braid_verbs::Region;
use braid_verbs::sys::*;
use nix::sys::resource::{Resource, getrlimit};
use nix::unistd::{SysconfVar, sysconf};

use crate::device::Port;
use crate::error::{Error, Result, error};

/// How many regions that start below an address are tried. Giving up only costs a registration.
const NEIGHBOURS: usize = 16;

/// What memory is registered for. It gets no other rights.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Use {
    Send,
    Receive,
}

impl Use {
    fn access(self) -> u32 {
        match self {
            Self::Send => 0,
            Self::Receive => IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE,
        }
    }
}

/// Start, end and rights.
type Extent = (u64, u64, u32);

struct Entry {
    region: Region,
    leases: usize,
}

pub struct Cache {
    port: Arc<Port>,
    page: u64,
    ordering: u32,
    entries: Mutex<BTreeMap<Extent, Entry>>,
}

pub struct Lease {
    cache: Arc<Cache>,
    extent: Extent,
    key: u32,
}

impl Lease {
    /// The local key for sending, the remote key for receiving.
    pub fn key(&self) -> u32 {
        self.key
    }
}

impl Cache {
    pub fn new(port: Arc<Port>, relaxed_ordering: bool) -> Arc<Self> {
        Arc::new(Self {
            port,
            page: sysconf(SysconfVar::PAGE_SIZE)
                .ok()
                .flatten()
                .unwrap_or(4096) as u64,
            ordering: if relaxed_ordering {
                IBV_ACCESS_RELAXED_ORDERING
            } else {
                0
            },
            entries: Mutex::default(),
        })
    }

    fn entries(&self) -> MutexGuard<'_, BTreeMap<Extent, Entry>> {
        self.entries.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// # Safety
    /// The range stays mapped while the lease lives, and the NIC may use it as `purpose` says.
    pub unsafe fn lease(
        self: &Arc<Self>,
        address: u64,
        length: u64,
        purpose: Use,
    ) -> Result<Lease> {
        let start = address & !(self.page - 1);
        let end = (address + length).next_multiple_of(self.page);
        let access = purpose.access();
        let lend = |extent: Extent, entry: &mut Entry| {
            entry.leases += 1;
            let key = match purpose {
                Use::Send => entry.region.local_key(),
                Use::Receive => entry.region.remote_key(),
            };
            Lease {
                cache: self.clone(),
                extent,
                key,
            }
        };

        let mut entries = self.entries();
        let mut below = entries
            .range_mut(..=(start, u64::MAX, u32::MAX))
            .rev()
            .take(NEIGHBOURS);
        if let Some((&extent, entry)) = below.find(|(e, _)| e.1 >= end && e.2 & access == access) {
            return Ok(lend(extent, entry));
        }
        // Pinning can take seconds, and other connections must not wait for it.
        drop(entries);

        let bytes = (end - start) as usize;
        // SAFETY: the caller's range is mapped, so the pages around it are; peers are only ever
        // told of buffers within the range.
        let region =
            unsafe { Region::new(&self.port.domain, start, bytes, access | self.ordering) }
                .map_err(|cause| self.refusal(address, length, cause))?;
        let extent = (start, end, access);
        Ok(lend(
            extent,
            self.entries()
                .entry(extent)
                .or_insert(Entry { region, leases: 0 }),
        ))
    }

    fn refusal(&self, address: u64, length: u64, cause: io::Error) -> Error {
        let remedy = match getrlimit(Resource::RLIMIT_MEMLOCK) {
            Ok((limit, _))
                if limit != libc::RLIM_INFINITY
                    && matches!(cause.raw_os_error(), Some(libc::ENOMEM | libc::EPERM)) =>
            {
                format!(
                    "; the locked-memory limit is {limit} bytes: raise it with \
                     `ulimit -l unlimited`, or `--ulimit memlock=-1` for a container"
                )
            }
            _ => String::new(),
        };
        let port = &self.port.properties.name;
        error!(
            System,
            "cannot register {length} bytes at {address:#x} on {port}: {cause}{remedy}"
        )
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        let mut entries = self.cache.entries();
        let Some(entry) = entries.get_mut(&self.extent) else {
            return;
        };
        entry.leases -= 1;
        if entry.leases == 0 {
            let unused = entries.remove(&self.extent);
            // Unpinning is slow too.
            drop(entries);
            drop(unused);
        }
    }
}

//! The registration cache of one port. A region lives exactly as long as someone holds a lease.

use std::io;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, Weak};

use braid_verbs::Region;
use braid_verbs::sys::*;
use nix::sys::resource::{Resource, getrlimit};

use super::allowance::Charge;
use super::gpu::allocation_id;
use crate::device::Port;
use crate::error::{Error, Result, error};
use crate::locks::lock;

/// How many regions that start below an address are tried. Giving up only costs a registration.
const NEIGHBOURS: usize = 16;

/// What memory is registered for. Host memory gets no other rights.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Use {
    Send,
    Receive,
}

/// What is behind an address.
#[derive(Clone, Copy, Debug)]
pub enum Memory<'a> {
    /// Ordinary memory of this process.
    Host,
    /// Reached through a peer-memory module.
    Gpu,
    /// The address lies in the page of the dma-buf that `offset` lies in.
    DmaBuf {
        /// The dma-buf.
        fd: BorrowedFd<'a>,
        /// From the dma-buf's first byte.
        offset: u64,
    },
}

impl Memory<'_> {
    pub(crate) fn is_on_gpu(self) -> bool {
        !matches!(self, Self::Host)
    }

    /// GPU memory gets the same rights on both halves. NCCL 2.20 to 2.23 register a user's buffer on a
    /// send half, and then again for each receive, where they count on finding it.
    fn access(self, purpose: Use) -> u32 {
        const RECEIVE: u32 = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE;
        match (self.is_on_gpu(), purpose) {
            // A flush reads it.
            (true, _) => RECEIVE | IBV_ACCESS_REMOTE_READ,
            (false, Use::Receive) => RECEIVE,
            (false, Use::Send) => 0,
        }
    }
}

/// What a port is to the connection that registers memory with it.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Duty {
    Own,
    Standby,
    /// A standby that the connection cannot do without now.
    StandingIn,
}

/// What a host registers.
#[derive(Clone, Copy)]
pub struct Range<'a> {
    pub address: u64,
    pub length: u64,
    pub memory: Memory<'a>,
    pub purpose: Use,
}

/// GPU memory can be freed while it is registered and its address used again, so a region is
/// shared only with the very allocation that it was made for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Identity {
    Host,
    Allocation(u64),
    /// A dma-buf's device and inode, and the pages from the address to its offset.
    File(u64, u64, u64),
    Unknown(u64),
}

impl Identity {
    #[inline]
    fn of(
        memory: Memory,
        [address, last]: [u64; 2],
        page: u64,
        allocation_id: impl Fn(u64) -> Option<u64>,
    ) -> Self {
        static UNKNOWN: AtomicU64 = AtomicU64::new(0);
        // A buffer may be mapped from several allocations, of which one can change alone.
        let allocation = || {
            let [first, last] = [address, last].map(&allocation_id);
            first.filter(|_| first == last).map(Self::Allocation)
        };
        let known = match memory {
            Memory::Host => Some(Self::Host),
            Memory::Gpu => allocation(),
            // NCCL exports its shared buffer anew for each connection, so the file comes second.
            // Before Linux 5.3 all dma-bufs share one inode, whose size is 0.
            Memory::DmaBuf { fd, offset } => allocation().or_else(|| {
                nix::sys::stat::fstat(fd)
                    .ok()
                    .filter(|file| file.st_size > 0)
                    .map(|file| {
                        Self::File(
                            file.st_dev,
                            file.st_ino,
                            (offset / page).wrapping_sub(address / page),
                        )
                    })
            }),
        };
        known.unwrap_or_else(|| Self::Unknown(UNKNOWN.fetch_add(1, Ordering::Relaxed)))
    }
}

struct Entry {
    start: u64,
    end: u64,
    identity: Identity,
    /// With its ordering.
    access: u32,
    pinned: Weak<Pinned>,
}

struct Pinned {
    region: Region,
    start: u64,
    cache: Arc<Cache>,
    /// Where a send's ordering will not do for a receive: the region that such a host will look for.
    twin: Option<Lease>,
    /// A read through the port has worked.
    is_tried: AtomicBool,
    _charge: Option<Charge>,
}

pub struct Cache {
    port: Arc<Port>,
    page: u64,
    /// By their starts. Shifting even ten thousand takes less than the registration that causes it.
    entries: Mutex<Vec<Entry>>,
}

pub struct Lease {
    /// `None` once it is released.
    pinned: Option<Arc<Pinned>>,
    key: u32,
}

impl Lease {
    /// For a NIC that will carry none of the range.
    pub const NONE: Self = Self {
        pinned: None,
        key: 0,
    };

    pub fn is_none(&self) -> bool {
        self.pinned.is_none()
    }

    /// Calls `read` with the region's remote key, unless that has succeeded before.
    pub fn try_once(&self, read: impl FnOnce(u32) -> Result<()>) -> Result<()> {
        let untried = (self.pinned.as_ref()).filter(|it| !it.is_tried.load(Ordering::Relaxed));
        untried.map_or(Ok(()), |pinned| {
            read(pinned.region.remote_key())
                .map(|()| pinned.is_tried.store(true, Ordering::Relaxed))
        })
    }

    #[inline]
    fn new(pinned: Arc<Pinned>, purpose: Use) -> Self {
        let key = match purpose {
            Use::Send => pinned.region.local_key(),
            Use::Receive => pinned.region.remote_key(),
        };
        Self {
            pinned: Some(pinned),
            key,
        }
    }

    /// The local key for sending, the remote key for receiving.
    pub fn key(&self) -> u32 {
        self.key
    }

    /// The last lease of a region deregisters it. Dropping does the same, but only logs an error.
    #[inline]
    pub fn release(&mut self) -> Result<()> {
        let last = self.pinned.take().and_then(Arc::into_inner);
        last.map_or(Ok(()), Cache::unpin)
    }
}

impl Drop for Lease {
    #[inline]
    fn drop(&mut self) {
        if self.pinned.is_some() {
            self.release().unwrap_or_else(|why| why.report());
        }
    }
}

impl Cache {
    pub fn new(port: Arc<Port>) -> Arc<Self> {
        Arc::new(Self {
            port,
            page: super::page_size() as u64,
            entries: Mutex::default(),
        })
    }

    #[inline]
    fn access(
        &self,
        Range {
            memory, purpose, ..
        }: Range,
        duty: Duty,
    ) -> u32 {
        // RCCL does not trust a read to flush relaxed writes to an AMD GPU, and a read is our flush.
        let unflushable = self.port.gpus.amd && memory.is_on_gpu() && purpose == Use::Receive;
        let ordering = match self.port.settings.relaxed_ordering {
            0 => 0,
            // The GPU may poll the payload itself, and NCCL has judged only its own NIC's route.
            _ if duty != Duty::Own && memory.is_on_gpu() => 0,
            2 if unflushable => 0,
            _ => IBV_ACCESS_RELAXED_ORDERING,
        };
        memory.access(purpose) | ordering
    }

    fn entries(&self) -> MutexGuard<'_, Vec<Entry>> {
        lock(&self.entries)
    }

    /// # Safety
    /// The range stays mapped while the lease lives, and the NIC may use it as `purpose` says.
    #[inline]
    pub unsafe fn lease(self: &Arc<Self>, range: Range, duty: Duty) -> Result<Lease> {
        let Range {
            address,
            length,
            memory,
            purpose,
        } = range;
        let ends = [address, address + length.saturating_sub(1)];
        let identity = Identity::of(memory, ends, self.page, allocation_id);
        let (end, access) = (address + length, self.access(range, duty));
        let entries = self.entries();
        let below = &entries[..entries.partition_point(|entry| entry.start <= address)];
        let covers = |entry: &&Entry| {
            let is_alike = (entry.access ^ access) & (access | IBV_ACCESS_RELAXED_ORDERING) == 0;
            entry.end >= end && is_alike && entry.identity == identity
        };
        let mut covering = below.iter().rev().take(NEIGHBOURS).filter(covers);
        if let Some(pinned) = covering.find_map(|entry| entry.pinned.upgrade()) {
            return Ok(Lease::new(pinned, purpose));
        }
        // Pinning can take seconds, and other connections must not wait for it.
        drop(entries);
        // SAFETY: the caller's promise.
        unsafe { self.pin(range, identity, duty) }
    }

    /// # Safety
    /// As for `lease`.
    unsafe fn pin(self: &Arc<Self>, range: Range, identity: Identity, duty: Duty) -> Result<Lease> {
        let Range {
            address,
            length,
            memory,
            purpose,
        } = range;
        let start = address & !(self.page - 1);
        let (end, access) = (
            (address + length).next_multiple_of(self.page),
            self.access(range, duty),
        );
        let (domain, bytes) = (&self.port.domain, (end - start) as usize);
        let is_charged = duty == Duty::Standby && !matches!(memory, Memory::DmaBuf { .. });
        let _charge = is_charged.then(|| Charge::new(end - start)).transpose()?;
        let receive = Range {
            purpose: Use::Receive,
            ..range
        };
        let needs_twin = memory.is_on_gpu()
            && access != self.access(receive, duty)
            && matches!(self.port.settings.nccl_release, Some(22_000..22_400));
        // SAFETY: the caller's range is mapped, and no peer hears of this key before a receive is posted.
        let twin = needs_twin.then(|| unsafe { self.lease(receive, duty) });
        let twin = twin.transpose()?;
        // SAFETY: the caller's range is mapped, so the pages around it are; peers are only ever
        // told of buffers within the range.
        let region = unsafe {
            match memory {
                Memory::Host | Memory::Gpu => Region::new(domain, start, bytes, access),
                Memory::DmaBuf { fd, offset } => Region::of_dma_buf(
                    domain,
                    self.port.route,
                    fd.as_raw_fd(),
                    offset & !(self.page - 1),
                    start,
                    bytes,
                    access,
                ),
            }
        }
        .map_err(|cause| self.refusal(address, length, memory, cause))?;
        let pinned = Arc::new(Pinned {
            region,
            start,
            cache: self.clone(),
            twin,
            is_tried: AtomicBool::new(false),
            _charge,
        });
        let entry = Entry {
            start,
            end,
            identity,
            access,
            pinned: Arc::downgrade(&pinned),
        };
        let mut entries = self.entries();
        let place = entries.partition_point(|other| (other.start, other.end) <= (start, end));
        entries.insert(place, entry);
        Ok(Lease::new(pinned, purpose))
    }

    fn refusal(&self, address: u64, length: u64, memory: Memory, cause: io::Error) -> Error {
        let remedy = match getrlimit(Resource::RLIMIT_MEMLOCK) {
            _ if matches!(memory, Memory::Gpu) && !self.port.properties.peer_memory => {
                "; GPU memory needs a dma-buf, or the nvidia-peermem or amdkfd peer-memory module"
                    .into()
            }
            _ if matches!(memory, Memory::DmaBuf { .. }) => {
                "; it is a dma-buf, which needs Linux 5.12 and a driver that supports it".into()
            }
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

    /// Unpinning is slow too, so it comes outside the lock.
    #[cold]
    fn unpin(mut pinned: Pinned) -> Result<()> {
        let mut entries = pinned.cache.entries();
        let first = entries.partition_point(|entry| entry.start < pinned.start);
        let mut alike = entries[first..]
            .iter()
            .take_while(|entry| entry.start == pinned.start);
        if let Some(place) = alike.position(|entry| entry.pinned.strong_count() == 0) {
            entries.remove(first + place);
        }
        drop(entries);
        let twin = pinned.twin.as_mut().map_or(Ok(()), Lease::release);
        let own = pinned.region.deregister().map_err(|cause| {
            error!(
                System,
                "cannot deregister the memory at {:#x} on {}: {cause}; the NIC can still reach it, \
                 so do not use it again, and see the kernel's log",
                pinned.start,
                pinned.cache.port.properties.name
            )
        });
        own.and(twin)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_buffer_of_several_allocations_is_not_known_by_its_first() {
        let identity = |ends| Identity::of(Memory::Gpu, ends, 1, |address| Some(address / 100));
        assert_eq!(identity([0, 99]), identity([10, 20]));
        assert_ne!(identity([0, 100]), identity([0, 100]));
    }
}

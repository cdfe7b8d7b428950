//! Device and pinned memory.
//!
//! A device address faults on the CPU, as on a real GPU, so a plugin that touches a payload there
//! crashes. The bytes themselves are [`SPAN`] higher, where only this GPU and the soft fabric look.

use std::collections::BTreeMap;
use std::fs::File;
use std::num::NonZero;
use std::ops::Range;
use std::os::fd::OwnedFd;
use std::os::unix::fs::FileExt;
use std::sync::Mutex;

use anyhow::{Context, Result, ensure};
use nix::sys::memfd::{MFdFlags, memfd_create};
use nix::sys::mman::{MapFlags, ProtFlags, mmap, mmap_anonymous};

use crate::lock;

const PAGE: usize = 4096;
const DEVICE: Range<usize> = braid_soft_fabric::PEER_MEMORY;
const SPAN: usize = DEVICE.end - DEVICE.start;
const PINNED: Range<usize> = DEVICE.end + SPAN..DEVICE.end + 2 * SPAN;
const READ_WRITE: ProtFlags = ProtFlags::PROT_READ.union(ProtFlags::PROT_WRITE);

static HEAP: Mutex<Heap> = Mutex::new(Heap {
    allocations: BTreeMap::new(),
    dma_bufs: BTreeMap::new(),
    last_id: 0,
});

/// Both maps are by first address.
struct Heap {
    allocations: BTreeMap<usize, Allocation>,
    dma_bufs: BTreeMap<usize, (usize, File)>,
    last_id: u64,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    Device,
    Pinned,
}

#[derive(Clone, Copy)]
pub struct Allocation {
    pub start: usize,
    pub size: usize,
    pub kind: Kind,
    /// Never used again, unlike an address.
    pub id: u64,
}

/// Where the byte is that the GPU knows by this address.
pub fn reach(address: usize) -> *mut u8 {
    let offset = if DEVICE.contains(&address) { SPAN } else { 0 };
    std::ptr::with_exposed_provenance_mut(address + offset)
}

pub fn reserve_addresses() -> Result<()> {
    let (none, flag) = (ProtFlags::PROT_NONE, MapFlags::MAP_FIXED_NOREPLACE);
    // SAFETY: it replaces nothing.
    unsafe { map(DEVICE.start, PINNED.end - DEVICE.start, none, flag) }
}

/// The first gap that fits, so that a freed address soon comes back, as it does on a GPU. A page
/// that faults lies between any two allocations.
pub fn allocate(size: usize, kind: Kind) -> Option<usize> {
    let size = size.max(1).checked_next_multiple_of(PAGE)?;
    let range = if kind == Kind::Device { DEVICE } else { PINNED };
    let mut heap = lock(&HEAP);
    let mut start = range.start;
    for other in heap.allocations.range(range.clone()).map(|entry| entry.1) {
        if other.start - start > size {
            break;
        }
        start = other.start + other.size + PAGE;
    }
    if size > range.end.checked_sub(start)? {
        return None;
    }
    // SAFETY: the pages are reserved for us, and no allocation has them.
    unsafe { map(reach(start).addr(), size, READ_WRITE, MapFlags::MAP_FIXED) }.ok()?;
    heap.last_id += 1;
    let id = heap.last_id;
    let allocation = Allocation {
        start,
        size,
        kind,
        id,
    };
    heap.allocations.insert(start, allocation);
    Some(start)
}

pub fn free(start: usize) -> Result<()> {
    let mut heap = lock(&HEAP);
    let allocation = heap.allocations.remove(&start);
    let size = allocation.context("no allocation starts there")?.size;
    let freed = start..start + size;
    heap.dma_bufs.retain(|start, _| !freed.contains(start));
    let none = ProtFlags::PROT_NONE;
    // SAFETY: the pages were this allocation's, which its owner has given up.
    unsafe { map(reach(start).addr(), size, none, MapFlags::MAP_FIXED) }
}

pub fn holder(address: usize) -> Option<Allocation> {
    let heap = lock(&HEAP);
    let (_, &nearest) = heap.allocations.range(..=address).next_back()?;
    (address - nearest.start < nearest.size).then_some(nearest)
}

/// A memfd takes the range's place, which is all that the soft fabric asks of a dma-buf. The range
/// must be idle when it is first exported, and two ranges must start alike or be apart.
pub fn export(start: usize, size: usize) -> Result<OwnedFd> {
    let size = size.next_multiple_of(PAGE);
    let is_whole =
        |all: Allocation| all.kind == Kind::Device && start + size <= all.start + all.size;
    ensure!(
        start.is_multiple_of(PAGE) && holder(start).is_some_and(is_whole),
        "{size} bytes at {start:#x} are not whole pages of one device allocation"
    );
    let mut heap = lock(&HEAP);
    if let Some((&other, (length, file))) = heap.dma_bufs.range(..start + size).next_back()
        && other + length > start
    {
        ensure!(other == start && *length >= size, "two dma-bufs overlap");
        let alias = File::from(memfd_create("dma-buf", MFdFlags::MFD_CLOEXEC)?);
        braid_soft_fabric::alias_dma_buf(&alias, file)?;
        return Ok(alias.into());
    }
    let file = File::from(memfd_create("dma-buf", MFdFlags::MFD_CLOEXEC)?);
    file.set_len(size as u64)?;
    // SAFETY: the range is allocated and idle, and the file that replaces it has the same bytes.
    unsafe {
        let pages = std::slice::from_raw_parts(reach(start), size).chunks(PAGE);
        // Most of NCCL's buffers are never used, and holes take no memory.
        for (index, page) in pages.enumerate().filter(|(_, page)| *page != [0; PAGE]) {
            file.write_all_at(page, (index * PAGE) as u64)?;
        }
        let (at, length) = (NonZero::new(reach(start).addr()), size.try_into()?);
        let flags = MapFlags::MAP_FIXED | MapFlags::MAP_SHARED;
        mmap(at, length, READ_WRITE, flags, &file, 0)?;
    }
    heap.dma_bufs.insert(start, (size, file.try_clone()?));
    Ok(file.into())
}

/// # Safety
/// Whatever the mapping replaces must be out of use.
unsafe fn map(at: usize, size: usize, rights: ProtFlags, placement: MapFlags) -> Result<()> {
    let flags = placement | MapFlags::MAP_PRIVATE | MapFlags::MAP_NORESERVE;
    // SAFETY: the caller's promise.
    let mapped = unsafe { mmap_anonymous(NonZero::new(at), size.try_into()?, rights, flags) };
    mapped.with_context(|| format!("mapping {size} bytes at {at:#x}"))?;
    Ok(())
}

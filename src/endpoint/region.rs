//! Memory that operations move bytes from and to.
//!
//! Whatever may touch a region holds a clone of it, and a reference to its bytes is lent only
//! while there is no other clone. Connections keep the mapping beneath registered, and so alive,
//! until they hear that the last clone has gone.

use std::fmt;
use std::ops::{Bound, RangeBounds};
use std::os::fd::{AsFd, OwnedFd};
use std::sync::atomic::{AtomicBool, Ordering, fence};
use std::sync::{Arc, Weak};

use super::Value;
use super::shared_bytes::SharedBytes;
use super::sleep::Bell;
use crate::error::{Doing, Result, error};
use crate::locks::PerProcess;
use crate::memory::Memory;

enum Backing {
    Own,
    Host,
    Gpu,
    DmaBuf(OwnedFd, u64),
}

pub(super) struct Mapping {
    pub address: u64,
    pub length: usize,
    backing: Backing,
    retired: AtomicBool,
    /// Of the contexts that have registered it. A forked child has none of them.
    bells: PerProcess<Vec<Weak<Bell>>>,
    _owner: Box<dyn Send + Sync>,
}

impl Mapping {
    pub fn memory(&self) -> Memory<'_> {
        match &self.backing {
            Backing::Own | Backing::Host => Memory::Host,
            Backing::Gpu => Memory::Gpu,
            Backing::DmaBuf(fd, offset) => Memory::DmaBuf {
                fd: fd.as_fd(),
                offset: *offset,
            },
        }
    }

    /// `bell` gets news when the region's last clone has gone.
    pub fn tell_when_retired(&self, bell: &Arc<Bell>) {
        let mut bells = self.bells.lock();
        bells.retain(|known| known.strong_count() > 0 && known.as_ptr() != Arc::as_ptr(bell));
        bells.push(Arc::downgrade(bell));
    }

    pub fn is_retired(&self) -> bool {
        self.retired.load(Ordering::Acquire)
    }
}

struct InUse(Arc<Mapping>);

impl Drop for InUse {
    fn drop(&mut self) {
        self.0.retired.store(true, Ordering::Release);
        let bells = self.0.bells.lock();
        let bells = bells.iter().filter_map(Weak::upgrade);
        bells.for_each(|bell| bell.announce());
    }
}

/// Memory for operations, on any endpoint. Clones share it, and it is freed once they have been
/// dropped and the last operation on it has finished.
///
/// It is registered with a NIC when a transfer first needs that. Bytes that are copied in or out
/// while another thread, an operation or a peer is writing them may be old, new or a mixture.
#[derive(Clone)]
pub struct Region(Arc<InUse>);

impl Region {
    /// Zeroed host memory that begins on a page.
    pub fn new(length: usize) -> Result<Self> {
        let pages = memmap2::MmapMut::map_anon(length)
            .doing(format_args!("map a region of {length} bytes"))?;
        let pages = memmap2::MmapRaw::from(pages);
        let address = pages.as_mut_ptr() as u64;
        Ok(Self::of(address, length, Backing::Own, Box::new(pages)))
    }

    /// Memory that something else has allocated, perhaps on a GPU. `owner` is dropped, on any
    /// thread, when braid has let go of the memory; its `drop` must not call an endpoint. A
    /// dma-buf's descriptor is duplicated.
    ///
    /// # Safety
    /// The range is what `memory` says, and stays valid and writable until `owner` is dropped. No
    /// Rust reference to any of its bytes is in use while an operation, a peer or a method of the
    /// region may touch them. On the host, bytes of the region that share an aligned 8-byte word
    /// are touched together.
    pub unsafe fn from_raw(
        address: u64,
        length: usize,
        memory: Memory,
        owner: impl Send + Sync + 'static,
    ) -> Result<Self> {
        let end = address.checked_add(length as u64);
        if address == 0 || end.is_none_or(|end| end > i64::MAX as u64) {
            return Err(error!(
                InvalidArgument,
                "{length} bytes at {address:#x} cannot be a region"
            ));
        }
        let backing = match memory {
            Memory::Host => Backing::Host,
            Memory::Gpu => Backing::Gpu,
            Memory::DmaBuf { fd, offset } => {
                let fd = fd.try_clone_to_owned().doing("duplicate the dma-buf")?;
                Backing::DmaBuf(fd, offset)
            }
        };
        Ok(Self::of(address, length, backing, Box::new(owner)))
    }

    fn of(address: u64, length: usize, backing: Backing, owner: Box<dyn Send + Sync>) -> Self {
        Self(Arc::new(InUse(Arc::new(Mapping {
            address,
            length,
            backing,
            retired: AtomicBool::new(false),
            bells: PerProcess::new(),
            _owner: owner,
        }))))
    }

    pub(super) fn holding(bytes: &[u8]) -> Result<Self> {
        let region = Self::new(bytes.len())?;
        region.write(0, bytes)?;
        Ok(region)
    }

    /// Its size in bytes.
    pub fn len(&self) -> usize {
        self.mapping().length
    }

    /// Whether it has no bytes.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// Its first byte. On a GPU, the host may not be able to follow the pointer.
    pub fn as_ptr(&self) -> *mut u8 {
        self.mapping().address as *mut u8
    }

    /// The bytes of a region made by [`Self::new`], unless a clone, an [`Exposed`](super::Exposed)
    /// or an unfinished operation shares it.
    pub fn get_mut(&mut self) -> Option<&mut [u8]> {
        let InUse(mapping) = Arc::get_mut(&mut self.0)?;
        // SAFETY: we mapped it, and all that could touch it would hold a clone.
        matches!(mapping.backing, Backing::Own).then(|| unsafe {
            std::slice::from_raw_parts_mut(mapping.address as *mut u8, mapping.length)
        })
    }

    /// Copies bytes into host memory.
    pub fn write(&self, offset: usize, bytes: &[u8]) -> Result<()> {
        self.host_range(offset, bytes.len())?.write(offset, bytes);
        fence(Ordering::Release);
        Ok(())
    }

    /// Copies bytes out of host memory.
    pub fn read(&self, offset: usize, bytes: &mut [u8]) -> Result<()> {
        let memory = self.host_range(offset, bytes.len())?;
        fence(Ordering::Acquire);
        memory.read(offset, bytes);
        Ok(())
    }

    /// Reads one aligned value of host memory, atomically with peers' atomics.
    pub fn load<T: Value>(&self, offset: usize) -> Result<T> {
        let (size, memory) = (size_of::<T>(), self.host_range(offset, size_of::<T>())?);
        if !(self.as_ptr().addr() + offset).is_multiple_of(size) {
            return Err(error!(
                InvalidArgument,
                "the value at offset {offset} is not aligned to {size} bytes"
            ));
        }
        Ok(memory.update(offset, |_| None))
    }

    /// A range for an operation, which refuses it if it is not within the region.
    pub fn slice(&self, range: impl RangeBounds<usize>) -> Slice<'_> {
        let start = match range.start_bound() {
            Bound::Included(&start) => start,
            Bound::Excluded(&start) => start.saturating_add(1),
            Bound::Unbounded => 0,
        };
        let end = match range.end_bound() {
            Bound::Included(&end) => end.saturating_add(1),
            Bound::Excluded(&end) => end,
            Bound::Unbounded => self.len(),
        };
        Slice {
            region: self,
            start,
            end,
        }
    }

    /// The whole of it, for an operation.
    pub fn all(&self) -> Slice<'_> {
        self.slice(..)
    }

    pub(super) fn mapping(&self) -> &Arc<Mapping> {
        &self.0.0
    }

    pub(super) fn is_on_gpu(&self) -> bool {
        !matches!(self.mapping().backing, Backing::Own | Backing::Host)
    }

    pub(super) fn on_host(&self) -> Option<SharedBytes<'_>> {
        // SAFETY: the memory lives as long as the region, which lends no reference while it is
        // borrowed or has a clone.
        (!self.is_on_gpu()).then(|| unsafe { SharedBytes::new(self.as_ptr(), self.len()) })
    }

    /// All of its bytes, if they are the host's and include this range.
    fn host_range(&self, offset: usize, length: usize) -> Result<SharedBytes<'_>> {
        let memory = self.on_host().ok_or_else(|| {
            error!(
                InvalidArgument,
                "the region is GPU memory, which only its runtime can copy"
            )
        })?;
        self.slice(offset..offset.saturating_add(length)).length()?;
        Ok(memory)
    }
}

impl fmt::Debug for Region {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Region({} bytes at {:p})", self.len(), self.as_ptr())
    }
}

/// A range of a [`Region`].
#[derive(Clone, Copy, Debug)]
pub struct Slice<'a> {
    region: &'a Region,
    start: usize,
    end: usize,
}

impl Slice<'_> {
    /// An error unless it lies within its region.
    pub(super) fn length(&self) -> Result<usize> {
        let Self { region, start, end } = *self;
        if start > end || end > region.len() {
            return Err(error!(
                InvalidArgument,
                "bytes {start}..{end} are not within a region of {}",
                region.len()
            ));
        }
        Ok(end - start)
    }

    pub(super) fn is_on_gpu(&self) -> bool {
        self.start < self.end && self.region.is_on_gpu()
    }

    /// `None` if it is empty or not within its region.
    pub(super) fn part(&self) -> Option<Part> {
        let length = self
            .end
            .checked_sub(self.start)
            .filter(|&bytes| bytes > 0)?;
        Part::within(self.region, self.start as u64, length as u64)
    }
}

/// A range that lies within its region, and keeps the region from being lent or freed.
#[derive(Clone)]
pub(super) struct Part {
    pub region: Region,
    pub offset: usize,
    pub length: usize,
}

impl Part {
    pub fn within(region: &Region, offset: u64, length: u64) -> Option<Self> {
        (offset.checked_add(length)? <= region.len() as u64).then(|| Self {
            region: region.clone(),
            offset: offset as usize,
            length: length as usize,
        })
    }

    pub fn address(&self) -> u64 {
        self.region.mapping().address + self.offset as u64
    }

    pub fn is_on_gpu(&self) -> bool {
        self.length > 0 && self.region.is_on_gpu()
    }

    /// Splits off at most the first `length` bytes.
    pub fn take(&mut self, length: usize) -> Self {
        let length = length.min(self.length);
        let front = Self {
            length,
            ..self.clone()
        };
        self.offset += length;
        self.length -= length;
        front
    }

    /// Fills the parts in turn, with as much of `bytes` as fits. None is on a GPU.
    pub fn scatter(parts: &[Self], mut bytes: &[u8]) {
        for part in parts {
            let (now, later) = bytes.split_at(part.length.min(bytes.len()));
            let written = part.region.write(part.offset, now);
            debug_assert!(written.is_ok() || now.is_empty());
            bytes = later;
        }
    }

    /// The reverse of [`Self::scatter`].
    pub fn gather(parts: &[Self], mut bytes: &mut [u8]) {
        for part in parts {
            let (now, later) = bytes.split_at_mut(part.length.min(bytes.len()));
            let read = part.region.read(part.offset, now);
            debug_assert!(read.is_ok() || now.is_empty());
            bytes = later;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_forked_child_drops_a_region_whose_lock_was_held() {
        let region = Region::new(1).unwrap();
        let mapping = region.mapping().clone();
        // As a progress thread does while it registers the region.
        let _held = mapping.bells.lock();
        // Forks are counted from the first withheld descriptor at the latest.
        drop(crate::fork::Withheld::new(
            std::fs::File::open("/dev/null").unwrap(),
        ));
        // SAFETY: the child runs only the code under test, and an alarm ends it if that hangs.
        let status = unsafe {
            let child = libc::fork();
            if child == 0 {
                libc::alarm(10);
                drop(region);
                libc::_exit(0);
            }
            let mut status = -1;
            assert_eq!(libc::waitpid(child, &mut status, 0), child);
            status
        };
        assert_eq!(status, 0);
    }
}

//! Memory from a GPU's runtime.

use std::fmt;

use memmap2::{MmapOptions, MmapRaw};

use super::choice::Placement;
use super::device::Gpu;
use super::driver::DmaBuf;
use crate::error::{Doing, Result, error};
use crate::memory::page_size;

/// Page-aligned memory, freed when dropped.
///
/// A NIC may write it at any time, so it is only ever copied in and out. Copies have finished
/// when they return.
pub struct Buffer {
    gpu: Gpu,
    placement: Placement,
    source: Source,
    address: u64,
    len: usize,
}

enum Source {
    Kernel { _pages: MmapRaw },
    Runtime { allocation: u64 },
}

impl Gpu {
    /// Page-aligned memory with no defined contents.
    pub fn allocate(&self, placement: Placement, len: usize) -> Result<Buffer> {
        Buffer::new(self.clone(), placement, len)
    }
}

impl Buffer {
    fn new(gpu: Gpu, placement: Placement, len: usize) -> Result<Self> {
        let step = || format!("allocate {len} bytes of {placement} memory on {gpu}");
        if len == 0 || len > isize::MAX as usize {
            return Err(error!(InvalidArgument, "cannot {}", step()));
        }
        let page = page_size();
        let (start, source) = if placement == Placement::Plain {
            let pages = MmapRaw::from(MmapOptions::new().len(len).map_anon().doing(step())?);
            (pages.as_mut_ptr() as u64, Source::Kernel { _pages: pages })
        } else {
            // Whole pages, because a dma-buf is made of them, and one more to align within.
            let allocation = gpu
                .driver()?
                .allocate(placement, len.next_multiple_of(page) + page);
            let allocation =
                allocation.map_err(|cause| error!(System, "cannot {}: {cause}", step()))?;
            (allocation, Source::Runtime { allocation })
        };
        let address = start.next_multiple_of(page as u64);
        Ok(Self {
            gpu,
            placement,
            source,
            address,
            len,
        })
    }

    /// Of its first byte. The CPU must not touch device memory through it.
    pub fn address(&self) -> u64 {
        self.address
    }

    /// In bytes, and never zero.
    pub fn size(&self) -> usize {
        self.len
    }

    /// What kind of memory it is.
    pub fn placement(&self) -> Placement {
        self.placement
    }

    /// Sets every byte.
    pub fn fill(&self, byte: u8) -> Result<()> {
        let chunk = vec![byte; self.len.min(4 << 20)];
        (0..self.len)
            .step_by(chunk.len())
            .try_for_each(|at| self.write(at, &chunk[..chunk.len().min(self.len - at)]))
    }

    /// Copies bytes in from host memory.
    pub fn write(&self, offset: usize, bytes: &[u8]) -> Result<()> {
        let to = self.locate(offset, bytes.len())?;
        // SAFETY: the range is in bounds, and no slice borrows a buffer.
        unsafe { self.copy(to, bytes.as_ptr() as u64, bytes.len()) }
    }

    /// Copies bytes out to host memory.
    pub fn read(&self, offset: usize, bytes: &mut [u8]) -> Result<()> {
        let from = self.locate(offset, bytes.len())?;
        // SAFETY: as above.
        unsafe { self.copy(bytes.as_mut_ptr() as u64, from, bytes.len()) }
    }

    /// Copies `len` bytes from a buffer of the same [`Gpu`]. The ranges must not overlap.
    pub fn copy_from(
        &self,
        offset: usize,
        source: &Self,
        source_offset: usize,
        len: usize,
    ) -> Result<()> {
        let (to, from) = (
            self.locate(offset, len)?,
            source.locate(source_offset, len)?,
        );
        if !self.gpu.is(&source.gpu) {
            return Err(error!(
                InvalidArgument,
                "cannot copy from {source} to {self}: their GPUs were opened separately"
            ));
        }
        if to.abs_diff(from) < len as u64 {
            return Err(error!(
                InvalidArgument,
                "cannot copy between overlapping parts of {self}"
            ));
        }
        // SAFETY: both ranges are in bounds, this driver's, and apart.
        unsafe { self.copy(to, from, len) }
    }

    /// Fails for all but device memory, and where the runtime or its driver lacks dma-buf.
    pub fn dma_buf(&self) -> Result<DmaBuf> {
        if self.placement != Placement::Device {
            return Err(error!(
                InvalidArgument,
                "only device memory has a dma-buf, not {self}"
            ));
        }
        self.gpu
            .driver()?
            .export(self.address, self.len.next_multiple_of(page_size()))
    }

    unsafe fn copy(&self, to: u64, from: u64, len: usize) -> Result<()> {
        match len {
            0 => Ok(()),
            // SAFETY: the caller vouches for the ranges.
            _ => unsafe { self.gpu.driver()?.copy(to, from, len) },
        }
    }

    fn locate(&self, offset: usize, len: usize) -> Result<u64> {
        match offset.checked_add(len) {
            Some(end) if end <= self.len => Ok(self.address + offset as u64),
            _ => Err(error!(
                InvalidArgument,
                "{len} bytes at offset {offset} lie outside {self}"
            )),
        }
    }
}

impl fmt::Display for Buffer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "{} bytes of {} memory on {}",
            self.len, self.placement, self.gpu
        )
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        if let Source::Runtime { allocation } = self.source
            && let Ok(driver) = self.gpu.driver()
            // SAFETY: it is this buffer's own allocation.
            && let Err(error) = unsafe { driver.free(self.placement, allocation) }
        {
            error.report();
        }
    }
}

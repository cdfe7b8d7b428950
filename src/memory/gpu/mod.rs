//! One buffer interface over CUDA, HIP and Level Zero, each opened at run time.
//!
//! ```no_run
//! use braid::gpu::{Gpu, Placement, Runtime};
//!
//! let buffer = Gpu::open(Runtime::Cuda, 0)?.allocate(Placement::Device, 1 << 20)?;
//! buffer.write(0, b"payload")?;
//! let dma_buf = buffer.dma_buf()?;
//! # Ok::<(), braid::Error>(())
//! ```

#[macro_use]
mod vendor;

mod buffer;
mod choice;
mod cuda;
#[cfg(test)]
mod headers;
mod hip;
mod level_zero;

use std::fmt;
use std::sync::Arc;

pub use buffer::{Buffer, DmaBuf};
pub use choice::{GpuList, Placement, Runtime};

use crate::error::{Result, error};

/// One GPU, as its runtime drives it. Each call has taken effect when it returns.
trait Driver: Send + Sync {
    fn name(&self) -> Result<String>;

    /// Never asked for [`Placement::Plain`]. The address need not be aligned.
    fn allocate(&self, placement: Placement, len: usize) -> Result<u64>;

    /// # Safety
    /// The address is from `allocate` with this placement, and is not used again.
    unsafe fn free(&self, placement: Placement, address: u64) -> Result<()>;

    /// # Safety
    /// Each range is host memory or this driver's, valid for the copy, and they do not overlap.
    unsafe fn copy(&self, to: u64, from: u64, len: usize) -> Result<()>;

    /// Takes whole pages of device memory.
    fn export(&self, address: u64, len: usize) -> Result<DmaBuf>;
}

/// An open GPU. Clones and its buffers share it, and any thread may use it.
#[derive(Clone)]
pub struct Gpu {
    driver: Arc<dyn Driver>,
    description: Arc<str>,
}

impl Gpu {
    /// `index` counts the GPUs that the runtime shows to this process.
    pub fn open(runtime: Runtime, index: u32) -> Result<Self> {
        let driver: Arc<dyn Driver> = match runtime {
            Runtime::Cuda => Arc::new(cuda::Cuda::open(index)?),
            Runtime::Hip => Arc::new(hip::Hip::open(index)?),
            Runtime::LevelZero => Arc::new(level_zero::LevelZero::open(index)?),
        };
        let description = format!("{runtime} GPU {index} ({})", driver.name()?).into();
        Ok(Self {
            driver,
            description,
        })
    }

    /// Page-aligned memory with no defined contents.
    pub fn allocate(&self, placement: Placement, len: usize) -> Result<Buffer> {
        Buffer::new(self.clone(), placement, len)
    }
}

impl fmt::Display for Gpu {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.description)
    }
}

fn check_index(runtime: Runtime, index: u32, count: usize) -> Result<()> {
    if (index as usize) < count {
        return Ok(());
    }
    Err(error!(
        InvalidArgument,
        "there is no GPU {index}: {runtime} sees {count}, numbered from 0"
    ))
}

/// A number that no other allocation in this process has had, if a runtime that the process has
/// already loaded knows the address. Level Zero tells only the context that made an allocation.
pub fn allocation_id(address: u64) -> Option<u64> {
    // Each runtime counts for itself, so the lowest bit says which it was.
    let from_hip = || hip::allocation_id(address).map(|id| id << 1 | 1);
    cuda::allocation_id(address)
        .map(|id| id << 1)
        .or_else(from_hip)
}

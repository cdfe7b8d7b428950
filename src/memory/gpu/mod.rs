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

#[cfg(feature = "full")]
#[macro_use]
mod driver;

mod allocation;
#[cfg(feature = "full")]
mod buffer;
#[cfg(feature = "full")]
mod choice;
#[cfg(feature = "full")]
mod cuda;
#[cfg(test)]
mod declarations;
#[cfg(feature = "full")]
mod device;
#[cfg(test)]
mod headers;
#[cfg(feature = "full")]
mod hip;
#[cfg(feature = "full")]
mod level_zero;

pub use allocation::allocation_id;
#[cfg(feature = "full")]
pub use {
    buffer::Buffer,
    choice::{GpuList, Placement, Runtime},
    device::Gpu,
    driver::DmaBuf,
};

//! An open GPU.

use std::fmt;
use std::sync::Arc;

use super::choice::Runtime;
use super::driver::Driver;
use super::{cuda, hip, level_zero};
use crate::error::Result;

/// An open GPU. Clones and its buffers share it, and any thread may use it.
#[derive(Clone)]
pub struct Gpu {
    pub(super) driver: Arc<dyn Driver>,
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
}

impl fmt::Display for Gpu {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.description)
    }
}

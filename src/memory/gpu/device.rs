//! An open GPU.

use std::fmt;
use std::sync::Arc;

use super::choice::Runtime;
use super::driver::Driver;
use super::{cuda, hip, level_zero};
use crate::error::{Result, error};
use crate::fork::Birth;

/// An open GPU. Clones and its buffers share it, and any thread may use it. A forked child may
/// only drop it and its buffers.
#[derive(Clone)]
pub struct Gpu {
    driver: Arc<dyn Driver>,
    description: Arc<str>,
    /// The fork generation that opened it.
    birth: Birth,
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
            birth: Birth::now(),
        })
    }

    /// A runtime's threads are missing in a forked child, and may have held any of its locks.
    pub(super) fn is_inherited(&self) -> bool {
        self.birth.is_inherited()
    }

    pub(super) fn driver(&self) -> Result<&dyn Driver> {
        if self.is_inherited() {
            return Err(error!(
                InvalidUsage,
                "a forked child cannot use its parent's {self}"
            ));
        }
        Ok(&*self.driver)
    }

    pub(super) fn is(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.driver, &other.driver)
    }
}

impl Drop for Gpu {
    fn drop(&mut self) {
        if self.is_inherited() {
            // Closing the driver would call the runtime.
            std::mem::forget(self.driver.clone());
        }
    }
}

impl fmt::Display for Gpu {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.description)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::memory::gpu::{DmaBuf, Placement};

    struct Untouchable;

    impl Driver for Untouchable {
        fn name(&self) -> Result<String> {
            unreachable!()
        }

        fn allocate(&self, _: Placement, _: usize) -> Result<u64> {
            unreachable!()
        }

        unsafe fn free(&self, _: Placement, _: u64) -> Result<()> {
            unreachable!()
        }

        unsafe fn copy(&self, _: u64, _: u64, _: usize) -> Result<()> {
            unreachable!()
        }

        fn export(&self, _: u64, _: usize) -> Result<DmaBuf> {
            unreachable!()
        }
    }

    #[test]
    fn an_inherited_gpu_never_calls_its_runtime() {
        let gpu = Gpu {
            driver: Arc::new(Untouchable),
            description: "GPU".into(),
            birth: Birth::of_a_parent(),
        };
        let (driver, plain) = (
            Arc::downgrade(&gpu.driver),
            gpu.allocate(Placement::Plain, 1),
        );
        let errors = [
            gpu.allocate(Placement::Device, 1).err(),
            plain.unwrap().fill(0).err(),
        ];
        assert!(
            errors
                .iter()
                .all(|why| why.as_ref().unwrap().to_string().contains("forked"))
        );
        drop(gpu);
        assert!(driver.upgrade().is_some());
    }
}

//! A GPU in software, on which the unmodified `libnccl.so.2` of NVIDIA's wheels runs its own
//! kernels. One library serves as the CUDA runtime, the driver and NVML.
//!
//! | To add | Go to |
//! | --- | --- |
//! | A CUDA or NVML call | The table in [`api`] |
//! | A PTX instruction | `ptx/instructions` |
//!
//! Either is named on stderr when NCCL reaches one that is missing.
#![cfg(target_arch = "x86_64")]

mod api;
mod attach;
mod memory;
mod ptx;
mod streams;

use std::sync::{Mutex, MutexGuard};

/// A fault on the GPU, or in this model of one. No result after it could be trusted.
fn die(error: anyhow::Error) -> ! {
    eprintln!("stand-in GPU: {error:#}");
    // SAFETY: it only ends the process. Exit handlers would wait for the GPU.
    unsafe { libc::_exit(70) }
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().expect("a panic ends the process")
}

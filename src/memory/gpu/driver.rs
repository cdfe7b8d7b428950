//! What the drivers of the three runtimes have in common.

use std::ffi::{CStr, c_char, c_int};
use std::os::fd::{FromRawFd, OwnedFd};

use super::choice::{Placement, Runtime};
use super::vendor::Vendor;
use crate::error::{Result, error};

/// Calls a function of `api`, and has `api.check` turn its status into a result.
macro_rules! call {
    ($api:expr, $function:ident($($argument:expr),*)) => {
        $api.check(stringify!($function), ($api.$function)($($argument),*))
    };
}

/// One GPU, as its runtime drives it. Each call has taken effect when it returns.
pub trait Driver: Send + Sync {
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

/// Device memory in the form that a NIC's driver takes.
#[derive(Debug)]
pub struct DmaBuf {
    /// The dma-buf.
    pub fd: OwnedFd,
    /// The address of the dma-buf's first byte.
    pub base: u64,
    /// Where the buffer starts in it.
    pub offset: u64,
}

/// Takes whichever of `files` the process has loaded, or else the first that loads.
pub fn open_library(runtime: Runtime, files: &[&'static str]) -> Result<Vendor> {
    if let Some(loaded) = Vendor::loaded(files) {
        return Ok(loaded);
    }
    let mut causes = Vec::new();
    for file in files {
        match Vendor::load(file, 0) {
            Ok(vendor) => return Ok(vendor),
            Err(error) => causes.push(
                std::error::Error::source(&error)
                    .unwrap_or(&error)
                    .to_string(),
            ),
        }
    }
    Err(error!(
        System,
        "cannot load {runtime}; install it or add its directory to LD_LIBRARY_PATH ({})",
        causes.join("; ")
    ))
}

pub fn check_index(runtime: Runtime, index: u32, count: usize) -> Result<()> {
    if (index as usize) < count {
        return Ok(());
    }
    Err(error!(
        InvalidArgument,
        "there is no GPU {index}: {runtime} sees {count}, numbered from 0"
    ))
}

/// The text before the first NUL.
pub fn name_in(characters: &[c_char]) -> String {
    let bytes = characters
        .iter()
        .map(|character| character.to_ne_bytes()[0]);
    String::from_utf8_lossy(&bytes.take_while(|&byte| byte != 0).collect::<Vec<_>>()).into_owned()
}

/// # Safety
/// `name` must be null or a C string.
pub unsafe fn failure(function: &str, name: *const c_char, status: u32) -> crate::Error {
    // SAFETY: as the caller promises.
    let name = (!name.is_null()).then(|| unsafe { CStr::from_ptr(name) }.to_string_lossy());
    error!(
        System,
        "{function} failed with {} ({status})",
        name.as_deref().unwrap_or("an unknown error")
    )
}

/// # Safety
/// The descriptor, if it is one, must be open and nobody else's.
pub unsafe fn own(fd: c_int) -> Result<OwnedFd> {
    if fd < 0 {
        return Err(error!(System, "the GPU's driver exported no dma-buf"));
    }
    // SAFETY: as the caller promises.
    Ok(unsafe { OwnedFd::from_raw_fd(fd) })
}

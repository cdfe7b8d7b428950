//! What keeps a comm open.

use std::ffi::c_void;

use braid_abi::Status;

use crate::error::check;
use crate::{Plugin, Result};

pub(crate) type Close = unsafe extern "C" fn(*mut c_void) -> Status;

/// Closes a comm once it and all its regions are gone, which is NCCL's order.
pub(crate) struct Owner {
    pub(crate) plugin: Plugin,
    pub(crate) raw: *mut c_void,
    /// Unlike the pointer, never reused.
    pub(crate) id: u64,
    pub(crate) close: Close,
}

// SAFETY: only regMr and deregMr are reached through a shared owner, and they may run beside the
// data path.
unsafe impl Send for Owner {}
// SAFETY: as above.
unsafe impl Sync for Owner {}

impl Owner {
    pub(crate) fn release(&mut self) -> Result<()> {
        // SAFETY: the comm is open, and this is its last use.
        check("close", unsafe { (self.close)(self.raw) })
    }
}

impl Drop for Owner {
    fn drop(&mut self) {
        let _ = self.release();
    }
}

//! What a plugin gives back for a posted transfer.

use std::ffi::{c_int, c_void};

use crate::ffi::STALE_INT;

/// The most buffers in one grouped receive.
pub const MAX_GROUP: usize = 8;

/// A posted send, receive or flush, tested through its comm. Dropping it abandons it.
#[derive(Debug)]
pub struct Request {
    pub(crate) raw: *mut c_void,
    pub(crate) comm: u64,
    pub(crate) sizes: [c_int; MAX_GROUP],
    pub(crate) count: u8,
    pub(crate) done: bool,
}

// SAFETY: the pointer is used only by the thread that holds the comm.
unsafe impl Send for Request {}

impl Request {
    #[inline]
    pub(crate) fn new(raw: *mut c_void, comm: u64, count: usize) -> Self {
        Self {
            raw,
            comm,
            sizes: [STALE_INT; MAX_GROUP],
            count: count as u8,
            done: false,
        }
    }

    pub fn raw(&self) -> *mut c_void {
        self.raw
    }

    #[inline]
    pub fn is_done(&self) -> bool {
        self.done
    }

    /// Once done, the bytes moved for each buffer, exactly as the plugin reported them.
    #[inline]
    pub fn sizes(&self) -> &[c_int] {
        &self.sizes[..usize::from(self.count)]
    }
}

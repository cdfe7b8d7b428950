//! A dma-buf, for which any file that can be mapped stands in.

use std::ffi::{c_int, c_void};
use std::mem::MaybeUninit;

use super::site::Result;

/// The fabric's own view of the registered pages. It outlives the caller's descriptor, and lies
/// elsewhere than the addresses that requests use.
pub struct DmaBuf {
    start: usize,
    length: usize,
    /// Where the registered bytes begin in the first page.
    lead: usize,
}

impl DmaBuf {
    pub fn attach(fd: c_int, offset: u64, length: usize, iova: u64) -> Result<Self> {
        let mut status = MaybeUninit::<libc::stat>::uninit();
        // SAFETY: the struct is read only once the call has filled it.
        let (size, page) = unsafe {
            if libc::fstat(fd, status.as_mut_ptr()) != 0 {
                return Err(libc::EBADF);
            }
            (
                status.assume_init().st_size as u64,
                libc::sysconf(libc::_SC_PAGESIZE) as u64,
            )
        };
        let is_inside = offset
            .checked_add(length as u64)
            .is_some_and(|end| end <= size);
        if length == 0 || !is_inside || offset % page != iova % page {
            return Err(libc::EINVAL);
        }
        let lead = (offset % page) as usize;
        let length = lead + length;
        // SAFETY: a new mapping, at a place of the kernel's choosing.
        let start = unsafe {
            libc::mmap(
                std::ptr::null_mut(),
                length,
                libc::PROT_READ | libc::PROT_WRITE,
                libc::MAP_SHARED,
                fd,
                (offset - lead as u64) as libc::off_t,
            )
        };
        if start == libc::MAP_FAILED {
            return Err(libc::EINVAL);
        }
        Ok(Self {
            start: start as usize,
            length,
            lead,
        })
    }

    pub fn address(&self) -> u64 {
        (self.start + self.lead) as u64
    }
}

impl Drop for DmaBuf {
    fn drop(&mut self) {
        // SAFETY: the mapping is ours, and no request reaches it any more.
        unsafe { libc::munmap(self.start as *mut c_void, self.length) };
    }
}

//! Checked access to a process's registered memory.

use braid_soft_fabric::PEER_MEMORY;
use braid_soft_fabric::shared::{MAX_OBJECTS, MrSlot, Process};
use braid_verbs::sys::*;
use std::ffi::{c_int, c_void};
use std::fs::File;
use std::io::Error;
use std::os::fd::AsRawFd;

use super::site::{Result, Site};

/// Where `range` lies in the address space of `owner`, if its key grants `rights` to it in `pd`.
pub fn resolve(owner: &Process, pd: u32, range: ibv_sge, rights: u32) -> Option<u64> {
    let slot = &owner.mrs[range.lkey as usize % MAX_OBJECTS];
    if range.lkey == 0
        || slot.lkey.get() != range.lkey
        || slot.pd.get() != pd
        || slot.access.get() & rights != rights
    {
        return None;
    }
    let offset = range.addr.checked_sub(slot.iova.get())?;
    (offset.checked_add(range.length.into())? <= slot.length.get())
        .then(|| slot.address.get() + offset)
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Towards {
    Responder,
    Requester,
}

impl Site {
    /// Where the bytes are that are registered by this address.
    pub fn locate(&self, address: usize) -> u64 {
        let is_claimed = self.shared.has_peer_memory.get() != 0 && PEER_MEMORY.contains(&address);
        (address + if is_claimed { PEER_MEMORY.len() } else { 0 }) as u64
    }

    /// Checks a registration, and faults its pages in as pinning them would.
    pub fn check_registration(&self, address: u64, length: u64, access: u32) -> Result<()> {
        let writable = access & IBV_ACCESS_LOCAL_WRITE != 0;
        if access & (IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_ATOMIC) != 0 && !writable {
            return self.refuse(
                libc::EINVAL,
                "ibv_reg_mr: remote write and atomic access need local write",
            );
        }
        let known = IBV_ACCESS_LOCAL_WRITE
            | IBV_ACCESS_REMOTE_WRITE
            | IBV_ACCESS_REMOTE_READ
            | IBV_ACCESS_REMOTE_ATOMIC;
        if access & !(known | IBV_ACCESS_OPTIONAL_RANGE) != 0 {
            return Err(libc::EOPNOTSUPP);
        }
        let end = address
            .checked_add(length)
            .filter(|_| length != 0)
            .ok_or(libc::EINVAL)?;
        // SAFETY: none of these calls changes the contents of memory, and each checks its range.
        let usable = unsafe {
            let start = address & !(libc::sysconf(libc::_SC_PAGESIZE) as u64 - 1);
            let (pages, size) = (start as *mut c_void, (end - start) as usize);
            let populate = if writable {
                libc::MADV_POPULATE_WRITE
            } else {
                libc::MADV_POPULATE_READ
            };
            let is_supported = || libc::madvise(pages, 0, populate) == 0;
            libc::madvise(pages, size, populate) == 0
                || (!is_supported() && libc::msync(pages, size, libc::MS_ASYNC) == 0)
        };
        if usable { Ok(()) } else { Err(libc::EFAULT) }
    }

    /// Like [`resolve`], and keeps the registration alive until the next claim or the delivery's end.
    pub(super) fn claim(
        &self,
        owner: &Process,
        pd: u32,
        range: ibv_sge,
        rights: u32,
    ) -> Option<u64> {
        self.me.touching_mr.set(range.lkey);
        resolve(owner, pd, range, rights)
    }

    pub(super) fn claim_by_rkey(
        &self,
        owner: &Process,
        pd: u32,
        range: ibv_sge,
        rights: u32,
    ) -> Option<u64> {
        self.claim(
            owner,
            pd,
            ibv_sge {
                lkey: range.lkey ^ MrSlot::REMOTE,
                ..range
            },
            rights,
        )
    }

    /// Copies between `local`, in this process, and `remote`, in the responder's.
    ///
    /// # Safety
    /// `local` must be valid for the copy, and so must `remote` if the responder is this process.
    pub(super) unsafe fn copy(
        &self,
        local: u64,
        responder: &Process,
        remote: u64,
        length: usize,
        towards: Towards,
    ) -> Result<()> {
        if self.is_me(responder) {
            let (from, to) = if towards == Towards::Responder {
                (local, remote)
            } else {
                (remote, local)
            };
            // SAFETY: the caller vouches for both ranges.
            unsafe { std::ptr::copy(from as *const u8, to as *mut u8, length) };
            return Ok(());
        }
        let [local, remote] = [local, remote].map(|base| libc::iovec {
            iov_base: base as *mut c_void,
            iov_len: length,
        });
        let pid = responder.pid.get() as c_int;
        // SAFETY: the caller vouches for the local range, and the kernel checks the remote one.
        let copied = unsafe {
            match towards {
                Towards::Responder => libc::process_vm_writev(pid, &local, 1, &remote, 1, 0),
                Towards::Requester => libc::process_vm_readv(pid, &local, 1, &remote, 1, 0),
            }
        };
        let copied = match copied < 0 && Error::last_os_error().raw_os_error() == Some(libc::ENOSYS)
        {
            // SAFETY: as above.
            true => unsafe { copy_emulated(pid, local, remote, towards) },
            false => copied,
        };
        if copied == length as isize {
            return Ok(());
        }
        let error = Error::last_os_error();
        match error.raw_os_error().filter(|_| copied < 0).unwrap_or(libc::EFAULT) {
            libc::ESRCH => Err(libc::ESRCH),
            libc::EFAULT => self.refuse(libc::EFAULT, format_args!("registered memory has been unmapped, here or in process {pid}")),
            errno => self.refuse(errno, format_args!("cannot reach the memory of process {pid} ({error}); the fabric needs process_vm_writev")),
        }
    }
}

/// qemu-user has no `process_vm_writev`, but its guests' addresses are the host's.
///
/// # Safety
/// `local` must be valid for the copy.
#[cold]
unsafe fn copy_emulated(
    pid: c_int,
    local: libc::iovec,
    remote: libc::iovec,
    towards: Towards,
) -> isize {
    let Ok(memory) = File::options()
        .read(true)
        .write(true)
        .open(format!("/proc/{pid}/mem"))
    else {
        // SAFETY: it is this thread's own.
        unsafe { *libc::__errno_location() = libc::ESRCH };
        return -1;
    };
    let (fd, at) = (memory.as_raw_fd(), remote.iov_base as libc::off_t);
    // SAFETY: the caller's promise.
    unsafe {
        match towards {
            Towards::Responder => libc::pwritev(fd, &local, 1, at),
            Towards::Requester => libc::preadv(fd, &local, 1, at),
        }
    }
}

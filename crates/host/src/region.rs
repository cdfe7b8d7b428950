//! Registered memory.

use std::ffi::{c_int, c_void};
use std::marker::PhantomData;
use std::ops::{Range, RangeBounds};
use std::os::fd::{AsRawFd, OwnedFd};
use std::sync::Arc;

use braid_abi::memory;

use crate::backing::page_size;
use crate::error::check;
use crate::owner::Owner;
use crate::table::on_table;
use crate::{Buffer, Error, Result};

/// Registers memory with a comm, from any thread.
#[derive(Clone)]
pub struct Registrar(pub(crate) Arc<Owner>);

/// How memory is presented to the plugin.
#[derive(Debug)]
pub enum Registration {
    Host,
    /// By its address alone, for a peer-memory module.
    Gpu,
    /// `offset` is where the buffer starts in the dma-buf. As in NCCL, the descriptor is closed as
    /// soon as the call returns.
    DmaBuf {
        fd: OwnedFd,
        offset: u64,
    },
}

impl Registrar {
    /// As host memory, unless the buffer is from [`Buffer::dma_buf`].
    pub fn register(&self, buffer: &Buffer, range: impl RangeBounds<usize>) -> Result<Region> {
        let how = buffer
            .file()
            .map_or(Registration::Host, |file| Registration::DmaBuf {
                fd: file.try_clone().expect("a free descriptor").into(),
                offset: 0,
            });
        self.register_as(buffer, range, how)
    }

    pub fn register_as(
        &self,
        buffer: &Buffer,
        range: impl RangeBounds<usize>,
        how: Registration,
    ) -> Result<Region> {
        let range = buffer.resolve(range);
        let (comm, table) = (self.0.raw, self.0.plugin.table);
        let (data, len) = (
            buffer.as_ptr().wrapping_add(range.start).cast(),
            range.len(),
        );
        // Null, as in the proxy: NCCL's socket transport writes no handle.
        let mut mhandle = std::ptr::null_mut();
        let kind = match how {
            Registration::Host => memory::HOST,
            _ => memory::GPU,
        };
        if let Registration::DmaBuf { fd, offset } = how {
            let call = "regMrDmaBuf";
            let register =
                on_table!(table, table => table.reg_mr_dma_buf).ok_or(Error::Missing(call))?;
            // NCCL's own transport takes the offset as that of the page which holds `data`.
            let offset = (offset + range.start as u64) & !(page_size() as u64 - 1);
            // SAFETY: the comm is open, and the region keeps the buffer until it is deregistered.
            check(call, unsafe {
                register(comm, data, len, kind, offset, fd.as_raw_fd(), &mut mhandle)
            })?;
        } else {
            // SAFETY: as above.
            let status = unsafe {
                on_table!(table, table => (table.reg_mr)(comm, data, len, kind, &mut mhandle))
            };
            check("regMr", status)?;
        }
        Ok(Region {
            mhandle,
            comm: self.0.id,
            owner: Some(self.0.clone()),
            buffer: buffer.clone(),
            range,
        })
    }
}

/// A registered part of a buffer. Deregistered when dropped.
pub struct Region {
    mhandle: *mut c_void,
    comm: u64,
    owner: Option<Arc<Owner>>,
    buffer: Buffer,
    range: Range<usize>,
}

// SAFETY: the handle is only copied, until the one `deregMr`, which any thread may call.
unsafe impl Send for Region {}
// SAFETY: as above.
unsafe impl Sync for Region {}

/// The bytes of one message, within a region.
#[derive(Clone, Copy, Debug)]
pub struct Span<'a> {
    pub(crate) data: *mut c_void,
    pub(crate) len: c_int,
    pub(crate) mhandle: *mut c_void,
    pub(crate) comm: u64,
    region: PhantomData<&'a Region>,
}

impl Region {
    pub fn buffer(&self) -> &Buffer {
        &self.buffer
    }

    /// The mhandle.
    pub fn raw(&self) -> *mut c_void {
        self.mhandle
    }

    /// Offsets count from the start of the buffer. Panics outside the registered part.
    #[inline]
    pub fn span(&self, range: impl RangeBounds<usize>) -> Span<'_> {
        let range = crate::buffer::within(range, self.range.clone());
        Span {
            data: self.buffer.as_ptr().wrapping_add(range.start).cast(),
            len: range.len().try_into().expect("a message is under 2 GiB"),
            mhandle: self.mhandle,
            comm: self.comm,
            region: PhantomData,
        }
    }

    pub fn deregister(mut self) -> Result<()> {
        self.release()
    }

    /// Gives up ownership: the memory stays registered, and is never freed.
    pub fn into_raw(mut self) -> *mut c_void {
        self.owner = None;
        std::mem::forget(self.buffer.clone());
        self.mhandle
    }

    fn release(&mut self) -> Result<()> {
        let Some(owner) = self.owner.take() else {
            return Ok(());
        };
        // SAFETY: the comm that made the handle is open, and this is the handle's last use.
        let status = unsafe {
            on_table!(owner.plugin.table, table => (table.dereg_mr)(owner.raw, self.mhandle))
        };
        check("deregMr", status)
    }
}

impl Drop for Region {
    fn drop(&mut self) {
        let _ = self.release();
    }
}

//! Protection domains and memory regions.

use std::ffi::c_void;
use std::io;
use std::os::fd::RawFd;
use std::ptr::NonNull;
use std::sync::Arc;

use crate::context::Context;
use crate::library::{created, provided};
use crate::mlx5;
use crate::sys::*;

/// The PCI function through which a NIC reaches a dma-buf.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Route {
    Own,
    DataDirect,
}

/// A protection domain.
pub struct Domain {
    pub(crate) context: Arc<Context>,
    pub(crate) raw: NonNull<ibv_pd>,
}

// SAFETY: libibverbs is thread-safe.
unsafe impl Send for Domain {}
// SAFETY: as above.
unsafe impl Sync for Domain {}

impl Domain {
    pub fn new(context: &Arc<Context>) -> io::Result<Arc<Self>> {
        // SAFETY: the context is open.
        let raw = created(unsafe { (context.library.ibv_alloc_pd)(context.raw.as_ptr()) })?;
        Ok(Arc::new(Self {
            context: context.clone(),
            raw,
        }))
    }

    /// The function may exist although the driver refuses it, so it is tried on no descriptor.
    pub fn supports_dma_buf(self: &Arc<Self>, route: Route) -> bool {
        // SAFETY: there is no memory behind descriptor -1.
        let refusal = unsafe { Region::of_dma_buf(self, route, -1, 0, 0, 0, 0) }.err();
        !matches!(
            refusal.and_then(|cause| cause.raw_os_error()),
            Some(libc::EOPNOTSUPP | libc::EPROTONOSUPPORT | libc::ENOSYS)
        )
    }

    pub fn context(&self) -> &Arc<Context> {
        &self.context
    }
}

impl Drop for Domain {
    fn drop(&mut self) {
        // SAFETY: its regions and queue pairs hold the domain, so none is left.
        unsafe { (self.context.library.ibv_dealloc_pd)(self.raw.as_ptr()) };
    }
}

/// Registered memory.
pub struct Region {
    domain: Arc<Domain>,
    raw: NonNull<ibv_mr>,
    keys: [u32; 2],
    is_released: bool,
}

// SAFETY: libibverbs is thread-safe.
unsafe impl Send for Region {}
// SAFETY: as above.
unsafe impl Sync for Region {}

impl Region {
    /// `access` holds `IBV_ACCESS_*` bits; optional ones are dropped where the library is too old.
    ///
    /// # Safety
    /// The NIC may use the range as `access` allows until the region has been deregistered.
    pub unsafe fn new(
        domain: &Arc<Domain>,
        address: u64,
        length: usize,
        access: u32,
    ) -> io::Result<Self> {
        let library = domain.context.library;
        let (pd, start) = (domain.raw.as_ptr(), address as *mut c_void);
        let required = access & !IBV_ACCESS_OPTIONAL_RANGE;
        // SAFETY: the domain is live, and the caller answers for the range.
        let raw = created(unsafe {
            match library.ibv_reg_mr_iova2 {
                Some(register) if access != required => {
                    register(pd, start, length, address, access)
                }
                _ => (library.ibv_reg_mr)(pd, start, length, required as i32),
            }
        })?;
        Ok(Self::own(domain, raw))
    }

    /// Registers `length` bytes from `offset` of a dma-buf, which requests then name from `address`
    /// on. The descriptor may be closed afterwards.
    ///
    /// # Safety
    /// As for [`Self::new`].
    pub unsafe fn of_dma_buf(
        domain: &Arc<Domain>,
        route: Route,
        fd: RawFd,
        offset: u64,
        address: u64,
        length: usize,
        access: u32,
    ) -> io::Result<Self> {
        let (pd, access) = (domain.raw.as_ptr(), access as i32);
        // SAFETY: the domain is live, and the caller answers for the memory.
        let raw = created(unsafe {
            match route {
                Route::Own => {
                    let register = provided(domain.context.library.ibv_reg_dmabuf_mr)?;
                    register(pd, offset, length, address, fd, access)
                }
                Route::DataDirect => {
                    let register = provided(mlx5::library())?.mlx5dv_reg_dmabuf_mr;
                    register(
                        pd,
                        offset,
                        length,
                        address,
                        fd,
                        access,
                        mlx5::ACCESS_DATA_DIRECT,
                    )
                }
            }
        })?;
        Ok(Self::own(domain, raw))
    }

    fn own(domain: &Arc<Domain>, raw: NonNull<ibv_mr>) -> Self {
        // SAFETY: it has just been registered.
        let ibv_mr { lkey, rkey, .. } = *unsafe { raw.as_ref() };
        Self {
            domain: domain.clone(),
            raw,
            keys: [lkey, rkey],
            is_released: false,
        }
    }

    #[inline]
    pub fn local_key(&self) -> u32 {
        self.keys[0]
    }

    #[inline]
    pub fn remote_key(&self) -> u32 {
        self.keys[1]
    }

    /// After an error the NIC may still use the range, and the region is leaked.
    pub fn deregister(&mut self) -> io::Result<()> {
        if std::mem::replace(&mut self.is_released, true) {
            return Ok(());
        }
        let context = &self.domain.context;
        // SAFETY: the region is registered, and this is its only owner.
        let code = unsafe { (context.library.ibv_dereg_mr)(self.raw.as_ptr()) };
        (context.check_release(code)).inspect_err(|_| std::mem::forget(self.domain.clone()))
    }
}

/// For a region whose keys nobody was given. Any other is ended by `deregister`.
impl Drop for Region {
    fn drop(&mut self) {
        let _ = self.deregister();
    }
}

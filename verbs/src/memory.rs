//! Protection domains and memory regions.

use std::ffi::c_void;
use std::io;
use std::ptr::NonNull;
use std::sync::Arc;

use crate::Context;
use crate::library::created;
use crate::sys::*;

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
}

// SAFETY: libibverbs is thread-safe.
unsafe impl Send for Region {}
// SAFETY: as above.
unsafe impl Sync for Region {}

impl Region {
    /// `access` holds `IBV_ACCESS_*` bits; optional ones are dropped where the library is too old.
    ///
    /// # Safety
    /// The NIC may use the range as `access` allows until the region is dropped.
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
        Ok(Self {
            domain: domain.clone(),
            raw,
        })
    }

    pub fn local_key(&self) -> u32 {
        // SAFETY: the region is registered.
        unsafe { self.raw.as_ref().lkey }
    }

    pub fn remote_key(&self) -> u32 {
        // SAFETY: the region is registered.
        unsafe { self.raw.as_ref().rkey }
    }
}

impl Drop for Region {
    fn drop(&mut self) {
        // SAFETY: the region is registered, and this is its only owner.
        unsafe { (self.domain.context.library.ibv_dereg_mr)(self.raw.as_ptr()) };
    }
}

//! Data Direct, a second PCI function through which a ConnectX-8 reaches its GPU. libmlx5 offers it.

use std::ffi::{CStr, c_char, c_int};

use once_cell::race::OnceBox;

use crate::context::Context;
use crate::library::functions;
use crate::sys::*;

const FILE: &str = "libmlx5.so.1";

pub(crate) const ACCESS_DATA_DIRECT: c_int = 1;

functions! {
    required {
        mlx5dv_is_supported(*mut ibv_device) -> bool;
        mlx5dv_get_data_direct_sysfs_path(*mut ibv_context, *mut c_char, usize) -> c_int;
        mlx5dv_reg_dmabuf_mr(*mut ibv_pd, u64, usize, u64, c_int, c_int, c_int) -> *mut ibv_mr;
    }
    optional {}
}

/// `None` if it is absent, or older than Data Direct.
pub(crate) fn library() -> Option<&'static Library> {
    static LIBRARY: OnceBox<Option<Library>> = OnceBox::new();
    LIBRARY
        .get_or_init(|| Box::new(Library::open().ok()))
        .as_ref()
}

impl Context {
    /// The sysfs directory of the device's Data Direct function, if it has one.
    pub fn data_direct_path(&self) -> Option<String> {
        let (library, mut path) = (library()?, [0u8; libc::PATH_MAX as usize]);
        let query = library.mlx5dv_get_data_direct_sysfs_path;
        // SAFETY: the context is open and is mlx5's, and the buffer has that size.
        let is_found = unsafe {
            (library.mlx5dv_is_supported)(self.fields().device)
                && query(self.raw.as_ptr(), path.as_mut_ptr().cast(), path.len()) == 0
        };
        let path = CStr::from_bytes_until_nul(&path)
            .ok()
            .filter(|_| is_found)?;
        Some(format!("/sys{}", path.to_str().ok()?))
    }
}

//! Values as they cross to and from C.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::mem::{ManuallyDrop, MaybeUninit};
use std::path::Path;

use libloading::os::unix::{Library, RTLD_LOCAL, RTLD_NOW};

use crate::{Error, Result};

/// What a pointer output holds before the call. It is not 1, which is a hint to newer tables.
pub(crate) const STALE: *mut c_void = std::ptr::without_provenance_mut(0x5a5a_5a58);
/// What an integer output holds before the call.
pub(crate) const STALE_INT: c_int = -0x5a5a_5a5a;

/// # Safety
/// Any bytes must be a valid `T`.
pub(crate) unsafe fn garbage<T>() -> T {
    let mut value = MaybeUninit::<T>::uninit();
    // SAFETY: every byte is written, and the caller allows any.
    unsafe {
        value.as_mut_ptr().write_bytes(0xa5, 1);
        value.assume_init()
    }
}

/// Opens a library as NCCL does, for good.
///
/// # Safety
/// Its code runs in this process.
pub(crate) unsafe fn open(path: &Path) -> Result<ManuallyDrop<Library>> {
    // SAFETY: the caller vouches for the library.
    let library = unsafe { Library::open(Some(path), RTLD_NOW | RTLD_LOCAL) };
    library.map(ManuallyDrop::new).map_err(|error| {
        let cause = std::error::Error::source(&error).unwrap_or(&error);
        Error::Load(cause.to_string())
    })
}

/// # Safety
/// `T` must be a pointer of the symbol's type, and the library is never closed.
pub(crate) unsafe fn symbol<T: Copy>(library: &Library, name: &str) -> Option<T> {
    // SAFETY: the caller names the type.
    unsafe { library.get::<T>(name) }.ok().map(|symbol| *symbol)
}

/// # Safety
/// `string` must be null or a C string.
pub(crate) unsafe fn text(string: *const c_char) -> Option<String> {
    if string.is_null() {
        return None;
    }
    // SAFETY: as the caller promises.
    let string = unsafe { CStr::from_ptr(string) };
    Some(string.to_string_lossy().into_owned())
}

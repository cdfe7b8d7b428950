//! Declaring and opening a vendor's library.

use std::ffi::{CStr, c_char, c_int};
use std::os::fd::{FromRawFd, OwnedFd};

use libloading::os::unix::{Library, RTLD_LOCAL, RTLD_NOW};

use super::Runtime;
use crate::error::{Result, error};

/// Declares part of a C interface under the header's own names, as a struct `Api` of functions.
/// Tests get the same declarations as C that compiles only if the header agrees.
macro_rules! vendor_api {
    (
        types { $($alias:ident = $meaning:ty;)* }
        structs { $($record:ident { $($field:ident: $field_type:ty,)* })* }
        constants { $($constant:ident: $constant_type:ty = $value:expr;)* }
        functions { $($function:ident($($argument:ty),*) -> $result:ty;)* }
    ) => {
        $(pub type $alias = $meaning;)*
        $(#[repr(C)] pub struct $record { $(pub $field: $field_type,)* })*
        $(pub const $constant: $constant_type = $value;)*

        pub struct Api {
            $(pub $function: unsafe extern "C" fn($($argument),*) -> $result,)*
        }

        impl Api {
            pub fn find(library: &$crate::memory::gpu::vendor::Vendor) -> $crate::error::Result<Self> {
                // SAFETY: each function has the type that its header gives it.
                unsafe { Ok(Self { $($function: library.function(stringify!($function))?,)* }) }
            }
        }

        #[cfg(test)]
        pub fn declarations() -> $crate::memory::gpu::headers::Declarations {
            let mut c = $crate::memory::gpu::headers::Declarations::default();
            $(c.size(stringify!($alias), size_of::<$alias>());)*
            $(
                c.size(stringify!($record), size_of::<$record>());
                $(c.field(stringify!($record), stringify!($field), std::mem::offset_of!($record, $field), size_of::<$field_type>());)*
            )*
            $(c.constant(stringify!($constant), $constant.into());)*
            $(c.function(stringify!($function), &[$(stringify!($argument)),*], stringify!($result));)*
            c
        }
    };
}

/// Calls a function of `api`, and has `api.check` turn its status into a result.
macro_rules! call {
    ($api:expr, $function:ident($($argument:expr),*)) => {
        $api.check(stringify!($function), ($api.$function)($($argument),*))
    };
}

/// A runtime's library. It is never unloaded, because runtimes leave threads behind.
pub struct Vendor {
    library: Library,
    file: &'static str,
}

impl Vendor {
    /// Takes whichever of `files` the process has loaded, or else the first that loads.
    pub fn open(runtime: Runtime, files: &[&'static str]) -> Result<Self> {
        if let Some(loaded) = Self::loaded(files) {
            return Ok(loaded);
        }
        let mut causes = Vec::new();
        for file in files {
            match Self::load(file, 0) {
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

    pub fn loaded(files: &[&'static str]) -> Option<Self> {
        files
            .iter()
            .find_map(|file| Self::load(file, libc::RTLD_NOLOAD).ok())
    }

    fn load(file: &'static str, flags: c_int) -> std::result::Result<Self, libloading::Error> {
        // SAFETY: a library of this name is the vendor's runtime.
        let library = unsafe {
            Library::open(
                Some(file),
                RTLD_NOW | RTLD_LOCAL | libc::RTLD_NODELETE | flags,
            )
        }?;
        Ok(Self { library, file })
    }

    /// Looks in the library and in those that it depends on.
    ///
    /// # Safety
    /// `T` must be a pointer to a function of the symbol's type.
    pub unsafe fn function<T: Copy>(&self, name: &str) -> Result<T> {
        // SAFETY: the caller names the type, and the code stays mapped.
        let symbol = unsafe { self.library.get::<T>(name) };
        symbol
            .map(|symbol| *symbol)
            .map_err(|_| error!(System, "{} is too old: it lacks {name}", self.file))
    }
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

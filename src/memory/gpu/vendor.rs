//! Declaring and opening a vendor's library.

use std::ffi::c_int;

use libloading::os::unix::{Library, RTLD_LOCAL, RTLD_NOW};

use crate::error::{Result, error};

pub const CUDA_FILES: [&str; 1] = ["libcuda.so.1"];
pub const HIP_FILES: [&str; 4] = [
    "libamdhip64.so.7",
    "libamdhip64.so.6",
    "libamdhip64.so.5",
    "libamdhip64.so",
];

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
        pub fn declarations() -> $crate::memory::gpu::declarations::Declarations {
            let mut c = $crate::memory::gpu::declarations::Declarations::default();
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

/// A runtime's library. It is never unloaded, because runtimes leave threads behind.
pub struct Vendor {
    library: Library,
    file: &'static str,
}

impl Vendor {
    /// Whichever of `files` the process has already loaded.
    pub fn loaded(files: &[&'static str]) -> Option<Self> {
        files
            .iter()
            .find_map(|file| Self::load(file, libc::RTLD_NOLOAD).ok())
    }

    pub fn load(file: &'static str, flags: c_int) -> std::result::Result<Self, libloading::Error> {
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

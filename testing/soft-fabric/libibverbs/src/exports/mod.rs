//! The C surface. Every function trusts its pointers exactly as libibverbs does: objects are
//! ones that it made and has not destroyed, and the rest are valid for the call.

mod device;
mod events;
mod mlx5;
mod names;
mod objects;
mod ops;

use std::ffi::c_int;

use crate::nic::Result;

/// Gives functions their C names by way of a jump. `no_mangle` would have rustc list them in its
/// own version script, which has no versions; this leaves them to `versions.map`.
macro_rules! export {
    ($($name:ident),* $(,)?) => {
        $(std::arch::global_asm!(
            ".pushsection .text",
            ".p2align 2",
            concat!(".globl ", stringify!($name)),
            concat!(".type ", stringify!($name), ", %function"),
            concat!(stringify!($name), ":"),
            concat!($crate::exports::jump!(), " {}"),
            ".popsection",
            sym $name,
        );)*
    };
}
use export;

#[cfg(target_arch = "x86_64")]
macro_rules! jump {
    () => {
        "jmp"
    };
}
#[cfg(not(target_arch = "x86_64"))]
macro_rules! jump {
    () => {
        "b"
    };
}
use jump;

fn set_errno(errno: c_int) {
    // SAFETY: the thread's own errno.
    unsafe { *libc::__errno_location() = errno };
}

/// For calls that return 0 or an errno.
fn errno_of(result: Result<()>) -> c_int {
    result
        .inspect_err(|&errno| set_errno(errno))
        .err()
        .unwrap_or(0)
}

/// For calls that return 0, or -1 and set errno.
fn status_of(result: Result<()>) -> c_int {
    if errno_of(result) == 0 { 0 } else { -1 }
}

/// Allocates an object that the application will hold, and has `make` fill it in, given its
/// address. Returns null and sets errno if that fails.
fn create<T: Default>(make: impl FnOnce(&mut T, usize) -> Result<()>) -> *mut T {
    let object = Box::into_raw(Box::<T>::default());
    // SAFETY: the allocation is new, and is freed only if nobody was told of it.
    unsafe {
        let Err(errno) = make(&mut *object, object as usize) else {
            return object;
        };
        drop(Box::from_raw(object));
        set_errno(errno);
    }
    std::ptr::null_mut()
}

/// Frees an object from [`create`] if the NIC let go of it.
unsafe fn destroy<T>(object: *mut T, result: Result<()>) -> c_int {
    if result.is_ok() {
        // SAFETY: the caller's object came from `create`.
        drop(unsafe { Box::from_raw(object) });
    }
    errno_of(result)
}

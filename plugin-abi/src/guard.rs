//! Every entry point goes through [`guard`], so no panic or unlogged error reaches the host.

use std::any::Any;
use std::panic::{AssertUnwindSafe, catch_unwind};

use braid::{Error, ErrorKind, Result};
use braid_abi::Status;

#[inline]
pub fn guard(call: impl FnOnce() -> Result<()>) -> Status {
    match catch_unwind(AssertUnwindSafe(call)) {
        Ok(Ok(())) => Status::SUCCESS,
        Ok(Err(error)) => failure(error),
        Err(panic) => failure(from_panic(panic)),
    }
}

#[cold]
fn failure(error: Error) -> Status {
    error.report();
    match error.kind() {
        ErrorKind::System => Status::SYSTEM_ERROR,
        ErrorKind::InvalidArgument => Status::INVALID_ARGUMENT,
        ErrorKind::InvalidUsage => Status::INVALID_USAGE,
        ErrorKind::Remote => Status::REMOTE_ERROR,
        _ => Status::INTERNAL_ERROR,
    }
}

#[cold]
fn from_panic(panic: Box<dyn Any + Send>) -> Error {
    let text = panic
        .downcast_ref::<String>()
        .map(String::as_str)
        .or(panic.downcast_ref::<&str>().copied());
    Error::new(
        ErrorKind::Internal,
        format_args!(
            "internal error, please report it: {}",
            text.unwrap_or("a panic")
        ),
    )
}

#[cold]
pub fn invalid(what: impl std::fmt::Display) -> Error {
    Error::new(ErrorKind::InvalidArgument, what)
}

/// Writes `initial` to one of the host's outputs, which arrive holding anything.
///
/// # Safety
/// `pointer` is null, or valid to write for the rest of the call.
#[inline]
pub unsafe fn output<'a, T>(pointer: *mut T, initial: T) -> Result<&'a mut T> {
    if pointer.is_null() {
        return Err(invalid("a pointer for a result is null"));
    }
    // SAFETY: the caller's promise.
    unsafe {
        pointer.write(initial);
        Ok(&mut *pointer)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_panic_becomes_an_internal_error() {
        assert_eq!(guard(|| panic!("on purpose")), Status::INTERNAL_ERROR);
        assert_eq!(
            guard(|| Err(invalid("on purpose"))),
            Status::INVALID_ARGUMENT
        );
    }
}

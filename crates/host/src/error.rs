//! Result codes and breaches of the contract, as typed errors.

use std::ffi::{c_int, c_void};
use std::fmt;
use std::time::Duration;

use braid_abi::Status;

pub type Result<T> = std::result::Result<T, Error>;

/// A result code other than success.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Code {
    System,
    Internal,
    InvalidArgument,
    InvalidUsage,
    Remote,
    Other(c_int),
}

impl Code {
    /// `None` for success.
    pub fn of(status: Status) -> Option<Self> {
        Some(match status {
            Status::SUCCESS => return None,
            Status::SYSTEM_ERROR => Self::System,
            Status::INTERNAL_ERROR => Self::Internal,
            Status::INVALID_ARGUMENT => Self::InvalidArgument,
            Status::INVALID_USAGE => Self::InvalidUsage,
            Status::REMOTE_ERROR => Self::Remote,
            Status(other) => Self::Other(other),
        })
    }
}

impl fmt::Display for Code {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::System => f.write_str("system error (2)"),
            Self::Internal => f.write_str("internal error (3)"),
            Self::InvalidArgument => f.write_str("invalid argument (4)"),
            Self::InvalidUsage => f.write_str("invalid usage (5)"),
            Self::Remote => f.write_str("remote error (6)"),
            Self::Other(code) => write!(f, "result code {code}"),
        }
    }
}

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum Error {
    #[error("cannot load the plugin: {0}")]
    Load(String),
    #[error("{call} failed: {code}")]
    Call { call: &'static str, code: Code },
    #[error("{call} succeeded but left {output} unwritten")]
    Contract {
        call: &'static str,
        output: &'static str,
    },
    #[error("the plugin does not export {0}")]
    Missing(&'static str),
    #[error("{what} did not finish within {after:?}")]
    Timeout { what: &'static str, after: Duration },
}

impl Error {
    /// The plugin's result code, if that is what went wrong.
    pub fn code(&self) -> Option<Code> {
        match self {
            Self::Call { code, .. } => Some(*code),
            _ => None,
        }
    }
}

#[inline]
pub(crate) fn check(call: &'static str, status: Status) -> Result<()> {
    if status == Status::SUCCESS {
        Ok(())
    } else {
        Err(failure(call, status))
    }
}

#[cold]
fn failure(call: &'static str, status: Status) -> Error {
    let code = Code::of(status).unwrap_or(Code::Other(0));
    Error::Call { call, code }
}

/// Reads a pointer output, where null means "not yet".
#[inline]
pub(crate) fn written(
    call: &'static str,
    output: &'static str,
    pointer: *mut c_void,
) -> Result<Option<*mut c_void>> {
    if pointer == crate::ffi::STALE {
        return Err(Error::Contract { call, output });
    }
    Ok((!pointer.is_null()).then_some(pointer))
}

/// Reads an integer output.
#[inline]
pub(crate) fn written_int(call: &'static str, output: &'static str, value: c_int) -> Result<c_int> {
    if value == crate::ffi::STALE_INT {
        return Err(Error::Contract { call, output });
    }
    Ok(value)
}

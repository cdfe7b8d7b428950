//! The C types that a net plugin and its host share. There is no behaviour here.

use std::ffi::{c_char, c_int, c_ulong};

pub mod inspect;
pub mod slots;
pub mod v10;
pub mod v11;
pub mod v12;
pub mod v6;
pub mod v7;
pub mod v8;
pub mod v9;

/// The size of the handle that `listen` fills and `connect` reads.
pub const HANDLE_BYTES: usize = 128;

/// `ncclResult_t`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(transparent)]
#[must_use]
pub struct Status(pub c_int);

impl Status {
    pub const SUCCESS: Self = Self(0);
    pub const SYSTEM_ERROR: Self = Self(2);
    pub const INTERNAL_ERROR: Self = Self(3);
    pub const INVALID_ARGUMENT: Self = Self(4);
    pub const INVALID_USAGE: Self = Self(5);
    pub const REMOTE_ERROR: Self = Self(6);
}

/// Memory kinds: the `type` of `regMr`, and the bits of `ptrSupport`.
pub mod memory {
    use std::ffi::c_int;

    pub const HOST: c_int = 1;
    pub const GPU: c_int = 2;
    pub const DMA_BUF: c_int = 4;
}

/// The host's printf-style logger.
pub type Logger = unsafe extern "C" fn(
    level: c_int,
    flags: c_ulong,
    file: *const c_char,
    line: c_int,
    format: *const c_char,
    ...
);

/// Levels and subsystem flags of a [`Logger`] call.
pub mod log {
    use std::ffi::{c_int, c_ulong};

    pub const WARN: c_int = 2;
    pub const INFO: c_int = 3;

    pub const INIT: c_ulong = 0x1;
    pub const NET: c_ulong = 0x10;
    pub const ALL: c_ulong = !0;
}

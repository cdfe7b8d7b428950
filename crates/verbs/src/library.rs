//! Finds libibverbs and its functions. Nothing links to it, so the plugin loads where it is absent.

use std::ffi::{c_int, c_uint, c_void};
use std::io;
use std::ptr::NonNull;

use once_cell::race::OnceBox;

use crate::sys::*;

const FILE: &str = "libibverbs.so.1";

macro_rules! functions {
    (
        required { $($name:ident($($arg:ty),*) $(-> $result:ty)?;)* }
        optional { $($newer:ident($($newer_arg:ty),*) -> $newer_result:ty;)* }
    ) => {
        pub(crate) struct Library {
            $(pub $name: unsafe extern "C" fn($($arg),*) $(-> $result)?,)*
            $(pub $newer: Option<unsafe extern "C" fn($($newer_arg),*) -> $newer_result>,)*
            _open: libloading::Library,
        }

        impl Library {
            fn open() -> Result<Self, libloading::Error> {
                // SAFETY: the library's constructors are benign, and each type is the one its
                // header declares. The functions stay valid because the library is never closed.
                unsafe {
                    let open = libloading::Library::new(FILE)?;
                    Ok(Self {
                        $($name: *open.get(stringify!($name).as_bytes())?,)*
                        $($newer: open.get(stringify!($newer).as_bytes()).ok().map(|f| *f),)*
                        _open: open,
                    })
                }
            }
        }
    };
}
pub(crate) use functions;

functions! {
    required {
        ibv_fork_init() -> c_int;
        ibv_get_device_list(*mut c_int) -> *mut *mut ibv_device;
        ibv_free_device_list(*mut *mut ibv_device);
        ibv_open_device(*mut ibv_device) -> *mut ibv_context;
        ibv_close_device(*mut ibv_context) -> c_int;
        ibv_query_device(*mut ibv_context, *mut ibv_device_attr) -> c_int;
        ibv_query_port(*mut ibv_context, u8, *mut ibv_port_attr) -> c_int;
        ibv_query_gid(*mut ibv_context, u8, c_int, *mut ibv_gid) -> c_int;
        ibv_get_async_event(*mut ibv_context, *mut ibv_async_event) -> c_int;
        ibv_ack_async_event(*mut ibv_async_event);
        ibv_alloc_pd(*mut ibv_context) -> *mut ibv_pd;
        ibv_dealloc_pd(*mut ibv_pd) -> c_int;
        ibv_reg_mr(*mut ibv_pd, *mut c_void, usize, c_int) -> *mut ibv_mr;
        ibv_dereg_mr(*mut ibv_mr) -> c_int;
        ibv_create_cq(*mut ibv_context, c_int, *mut c_void, *mut ibv_comp_channel, c_int)
            -> *mut ibv_cq;
        ibv_destroy_cq(*mut ibv_cq) -> c_int;
        ibv_create_qp(*mut ibv_pd, *mut ibv_qp_init_attr) -> *mut ibv_qp;
        ibv_modify_qp(*mut ibv_qp, *mut ibv_qp_attr, c_int) -> c_int;
        ibv_query_qp(*mut ibv_qp, *mut ibv_qp_attr, c_int, *mut ibv_qp_init_attr) -> c_int;
        ibv_destroy_qp(*mut ibv_qp) -> c_int;
    }
    optional {
        ibv_is_fork_initialized() -> c_int;
        ibv_reg_dmabuf_mr(*mut ibv_pd, u64, usize, u64, c_int, c_int) -> *mut ibv_mr;
        ibv_query_ece(*mut ibv_qp, *mut ibv_ece) -> c_int;
        ibv_set_ece(*mut ibv_qp, *mut ibv_ece) -> c_int;
        ibv_reg_mr_iova2(*mut ibv_pd, *mut c_void, usize, u64, c_uint) -> *mut ibv_mr;
        _ibv_query_gid_ex(*mut ibv_context, u32, u32, *mut ibv_gid_entry, u32, usize) -> c_int;
    }
}

impl Library {
    pub fn get() -> io::Result<&'static Self> {
        // Unlike a `OnceLock`, it leaves a forked child nothing to wait for.
        static LIBRARY: OnceBox<Result<Library, String>> = OnceBox::new();
        let opened = LIBRARY.get_or_init(|| {
            let library = Self::open().map_err(|error| match std::error::Error::source(&error) {
                Some(cause) => format!("cannot load {FILE}: {cause}"),
                None => format!("cannot load {FILE}: {error}"),
            });
            Box::new(library.inspect(Self::protect_forks))
        });
        opened
            .as_ref()
            .map_err(|why| io::Error::new(io::ErrorKind::NotFound, why.clone()))
    }

    /// Old kernels let a fork move registered pages from under the NIC unless they are kept out
    /// of the child. New ones copy them, which is kinder to the child.
    fn protect_forks(&self) {
        const DISABLED: c_int = 0;
        // SAFETY: neither call has preconditions. A late `ibv_fork_init` fails without effect.
        unsafe {
            if self
                .ibv_is_fork_initialized
                .is_none_or(|status| status() == DISABLED)
            {
                (self.ibv_fork_init)();
            }
        }
    }
}

/// For calls that return an errno, or -1 with `errno` set; providers differ.
#[inline]
pub(crate) fn check(code: c_int) -> io::Result<()> {
    #[cold]
    fn failure(code: c_int) -> io::Error {
        match code {
            -1 => io::Error::last_os_error(),
            errno => io::Error::from_raw_os_error(errno.saturating_abs()),
        }
    }
    if code == 0 {
        Ok(())
    } else {
        Err(failure(code))
    }
}

pub(crate) fn provided<F>(function: Option<F>) -> io::Result<F> {
    function.ok_or_else(|| io::Error::from_raw_os_error(libc::EOPNOTSUPP))
}

pub(crate) fn created<T>(object: *mut T) -> io::Result<NonNull<T>> {
    NonNull::new(object).ok_or_else(io::Error::last_os_error)
}

/// What a completion's status means.
pub fn status_text(status: u32) -> &'static str {
    match status {
        IBV_WC_SUCCESS => "success",
        IBV_WC_LOC_LEN_ERR => "local length error",
        IBV_WC_LOC_QP_OP_ERR => "local queue pair error",
        IBV_WC_LOC_PROT_ERR => "local protection error",
        IBV_WC_WR_FLUSH_ERR => "request flushed",
        IBV_WC_BAD_RESP_ERR => "bad response",
        IBV_WC_LOC_ACCESS_ERR => "local access error",
        IBV_WC_REM_INV_REQ_ERR => "remote invalid request",
        IBV_WC_REM_ACCESS_ERR => "remote access error",
        IBV_WC_REM_OP_ERR => "remote operation error",
        IBV_WC_RETRY_EXC_ERR => "retries exhausted",
        IBV_WC_RNR_RETRY_EXC_ERR => "receiver not ready",
        IBV_WC_REM_ABORT_ERR => "remote abort",
        IBV_WC_FATAL_ERR => "fatal device error",
        IBV_WC_RESP_TIMEOUT_ERR => "response timeout",
        _ => "device error",
    }
}

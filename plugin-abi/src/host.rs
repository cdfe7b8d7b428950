//! Which program has loaded the plugin. NCCL's releases differ in what they make of its devices.

use std::ffi::{CStr, OsStr, c_int};
use std::mem::MaybeUninit;
use std::os::unix::ffi::OsStrExt;

use braid_abi::slots::Profiler;
use braid_abi::{Logger, Status};

#[derive(Clone, Copy)]
pub struct Host {
    /// NCCL or RCCL, rather than a program that drives a plugin itself. It places each device in a
    /// PCI tree, and loses a fused one whose members have no PCI parent.
    pub is_nccl: bool,
    /// NCCL 2.24 to 2.26. It asks for every port to be fused, if only alone, and then uses only
    /// the devices that this has added. It loses a fused device whose members report one PCI path.
    pub fuses_every_port: bool,
}

impl Host {
    pub const UNKNOWN: Self = Self {
        is_nccl: false,
        fuses_every_port: false,
    };

    /// By the version of the table whose `init` was called, and the arguments.
    pub fn identify(table: u8, logger: Option<Logger>, profiler: Option<Profiler>) -> Self {
        let release = logger.and_then(release_of);
        Self {
            // Linked statically, it may export nothing. From v10 on it always offers a profiler.
            is_nccl: release.is_some() || profiler.is_some(),
            // v10 also serves 2.27, which works either way.
            fuses_every_port: table == 9 || table == 10 && release.is_none_or(|code| code < 22_700),
        }
    }
}

/// What `ncclGetVersion` gives in the library that holds `logger`, as in 22602 for 2.26.2.
fn release_of(logger: Logger) -> Option<c_int> {
    let mut place = MaybeUninit::<libc::Dl_info>::uninit();
    let mut code = 0;
    // SAFETY: `place` is read only once it is filled, no new library is loaded, and the function
    // has this type in every release.
    unsafe {
        (libc::dladdr(logger as *const _, place.as_mut_ptr()) != 0).then_some(())?;
        let name = OsStr::from_bytes(CStr::from_ptr(place.assume_init().dli_fname).to_bytes());
        let flags = libc::RTLD_LAZY | libc::RTLD_NOLOAD;
        let library = libloading::os::unix::Library::open(Some(name), flags).ok()?;
        let get = library.get::<unsafe extern "C" fn(&mut c_int) -> Status>("ncclGetVersion");
        (get.ok()?(&mut code) == Status::SUCCESS).then_some(code)
    }
}

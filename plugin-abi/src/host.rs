//! Which program has loaded the plugin. NCCL's releases differ in what they make of its devices.

use std::ffi::{CStr, OsStr, c_int};
use std::mem::MaybeUninit;
use std::os::unix::ffi::OsStrExt;

use braid_abi::slots::Profiler;
use braid_abi::{Logger, Status};

#[derive(Clone, Copy)]
pub struct Host {
    /// NCCL or RCCL, rather than a program that drives a plugin itself. It places a fused device
    /// in its PCI tree by the first member, and loses it if that has no PCI parent.
    pub is_nccl: bool,
    /// As `ncclGetVersion` gives it. Of an NCCL that does not tell, the last with its table.
    pub release: Option<u32>,
    /// Whether it is NCCL 2.24 to 2.26; `None` if it could be that or 2.27. Those ask for every
    /// port to be fused, if only alone, and if that has added devices they use no others. They
    /// lose a fused device whose members report one PCI path.
    pub fuses_every_port: Option<bool>,
    /// The user has named devices to fuse, and NCCL gives up if one of those is refused.
    pub insists: bool,
}

impl Host {
    pub const UNKNOWN: Self = Self {
        is_nccl: false,
        release: None,
        fuses_every_port: Some(false),
        insists: false,
    };

    /// By the version of the table whose `init` was called, and the arguments.
    pub fn identify(table: u8, logger: Option<Logger>, profiler: Option<Profiler>) -> Self {
        let release = logger.and_then(release_of);
        // Linked statically, it may export nothing. From v10 on it always offers a profiler.
        let is_nccl = release.is_some() || profiler.is_some();
        Self {
            is_nccl,
            release: release.or(is_nccl.then_some(match table {
                ..=10 => 22_707,
                11 => 22_907,
                _ => u32::MAX,
            })),
            fuses_every_port: match table {
                10 => release.map(|code| code < 22_700),
                _ => Some(table == 9),
            },
            insists: is_nccl && std::env::var_os("NCCL_NET_FORCE_MERGE").is_some(),
        }
    }

    /// What such a host needs does 2.27 no harm.
    pub fn may_fuse_every_port(self) -> bool {
        self.fuses_every_port != Some(false)
    }
}

/// What `ncclGetVersion` gives in the library that holds `logger`, as in 22602 for 2.26.2.
fn release_of(logger: Logger) -> Option<u32> {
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
        (get.ok()?(&mut code) == Status::SUCCESS).then_some(code as u32)
    }
}

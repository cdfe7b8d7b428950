//! Puts this GPU under a `libnccl.so`. NCCL links the CUDA runtime statically, so its functions
//! cannot be interposed, and each is overwritten with a jump instead.

use std::collections::HashMap;
use std::ffi::{CStr, OsStr, c_char, c_int};
use std::os::unix::ffi::OsStrExt;
use std::sync::OnceLock;

use anyhow::{Context, Result, ensure};
use braid_nccl_internals::Nccl;

use crate::ptx::{Library, fatbin};
use crate::{api, die, memory, streams};

static PROGRAM: OnceLock<Program> = OnceLock::new();

struct Program {
    library: Library,
    /// The host names a kernel by the address of a function of the same name.
    kernels: HashMap<usize, String>,
}

pub fn library() -> &'static Library {
    &PROGRAM.get().expect("stand_in_attach comes first").library
}

pub fn kernel_at(address: usize) -> Option<&'static str> {
    Some(PROGRAM.get()?.kernels.get(&address)?)
}

/// A program calls this once, before any other function of this library or of NCCL.
///
/// # Safety
/// `path` must name a `libnccl.so` that no thread is using.
#[unsafe(no_mangle)]
unsafe extern "C" fn stand_in_attach(path: *const c_char) -> c_int {
    // SAFETY: the caller's promise.
    let attached = unsafe {
        let path = OsStr::from_bytes(CStr::from_ptr(path).to_bytes());
        Nccl::load(path.as_ref()).and_then(|nccl| attach(Box::leak(Box::new(nccl))))
    };
    attached.map_or_else(|error| die(error), |()| 0)
}

/// # Safety
/// No thread may be running in NCCL.
unsafe fn attach(nccl: &'static Nccl) -> Result<()> {
    let library = Library::new(fatbin::modules(nccl.section("__nv_relfatbin")?)?)?;
    let mut kernels = HashMap::new();
    for (name, function) in nccl.functions()? {
        if library.kernel(name).is_some() {
            kernels.insert(function.address.addr(), name.to_owned());
        } else if is_runtime_call(name) {
            let jump = api::jump_to(name);
            // Those that are shorter only pass the call on to another, or do nothing.
            if jump.len() <= function.size {
                // SAFETY: the caller's promise, and the jump leads to a function of the same type.
                unsafe { function.overwrite(&jump) }.context(name)?;
            }
        }
    }
    let is_first = PROGRAM.set(Program { library, kernels }).is_ok();
    ensure!(is_first, "a process can have only one NCCL");
    memory::reserve_addresses()?;
    streams::start()
}

/// A dot marks a part that the compiler has split off a function.
fn is_runtime_call(name: &str) -> bool {
    let rest = name.strip_prefix("cuda");
    rest.is_some_and(|rest| rest.starts_with(char::is_uppercase) && !rest.contains('.'))
}

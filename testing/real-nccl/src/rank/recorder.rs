//! Stands between NCCL and braid's two newest tables, and notes the calls on the data path.

use std::collections::HashMap;
use std::ffi::c_int;
use std::mem::offset_of;
use std::path::Path;
use std::sync::{LazyLock, Mutex, OnceLock};
use std::thread::{self, ThreadId};

use anyhow::Result;
use braid_abi::slots::Opaque;
use braid_abi::{Status, v11, v12};
use braid_faults::now;
use braid_nccl_internals::Symbol;

use super::library::Library;
use crate::shapes::{Calls, Post, Recording};

const _: () = assert!(offset_of!(v11::Table, isend) == offset_of!(v12::Table, isend));

static PLUGIN: OnceLock<v12::Table> = OnceLock::new();
/// Each of NCCL's proxies has a thread.
static PROXIES: LazyLock<Mutex<HashMap<ThreadId, Recording>>> = LazyLock::new(Mutex::default);

/// It must come before NCCL loads the plugin.
pub fn install(plugin: &Path) -> Result<()> {
    let plugin = Library::open(plugin)?;
    for name in ["ncclNetPlugin_v12", "ncclNetPlugin_v11"] {
        // SAFETY: both tables have the same functions in these slots, and nothing reads them yet.
        unsafe {
            let table: *mut v12::Table = plugin.get(name)?;
            PLUGIN.get_or_init(|| *table);
            let recording = v12::Table {
                isend,
                irecv,
                test,
                ..*table
            };
            let (address, size) = (table.cast(), size_of::<v12::Table>());
            let bytes = std::slice::from_raw_parts((&raw const recording).cast(), size);
            Symbol { address, size }.overwrite(bytes)?;
        }
    }
    Ok(())
}

/// Those of the busiest proxy.
pub fn take() -> Option<Calls> {
    let proxies = std::mem::take(&mut *PROXIES.lock().ok()?);
    let calls = proxies.into_values().map(Recording::finish);
    calls.max_by_key(|calls| calls.tests)
}

fn plugin() -> &'static v12::Table {
    PLUGIN.get().expect("it is set before the table is changed")
}

fn note(what: impl FnOnce(&mut Recording)) {
    let mut proxies = PROXIES.lock().expect("a panic here ends the process");
    what(proxies.entry(thread::current().id()).or_default());
}

unsafe extern "C" fn isend(
    comm: Opaque,
    data: Opaque,
    size: usize,
    tag: c_int,
    region: Opaque,
    profile: Opaque,
    request: *mut Opaque,
) -> Status {
    // SAFETY: NCCL's arguments, unchanged.
    unsafe {
        let status = (plugin().isend)(comm, data, size, tag, region, profile, request);
        note(|calls| calls.post(comm.addr(), (*request).addr(), Post::Send(size), now()));
        status
    }
}

unsafe extern "C" fn irecv(
    comm: Opaque,
    count: c_int,
    data: *mut Opaque,
    sizes: *mut usize,
    tags: *mut c_int,
    regions: *mut Opaque,
    profiles: *mut Opaque,
    request: *mut Opaque,
) -> Status {
    // SAFETY: NCCL's arguments, unchanged, with `count` sizes.
    unsafe {
        let status = (plugin().irecv)(comm, count, data, sizes, tags, regions, profiles, request);
        let post = Post::Receive(std::slice::from_raw_parts(sizes, count as usize).to_vec());
        note(|calls| calls.post(comm.addr(), (*request).addr(), post, now()));
        status
    }
}

unsafe extern "C" fn test(request: Opaque, done: *mut c_int, sizes: *mut c_int) -> Status {
    // SAFETY: NCCL's arguments, unchanged.
    unsafe {
        let status = (plugin().test)(request, done, sizes);
        note(|calls| calls.test(request.addr(), *done != 0, now()));
        status
    }
}

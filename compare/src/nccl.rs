//! NCCL's built-in transports as plugins. They are not exported, but NVIDIA's wheels keep their
//! symbol tables, so a local symbol's address follows from an exported one's.

use std::ffi::c_void;
use std::fs::File;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use braid_host::abi::{v8, v12};
use braid_host::{Inspect, Plugin, Table};
use libloading::os::unix::{Library, RTLD_LOCAL, RTLD_NOW};
use object::read::ReadCache;
use object::read::elf::ElfFile64;
use object::{Endianness, Object, ObjectSymbol};

pub const SOCKET_TABLE: &str = "ncclNetSocket";

/// Any exported function gives the load address.
const EXPORTED: &str = "ncclGetVersion";

/// A `cudaGetDevice` that answers 0: store zero through the argument, and return success.
const ANSWER_DEVICE_ZERO: &[u8] = if cfg!(target_arch = "x86_64") {
    // xor eax, eax; mov [rdi], eax; ret
    &[0x31, 0xc0, 0x89, 0x07, 0xc3]
} else {
    &[]
};

/// Initialises the table named `symbol`, such as `ncclNetIb`.
///
/// # Safety
/// `path` must be a `libnccl.so` whose own tables are v8 or v12, and not yet in use.
pub unsafe fn load(path: &Path, symbol: &str) -> Result<Plugin> {
    let file = ReadCache::new(File::open(path).with_context(|| path.display().to_string())?);
    let elf = ElfFile64::<Endianness, _>::parse(&file)?;
    let find = |name: &str| {
        elf.symbol_by_name(name)
            .with_context(|| format!("{} has no symbol {name}", path.display()))
    };
    let (anchor, table) = (find(EXPORTED)?, find(symbol)?);

    // SAFETY: the caller vouches for the library, which is never closed. Each address is that of
    // a symbol in it, and a table's size tells its version.
    unsafe {
        let library = Box::leak(Box::new(Library::open(Some(path), RTLD_NOW | RTLD_LOCAL)?));
        let base = library
            .get::<*mut u8>(EXPORTED)?
            .wrapping_sub(anchor.address() as usize);
        if symbol == SOCKET_TABLE {
            // It asks for a GPU's number only to name its threads, and fails without a driver.
            ensure!(
                !ANSWER_DEVICE_ZERO.is_empty(),
                "NCCL's socket transport can be measured only on x86-64"
            );
            let function = base.wrapping_add(find("cudaGetDevice")?.address() as usize);
            overwrite(function, ANSWER_DEVICE_ZERO)?;
        }
        let address = base.wrapping_add(table.address() as usize);
        let table = match table.size() as usize {
            size if size == size_of::<v8::Table>() => Table::V8(&*address.cast()),
            size if size == size_of::<v12::Table>() => Table::V12(&*address.cast()),
            size => bail!("{symbol} has {size} bytes, so it is neither a v8 nor a v12 table"),
        };
        Ok(Plugin::new(table, Inspect::default())?)
    }
}

/// Replaces the start of a function in this process's private copy of a library. NCCL links the
/// CUDA runtime statically, so its calls cannot be interposed.
///
/// # Safety
/// The function must be at least as long as `code`, and no thread may be running near it.
unsafe fn overwrite(function: *mut u8, code: &[u8]) -> Result<()> {
    // SAFETY: the pages are the function's own, and are executable again afterwards.
    unsafe {
        let offset = function.addr() % libc::sysconf(libc::_SC_PAGESIZE) as usize;
        let page = function.sub(offset).cast::<c_void>();
        let protect = |rights| match libc::mprotect(page, offset + code.len(), rights) {
            0 => Ok(()),
            _ => Err(std::io::Error::last_os_error()).context("answering cudaGetDevice"),
        };
        protect(libc::PROT_READ | libc::PROT_WRITE)?;
        function.copy_from(code.as_ptr(), code.len());
        protect(libc::PROT_READ | libc::PROT_EXEC)
    }
}

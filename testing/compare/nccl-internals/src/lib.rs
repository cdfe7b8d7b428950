//! NCCL's own loader, kernels and CUDA runtime, which tests reach and alter through its symbol table.

use std::ffi::c_void;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use braid_host::Plugin;
use object::{Object, ObjectSection, ObjectSymbol, SymbolKind};

/// The table of NCCL's socket transport, which works only after [`Nccl::pretend_to_have_a_gpu`].
pub const SOCKET_TABLE: &str = "ncclNetSocket";

const EXPORTED: &str = braid_host::Nccl::EXPORT;

/// A `cudaGetDevice` that answers 0: store zero through the argument, and return success.
const ANSWER_DEVICE_ZERO: &[u8] = if cfg!(target_arch = "x86_64") {
    // xor eax, eax; mov [rdi], eax; ret
    &[0x31, 0xc0, 0x89, 0x07, 0xc3]
} else {
    &[]
};

/// A loaded `libnccl.so`, which is never closed.
pub struct Nccl(braid_host::Nccl);

pub struct Symbol {
    pub address: *mut u8,
    pub size: usize,
}

impl Nccl {
    /// It needs no GPU.
    ///
    /// # Safety
    /// `path` must be a `libnccl.so`, which nothing changes while this process lives.
    pub unsafe fn load(path: &Path) -> Result<Self> {
        // SAFETY: the caller's promise.
        Ok(Self(unsafe { braid_host::Nccl::load(path) }?))
    }

    /// Initialises the table named `symbol`.
    ///
    /// # Safety
    /// It must be a transport's table, and no thread may be running in the library.
    pub unsafe fn transport(&self, symbol: &str) -> Result<Plugin> {
        // SAFETY: the caller's promise.
        unsafe {
            if symbol == SOCKET_TABLE {
                self.pretend_to_have_a_gpu()?;
            }
            Ok(self.0.transport(symbol)?)
        }
    }

    pub fn symbol(&self, name: &str) -> Result<Symbol> {
        let (address, size) = self.0.symbol(name)?;
        Ok(Symbol { address, size })
    }

    /// All that the library defines, by their mangled names.
    pub fn functions(&self) -> Result<Vec<(&str, Symbol)>> {
        let (elf, base) = (self.0.elf()?, self.0.base()?);
        elf.symbols()
            .filter(|symbol| symbol.kind() == SymbolKind::Text && symbol.is_definition())
            .map(|symbol| {
                let address = base.wrapping_add(symbol.address() as usize);
                let size = symbol.size() as usize;
                Ok((symbol.name()?, Symbol { address, size }))
            })
            .collect()
    }

    /// As it is in the file.
    pub fn section(&self, name: &str) -> Result<&[u8]> {
        let elf = self.0.elf()?;
        let section = elf.section_by_name(name);
        let section = section.with_context(|| format!("NCCL has no section {name}"))?;
        Ok(section.data()?)
    }

    /// Makes `dlsym` miss `ncclGetVersion` from now on, as it would were NCCL linked statically.
    ///
    /// # Safety
    /// No thread may be loading a library.
    pub unsafe fn hide_release(&self) -> Result<()> {
        let elf = self.0.elf()?;
        let names = elf
            .section_by_name(".dynstr")
            .context("it exports nothing")?;
        let mut places = names.data()?.windows(EXPORTED.len()).enumerate();
        places.try_for_each(|(at, name)| {
            if name != EXPORTED.as_bytes() {
                return Ok(());
            }
            let address = self.0.base()?.wrapping_add(names.address() as usize + at);
            // SAFETY: the library's own calls were all bound when it was loaded.
            unsafe { Symbol { address, size: 1 }.overwrite(b"_") }
        })
    }

    /// The socket transport asks for a GPU's number only to name its threads, and fails without a
    /// driver.
    ///
    /// # Safety
    /// No thread may be running in the library.
    pub unsafe fn pretend_to_have_a_gpu(&self) -> Result<()> {
        ensure!(
            !ANSWER_DEVICE_ZERO.is_empty(),
            "NCCL's socket transport can be run without a GPU only on x86-64"
        );
        // SAFETY: the caller's promise.
        unsafe { self.symbol("cudaGetDevice")?.overwrite(ANSWER_DEVICE_ZERO) }
    }
}

impl Symbol {
    /// Replaces the start of a function or constant in this process's private copy of a library.
    /// NCCL links the CUDA runtime statically, so its calls cannot be interposed.
    ///
    /// # Safety
    /// `code` must do for what it replaces, and no thread may be running near it.
    pub unsafe fn overwrite(&self, code: &[u8]) -> Result<()> {
        ensure!(code.len() <= self.size, "the function is too short");
        // SAFETY: the pages are the function's own, and are executable again afterwards.
        unsafe {
            let offset = self.address.addr() % libc::sysconf(libc::_SC_PAGESIZE) as usize;
            let page = self.address.sub(offset).cast::<c_void>();
            let protect = |rights| match libc::mprotect(page, offset + code.len(), rights) {
                0 => Ok(()),
                _ => Err(std::io::Error::last_os_error()).context("overwriting a function"),
            };
            protect(libc::PROT_READ | libc::PROT_WRITE)?;
            self.address.copy_from(code.as_ptr(), code.len());
            protect(libc::PROT_READ | libc::PROT_EXEC)
        }
    }
}

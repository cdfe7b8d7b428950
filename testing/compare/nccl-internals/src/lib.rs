//! NCCL's own loader and transports. They are not exported, but NVIDIA's wheels keep their symbol
//! tables, so a local symbol's address follows from an exported one's.

use std::ffi::c_void;
use std::fs::File;
use std::mem::ManuallyDrop;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use libloading::os::unix::{Library, RTLD_LOCAL, RTLD_NOW};
use memmap2::Mmap;
use object::read::elf::ElfFile64;
use object::{Endianness, Object, ObjectSection, ObjectSymbol, SymbolKind};

/// The table of NCCL's socket transport, which works only after [`Nccl::pretend_to_have_a_gpu`].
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

/// A loaded `libnccl.so`, which is never closed.
pub struct Nccl {
    path: PathBuf,
    file: Mmap,
    /// Where [`EXPORTED`] is in this process.
    anchor: usize,
}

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
        let file = File::open(path).with_context(|| path.display().to_string())?;
        // SAFETY: the caller vouches for the file. Only the exported symbol's address is taken.
        unsafe {
            let library = ManuallyDrop::new(Library::open(Some(path), RTLD_NOW | RTLD_LOCAL)?);
            Ok(Self {
                path: path.into(),
                file: Mmap::map(&file)?,
                anchor: library.get::<*mut u8>(EXPORTED)?.expose_provenance(),
            })
        }
    }

    pub fn symbol(&self, name: &str) -> Result<Symbol> {
        let elf = self.elf()?;
        let symbol = elf.symbol_by_name(name);
        let symbol =
            symbol.with_context(|| format!("{} has no symbol {name}", self.path.display()))?;
        Ok(Symbol::new(self.base(&elf)?, &symbol))
    }

    /// All that the library defines, by their mangled names.
    pub fn functions(&self) -> Result<Vec<(&str, Symbol)>> {
        let elf = self.elf()?;
        let base = self.base(&elf)?;
        elf.symbols()
            .filter(|symbol| symbol.kind() == SymbolKind::Text && symbol.is_definition())
            .map(|symbol| Ok((symbol.name()?, Symbol::new(base, &symbol))))
            .collect()
    }

    /// As it is in the file.
    pub fn section(&self, name: &str) -> Result<&[u8]> {
        let elf = self.elf()?;
        let section = elf.section_by_name(name);
        let section =
            section.with_context(|| format!("{} has no section {name}", self.path.display()))?;
        Ok(section.data()?)
    }

    /// Makes `dlsym` miss `ncclGetVersion` from now on, as it would were NCCL linked statically.
    ///
    /// # Safety
    /// No thread may be loading a library.
    pub unsafe fn hide_release(&self) -> Result<()> {
        let elf = self.elf()?;
        let names = elf
            .section_by_name(".dynstr")
            .context("it exports nothing")?;
        let mut places = names.data()?.windows(EXPORTED.len()).enumerate();
        places.try_for_each(|(at, name)| {
            if name != EXPORTED.as_bytes() {
                return Ok(());
            }
            let address = self.base(&elf)? + names.address() as usize + at;
            let address = std::ptr::with_exposed_provenance_mut(address);
            // SAFETY: the library's own calls were all bound when it was loaded.
            unsafe { Symbol { address, size: 1 }.overwrite(b"_") }
        })
    }

    fn elf(&self) -> Result<ElfFile64<'_, Endianness>> {
        Ok(ElfFile64::parse(&*self.file)?)
    }

    fn base(&self, elf: &ElfFile64<Endianness>) -> Result<usize> {
        let exported = elf.symbol_by_name(EXPORTED);
        let exported =
            exported.with_context(|| format!("{} has no symbol table", self.path.display()))?;
        Ok(self.anchor - exported.address() as usize)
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
    fn new<'a>(base: usize, symbol: &impl ObjectSymbol<'a>) -> Self {
        Self {
            address: std::ptr::with_exposed_provenance_mut(base + symbol.address() as usize),
            size: symbol.size() as usize,
        }
    }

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

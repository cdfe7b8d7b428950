//! NCCL's own transports. They are not exported, but NVIDIA's wheels keep their symbol tables, so a
//! local symbol's address follows from an exported one's.

use std::ffi::c_int;
use std::fmt::Display;
use std::fs::File;
use std::path::{Path, PathBuf};

use braid_abi::{Status, v12};
use memmap2::Mmap;
use object::read::elf::ElfFile64;
use object::{Endianness, Object, ObjectSymbol};

use crate::error::check;
use crate::ffi::{open, symbol};
use crate::{Error, Inspect, Plugin, Result, Table};

type GetVersion = unsafe extern "C" fn(&mut c_int) -> Status;

/// A loaded `libnccl.so`, which is never closed.
pub struct Nccl {
    path: PathBuf,
    file: Mmap,
    get_version: GetVersion,
}

impl Nccl {
    /// The export by which NCCL is known, and which gives its load address.
    pub const EXPORT: &str = "ncclGetVersion";
    /// The symbol of net_ib's table.
    pub const NET_IB: &str = "ncclNetIb";

    /// It needs no GPU.
    ///
    /// # Safety
    /// `path` must be a `libnccl.so`, which nothing changes while this process lives.
    pub unsafe fn load(path: &Path) -> Result<Self> {
        // SAFETY: the caller vouches for the file, and the function has this type in every release.
        unsafe {
            let library = open(path)?;
            let file = File::open(path).and_then(|file| Mmap::map(&file));
            Ok(Self {
                get_version: symbol(&library, Self::EXPORT).ok_or(Error::Missing(Self::EXPORT))?,
                file: file.map_err(|cause| refusal(path, cause))?,
                path: path.into(),
            })
        }
    }

    /// Whether that release's transports have a table that this crate drives.
    pub fn can_be_driven(release: u32) -> bool {
        matches!(release, 22_000..22_400 | 23_000..)
    }

    /// Initialises the transport whose table is named `symbol`.
    ///
    /// # Safety
    /// `symbol` must be a transport's table, which NCCL itself does not use in this process.
    pub unsafe fn transport(&self, symbol: &str) -> Result<Plugin> {
        let mut release = 0;
        // SAFETY: it only writes the number.
        check(Self::EXPORT, unsafe { (self.get_version)(&mut release) })?;
        if !Self::can_be_driven(release as u32) {
            let cause = "only the transports of NCCL 2.20 to 2.23, and 2.30 on, can be driven";
            return Err(refusal(&self.path, cause));
        }
        let (address, size) = self.symbol(symbol)?;
        // SAFETY: the caller vouches for the table, whose version follows from the release.
        unsafe {
            let table = match release {
                ..22_400 => Table::V8(&*address.cast()),
                _ if size == size_of::<v12::Table>() => Table::V12(&*address.cast()),
                _ => return Err(refusal(&self.path, "its table is newer than v12")),
            };
            Plugin::new(table, Inspect::default())
        }
    }

    /// Its address in this process, and its size.
    pub fn symbol(&self, name: &str) -> Result<(*mut u8, usize)> {
        let (offset, size) = self.find(name)?;
        Ok((self.base()?.wrapping_add(offset), size))
    }

    /// Where the file's address 0 is in this process.
    pub fn base(&self) -> Result<*mut u8> {
        Ok((self.get_version as *mut u8).wrapping_sub(self.find(Self::EXPORT)?.0))
    }

    pub fn elf(&self) -> Result<ElfFile64<'_, Endianness>> {
        ElfFile64::parse(&*self.file).map_err(|cause| refusal(&self.path, cause))
    }

    fn find(&self, name: &str) -> Result<(usize, usize)> {
        let elf = self.elf()?;
        let lacks = || format!("it has no symbol {name}; NVIDIA's wheels keep their symbols");
        let found = (elf.symbol_by_name(name)).ok_or_else(|| refusal(&self.path, lacks()))?;
        Ok((found.address() as usize, found.size() as usize))
    }
}

fn refusal(path: &Path, cause: impl Display) -> Error {
    Error::Load(format!("{}: {cause}", path.display()))
}

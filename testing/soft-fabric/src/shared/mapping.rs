//! Maps a fabric's file.

use std::fs::File;
use std::io;
use std::ops::Deref;
use std::os::fd::AsRawFd;
use std::path::Path;

use super::Shared;
use crate::config::invalid;

const LENGTH: usize = size_of::<Shared>();

pub struct Mapping(*const Shared);

// SAFETY: `Shared` holds only atomics and process-shared mutexes.
unsafe impl Send for Mapping {}
// SAFETY: as above.
unsafe impl Sync for Mapping {}

impl Mapping {
    /// Makes an empty file into a fabric with nothing in it.
    pub fn create(file: &File) -> io::Result<Self> {
        file.set_len(LENGTH as u64)?;
        let mapping = Self::map(file)?;
        for process in &mapping.processes {
            process.initialise();
        }
        Ok(mapping)
    }

    pub fn open(path: &Path) -> io::Result<Self> {
        let name = path.display();
        let file = File::options()
            .read(true)
            .write(true)
            .open(path)
            .map_err(|error| {
                io::Error::new(
                    error.kind(),
                    format!("cannot open the fabric {name}: {error}"),
                )
            })?;
        if file.metadata()?.len() == LENGTH as u64 {
            let mapping = Self::map(&file)?;
            if mapping.magic.get() == Shared::MAGIC {
                return Ok(mapping);
            }
        }
        Err(invalid(format!("{name} is not a fabric of this version")))
    }

    fn map(file: &File) -> io::Result<Self> {
        let rights = libc::PROT_READ | libc::PROT_WRITE;
        let flags = libc::MAP_SHARED | libc::MAP_NORESERVE;
        // SAFETY: a new mapping, at an address that the kernel picks.
        let address = unsafe {
            libc::mmap(
                std::ptr::null_mut(),
                LENGTH,
                rights,
                flags,
                file.as_raw_fd(),
                0,
            )
        };
        if address == libc::MAP_FAILED {
            return Err(io::Error::last_os_error());
        }
        // SAFETY: advice on our own mapping. A core dump would otherwise fill in every hole.
        unsafe { libc::madvise(address, LENGTH, libc::MADV_DONTDUMP) };
        Ok(Self(address.cast()))
    }
}

impl Deref for Mapping {
    type Target = Shared;

    fn deref(&self) -> &Shared {
        // SAFETY: mapped until drop, and any bytes are a valid `Shared`.
        unsafe { &*self.0 }
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: every reference into the mapping borrows `self`.
        unsafe { libc::munmap(self.0.cast_mut().cast(), LENGTH) };
    }
}

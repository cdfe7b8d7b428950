//! A process's latest counters, in a file that is in no directory.
//!
//! It is reached through `/proc`, which lets in only the same user and root, and does so across
//! containers. It goes with the process however that ends, and takes nothing from `/dev/shm`.

use std::fs::{self, File};
use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::fs::{OpenOptionsExt, PermissionsExt};
use std::path::Path;

use nix::fcntl::OFlag;
use nix::sys::memfd::{MFdFlags, memfd_create};
use nix::sys::stat::{Mode, fchmod};

use super::folder::{PREFIX, id_in};
use crate::fork::Withheld;

/// The permissions of one that has been written whole.
const FINISHED: Mode = Mode::S_IRUSR;

pub struct Memfd {
    name: String,
    posted: Option<Withheld<OwnedFd>>,
}

impl Memfd {
    pub fn new(id: &str) -> Self {
        Self {
            name: format!("{PREFIX}{id}"),
            posted: None,
        }
    }

    /// It keeps its descriptor's number, so that a reader finds the old counters or the new.
    pub fn post(&mut self, counters: &[u8]) -> io::Result<()> {
        let draft = Withheld::new(memfd_create(&*self.name, MFdFlags::MFD_CLOEXEC)?);
        if nix::unistd::write(&draft, counters)? < counters.len() {
            return Err(io::ErrorKind::WriteZero.into());
        }
        fchmod(&draft, FINISHED)?;
        match &mut self.posted {
            Some(posted) => nix::unistd::dup3(&draft, posted, OFlag::O_CLOEXEC)?,
            None => self.posted = Some(draft),
        }
        Ok(())
    }

    pub fn withdraw(&mut self) {
        self.posted = None;
    }
}

/// Those that this user may read, each with its process's id. One may come more than once.
pub fn all() -> impl Iterator<Item = (String, File)> {
    let entries = |directory: &Path| fs::read_dir(directory).into_iter().flatten().flatten();
    let is_process = |entry: &fs::DirEntry| {
        let name = entry.file_name();
        name.as_encoded_bytes().iter().all(u8::is_ascii_digit)
    };
    let processes = entries(Path::new("/proc")).filter(is_process);
    let descriptors = processes.flat_map(move |process| entries(&process.path().join("fd")));
    descriptors.filter_map(|descriptor| open(&descriptor.path()))
}

fn open(link: &Path) -> Option<(String, File)> {
    id_behind(link)?;
    // By now the number may be a device's, which must not be opened. So pin it, and look again.
    let pinned = File::options()
        .read(true)
        .custom_flags(libc::O_PATH)
        .open(link)
        .ok()?;
    let own = format!("/proc/self/fd/{}", pinned.as_raw_fd());
    let (id, metadata) = (id_behind(own.as_ref())?, pinned.metadata().ok()?);
    if !metadata.is_file() || metadata.permissions().mode() & 0o777 != FINISHED.bits() {
        return None;
    }
    Some((id, File::open(own).ok()?))
}

fn id_behind(link: &Path) -> Option<String> {
    let target = fs::read_link(link).ok()?;
    let name = target.to_str()?.strip_prefix("/memfd:")?;
    id_in(name.trim_end_matches(" (deleted)")).map(Into::into)
}

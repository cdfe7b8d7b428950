//! One process's folder in a shared directory.
//!
//! Others may be able to write where it is, so it is reached through its descriptor and no link is
//! followed. Its process holds a lock on it, which unlike a pid means the same in every container.

use std::fs::{self, File, Metadata};
use std::io;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use nix::fcntl::{FcntlArg, OFlag, fcntl, openat, renameat};
use nix::sys::stat::Mode;
use nix::unistd::{UnlinkatFlags, unlinkat};

use crate::fork::Withheld;

/// Begins the name of a folder or a memfd, which its process's id ends.
pub const PREFIX: &str = "braid-live-";
pub const COUNTERS: &str = "counters.json";
pub const DRAFT: &str = "counters.new";
pub const EVENTS: &str = "events.jsonl";
pub const OLDER_EVENTS: &str = "events.old.jsonl";

/// A running process writes more often than this.
pub const STALE: Duration = Duration::from_secs(5);

pub struct Folder {
    path: PathBuf,
    handle: Withheld<File>,
}

impl Folder {
    /// Whatever in `root` is named like a folder.
    pub fn list(root: &Path) -> io::Result<impl Iterator<Item = PathBuf> + use<>> {
        let is_named = |entry: &fs::DirEntry| entry.file_name().to_str().and_then(id_in).is_some();
        let entries = fs::read_dir(root)?.flatten();
        Ok(entries.filter(is_named).map(|entry| entry.path()))
    }

    pub fn open(path: &Path) -> io::Result<Self> {
        let handle = File::options()
            .read(true)
            .custom_flags(libc::O_DIRECTORY | libc::O_NOFOLLOW)
            .open(path)?;
        Ok(Self {
            path: path.into(),
            handle: Withheld::new(handle),
        })
    }

    pub fn handle(&self) -> &File {
        &self.handle
    }

    /// Where the file system has no locks, readers go by the time of the last write.
    pub fn hold(&self) {
        let lock = whole(libc::F_RDLCK);
        let _ = fcntl(&self.handle, FcntlArg::F_OFD_SETLK(&lock));
    }

    pub fn is_held(&self) -> bool {
        let mut lock = whole(libc::F_WRLCK);
        fcntl(&self.handle, FcntlArg::F_OFD_GETLK(&mut lock)).is_ok()
            && i32::from(lock.l_type) != libc::F_UNLCK
    }

    /// Opens a plain file, and does not wait if a pipe has been put in its place.
    pub fn file(&self, name: &str, flags: OFlag) -> io::Result<(File, Metadata)> {
        let flags = flags | OFlag::O_CLOEXEC | OFlag::O_NOFOLLOW | OFlag::O_NONBLOCK;
        let mode = Mode::S_IRUSR | Mode::S_IWUSR;
        let file = File::from(openat(&self.handle, name, flags, mode)?);
        match file.metadata()? {
            metadata if metadata.is_file() => Ok((file, metadata)),
            _ => Err(io::Error::other("it is not a plain file")),
        }
    }

    pub fn rename(&self, from: &str, to: &str) -> io::Result<()> {
        Ok(renameat(&self.handle, from, &self.handle, to)?)
    }

    /// Removes only what braid puts there. Whatever is left, a later sweep tries again.
    pub fn remove(self) {
        for name in [COUNTERS, DRAFT, EVENTS, OLDER_EVENTS] {
            let _ = unlinkat(&self.handle, name, UnlinkatFlags::NoRemoveDir);
        }
        let _ = fs::remove_dir(&self.path);
    }
}

pub fn id_in(name: &str) -> Option<&str> {
    let is_id = |id: &&str| id.chars().all(|c| c.is_ascii_hexdigit() || c == '-');
    name.strip_prefix(PREFIX).filter(is_id)
}

/// The time since it was last changed.
pub fn age(metadata: &Metadata) -> Duration {
    let changed = metadata.modified().ok();
    changed
        .and_then(|time| time.elapsed().ok())
        .unwrap_or_default()
}

fn whole(kind: libc::c_int) -> libc::flock {
    libc::flock {
        l_type: kind as libc::c_short,
        l_whence: libc::SEEK_SET as libc::c_short,
        l_start: 0,
        l_len: 0,
        l_pid: 0,
    }
}

//! Writes one process's counters and event log where they stay: in a shared directory that a setting
//! names, or else in its user's private *record*.

use std::fs::{self, DirBuilder, File, Permissions};
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

use nix::fcntl::OFlag;
use nix::unistd::geteuid;
use serde::Serialize;

use super::folder::{COUNTERS, DRAFT, EVENTS, Folder, OLDER_EVENTS, PREFIX};
use super::live::snapshot::FORMAT;
use super::live::{Event, Origin};
use super::sweep::sweep;

/// Of each of the two files of the event log.
pub const LOG_BYTES: u64 = 256 << 10;

/// Everyone may read them, whatever the umask is.
const DIRECTORY_MODE: u32 = 0o755;
const FILE_MODE: u32 = 0o644;

pub struct Store {
    root: PathBuf,
    is_record: bool,
    name: String,
    folder: Option<Folder>,
}

#[derive(Serialize)]
struct LogLine<'a> {
    #[serde(flatten)]
    event: &'a Event,
    job: &'a str,
    rank: Option<u32>,
    host: &'a str,
    pid: u32,
    format: u32,
}

impl Store {
    /// It touches no file yet.
    pub fn new(root: Option<PathBuf>, id: &str) -> Self {
        Self {
            is_record: root.is_none(),
            root: root.unwrap_or_else(record_directory),
            name: format!("{PREFIX}{id}"),
            folder: None,
        }
    }

    pub fn is_record(&self) -> bool {
        self.is_record
    }

    pub fn root(&self) -> &Path {
        &self.root
    }

    /// `unlogged` keeps the events that could not be written.
    pub fn write(
        &mut self,
        counters: &[u8],
        origin: &Origin,
        unlogged: &mut Vec<Event>,
    ) -> io::Result<()> {
        let folder = match self.folder.take() {
            Some(folder) => folder,
            None => self.create()?,
        };
        let outcome = self
            .log(&folder, origin, unlogged)
            .and(self.replace_counters(&folder, counters));
        // If someone has removed it, it is made anew.
        let is_gone = |cause: &io::Error| {
            matches!(
                cause.kind(),
                ErrorKind::NotFound | ErrorKind::StaleNetworkFileHandle
            )
        };
        self.folder = Some(folder).filter(|_| !outcome.as_ref().is_err_and(is_gone));
        outcome
    }

    pub fn close(&mut self) {
        self.folder = None;
    }

    fn create(&self) -> io::Result<Folder> {
        match self.is_record {
            true => make_private_directory(&self.root)?,
            false => make_readable_directories(&self.root)?,
        }
        let path = self.root.join(&self.name);
        match DirBuilder::new().mode(DIRECTORY_MODE).create(&path) {
            Err(cause) if cause.kind() == ErrorKind::AlreadyExists => {
                if path.symlink_metadata()?.uid() != geteuid().as_raw() {
                    return Err(io::Error::other(format!("{path:?} is another user's")));
                }
            }
            made => made?,
        }
        let folder = Folder::open(&path)?;
        folder.hold();
        let mode = Permissions::from_mode(DIRECTORY_MODE);
        folder.handle().set_permissions(mode)?;
        sweep(&self.root, self.is_record);
        Ok(folder)
    }

    fn open(&self, folder: &Folder, name: &str, flags: OFlag) -> io::Result<(File, u64)> {
        let (file, metadata) = folder.file(name, flags | OFlag::O_WRONLY | OFlag::O_CREAT)?;
        file.set_permissions(Permissions::from_mode(FILE_MODE))?;
        Ok((file, metadata.len()))
    }

    /// A reader sees the old counters or the new, never a part.
    fn replace_counters(&self, folder: &Folder, counters: &[u8]) -> io::Result<()> {
        let (mut file, _) = self.open(folder, DRAFT, OFlag::O_TRUNC)?;
        file.write_all(counters)?;
        drop(file);
        folder.rename(DRAFT, COUNTERS)
    }

    fn log(&self, folder: &Folder, origin: &Origin, events: &mut Vec<Event>) -> io::Result<()> {
        while !events.is_empty() {
            let (mut file, length) = self.open(folder, EVENTS, OFlag::O_APPEND)?;
            let (mut lines, mut count) = (Vec::new(), 0);
            for event in events.iter() {
                let line = serde_json::to_vec(&LogLine {
                    event,
                    job: &origin.job,
                    rank: origin.rank,
                    host: &origin.host,
                    pid: origin.pid,
                    format: FORMAT,
                })?;
                if length + (lines.len() + line.len()) as u64 >= LOG_BYTES {
                    break;
                }
                lines.extend(line);
                lines.push(b'\n');
                count += 1;
            }
            if count == 0 {
                folder.rename(EVENTS, OLDER_EVENTS)?;
            }
            // On a full disk, no half line is left.
            file.write_all(&lines)
                .inspect_err(|_| _ = file.set_len(length))?;
            events.drain(..count);
        }
        Ok(())
    }
}

/// On a local disk, and kept over a reboot.
pub fn record_directory() -> PathBuf {
    format!("/var/tmp/braid-{}", geteuid()).into()
}

/// Anybody could have made it first, or put a link there.
pub fn is_private(path: &Path) -> bool {
    let is_own =
        |it: fs::Metadata| it.is_dir() && it.uid() == geteuid().as_raw() && it.mode() & 0o077 == 0;
    path.symlink_metadata().is_ok_and(is_own)
}

pub fn make_private_directory(path: &Path) -> io::Result<()> {
    match DirBuilder::new().mode(0o700).create(path) {
        _ if is_private(path) => Ok(()),
        Err(cause) if cause.kind() != ErrorKind::AlreadyExists => Err(cause),
        _ => Err(io::Error::other("it is not this user's alone")),
    }
}

/// Makes the directory and its missing parents so that a node agent can enter them.
fn make_readable_directories(path: &Path) -> io::Result<()> {
    let missing: Vec<_> = path.ancestors().take_while(|each| !each.exists()).collect();
    for each in missing.into_iter().rev() {
        match fs::create_dir(each) {
            Ok(()) => {
                let mode = Permissions::from_mode(DIRECTORY_MODE);
                Folder::open(each)?.handle().set_permissions(mode)?;
            }
            // The ranks of a job start together.
            Err(cause) if cause.kind() == ErrorKind::AlreadyExists => {}
            Err(cause) => return Err(cause),
        }
    }
    Ok(())
}

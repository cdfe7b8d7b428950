//! Where output goes. A file is replaced whole or not at all.

use std::fs::{self, OpenOptions};
use std::io::{self, ErrorKind, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use nix::unistd::{AccessFlags, access};

use crate::replace::{draft_beside, replace};

const DESCRIPTORS: [&str; 3] = ["/dev/stderr", "/dev/fd", "/proc/self/fd"];

#[derive(Debug, PartialEq)]
pub enum Destination {
    Stdout,
    /// With links followed, so that they survive.
    File(PathBuf),
    /// A pipe, device or open descriptor, which must not be replaced.
    Stream(PathBuf),
}

impl Destination {
    /// Fails unless `path` can be written now, and leaves nothing behind. `-` is standard output.
    pub fn check(path: &Path) -> Result<Self> {
        Self::find(path).with_context(|| format!("cannot write {}", path.display()))
    }

    fn find(path: &Path) -> io::Result<Self> {
        if ["-", "/dev/stdout"].map(Path::new).contains(&path) {
            return Ok(Self::Stdout);
        }
        let file = match fs::metadata(path) {
            Ok(found) if found.is_dir() => return Err(ErrorKind::IsADirectory.into()),
            Ok(found) => {
                access(path, AccessFlags::W_OK)?;
                // Behind a descriptor's name may be a log that is being appended to.
                let is_descriptor = DESCRIPTORS.iter().any(|name| path.starts_with(name));
                if is_descriptor || !found.is_file() {
                    return Ok(Self::Stream(path.into()));
                }
                path.canonicalize()?
            }
            Err(error) if error.kind() == ErrorKind::NotFound => {
                if let (Ok(target), Some(parent)) = (path.read_link(), path.parent()) {
                    return Self::find(&parent.join(target));
                }
                let whole = std::path::absolute(path)?;
                let names_a_directory = path.as_os_str().as_encoded_bytes().ends_with(b"/");
                match (whole.parent(), whole.file_name()) {
                    (Some(parent), Some(name)) if !names_a_directory => {
                        parent.canonicalize()?.join(name)
                    }
                    _ => return Err(error),
                }
            }
            Err(error) => return Err(error),
        };
        draft_beside(&file)?;
        Ok(Self::File(file))
    }

    pub fn write(&self, bytes: &[u8], stdout: &mut impl Write) -> Result<()> {
        let (path, outcome) = match self {
            Self::Stdout => return Ok(stdout.write_all(bytes).and_then(|()| stdout.flush())?),
            Self::File(path) => {
                let as_before = fs::metadata(path).map(|old| old.permissions());
                (path, replace(path, bytes, as_before.ok()))
            }
            Self::Stream(path) => (path, append(path, bytes)),
        };
        outcome.with_context(|| format!("cannot write {}", path.display()))
    }
}

fn append(stream: &Path, bytes: &[u8]) -> io::Result<()> {
    let mut stream = OpenOptions::new().append(true).open(stream)?;
    stream.write_all(bytes)
}

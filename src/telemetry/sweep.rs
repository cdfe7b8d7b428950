//! Keeps a shared directory from growing for ever.

use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::time::Duration;

use nix::unistd::geteuid;

use super::folder::{self, Folder};

/// So many of a user's ended processes are kept, for so long.
pub const KEPT: usize = 1024;
pub const KEPT_IN_RECORD: usize = 256;
pub const RETENTION: Duration = Duration::from_secs(7 * 24 * 3600);

/// A younger folder may have a writer whose lock does not show, on another machine.
const SETTLED: Duration = Duration::from_secs(60);

/// On a local disk, only a folder that has just been made lacks its lock.
const BEGUN: Duration = Duration::from_secs(1);

/// The record keeps ended processes' folders until they take so many bytes.
pub const RECORD_BYTES: u64 = 64 << 20;

/// Removes this user's folders that nobody holds, if they are too old or too many.
pub fn sweep(root: &Path, is_record: bool) {
    let paths = Folder::list(root).into_iter().flatten();
    let mut ended: Vec<_> = paths
        .filter_map(|path| Some((path.symlink_metadata().ok()?, path)))
        .filter(|(metadata, _)| metadata.uid() == geteuid().as_raw())
        .map(|(metadata, path)| (folder::age(&metadata), path))
        .filter(|&(age, _)| age > if is_record { BEGUN } else { SETTLED })
        .collect();
    ended.sort();
    let mut bytes = 0;
    for (newer, (age, path)) in ended.into_iter().enumerate() {
        if is_record && bytes <= RECORD_BYTES {
            let files = path.read_dir().into_iter().flatten().flatten();
            bytes += files
                .flat_map(|it| it.metadata())
                .map(|it| it.len())
                .sum::<u64>();
        }
        let most = if is_record { KEPT_IN_RECORD } else { KEPT };
        if (newer >= most || age > RETENTION || bytes > RECORD_BYTES)
            && let Ok(folder) = Folder::open(&path)
            && !folder.is_held()
        {
            folder.remove();
        }
    }
}

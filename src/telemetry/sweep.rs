//! Keeps a shared directory from growing for ever.

use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::time::Duration;

use nix::unistd::geteuid;

use super::folder::{self, Folder};

/// So many of a user's ended processes are kept, for so long.
pub const KEPT: usize = 1024;
pub const RETENTION: Duration = Duration::from_secs(7 * 24 * 3600);

/// A younger folder may have a writer whose lock does not show, on another machine.
const SETTLED: Duration = Duration::from_secs(60);

/// Removes this user's folders that nobody holds, if they are too old or too many.
pub fn sweep(root: &Path) {
    let paths = Folder::list(root).into_iter().flatten();
    let mut ended: Vec<_> = paths
        .filter_map(|path| Some((path.symlink_metadata().ok()?, path)))
        .filter(|(metadata, _)| metadata.uid() == geteuid().as_raw())
        .map(|(metadata, path)| (folder::age(&metadata), path))
        .filter(|&(age, _)| age > SETTLED)
        .collect();
    ended.sort();
    for (newer, (age, path)) in ended.into_iter().enumerate() {
        if (newer >= KEPT || age > RETENTION)
            && let Ok(folder) = Folder::open(&path)
            && !folder.is_held()
        {
            folder.remove();
        }
    }
}

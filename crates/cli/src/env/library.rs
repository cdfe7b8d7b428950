//! Where the library that belongs to this command is.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

pub const FILE: &str = "libnccl-net-braid.so";

/// A directory of its own, so that putting it on `LD_LIBRARY_PATH` shadows no other library.
const INSTALLED: &str = "lib/braid";
const BUILT: &str = "lib";

/// In a package, or after `make install`. A damaged installation may lack the file.
pub fn installed() -> Option<PathBuf> {
    let directory = prefix()?.join(INSTALLED);
    directory.is_dir().then(|| directory.join(FILE))
}

/// Installed, or in `build/`. The loader's directories are not searched, since a library there
/// may be of another release.
pub fn find() -> Result<PathBuf> {
    under_prefix(INSTALLED).or_else(|| under_prefix(BUILT)).with_context(|| {
        let expected = prefix().unwrap_or_else(|| "..".into()).join(INSTALLED);
        format!(
            "there is no {FILE} in {}. `cargo install` gives only the command: install the wheel, \
             a package or the tarball, run `make install`, or name the library with --library",
            expected.display()
        )
    })
}

/// The library or its directory. Links are kept, since their targets may differ between machines.
pub fn named(path: &Path) -> Result<PathBuf> {
    let mut path = std::path::absolute(path).context("--library")?;
    if path.is_dir() {
        path.push(FILE);
    }
    ensure!(path.is_file(), "--library: {} is no file", path.display());
    Ok(path)
}

/// The directory above the command's own, with links resolved.
pub fn prefix() -> Option<PathBuf> {
    Some(std::env::current_exe().ok()?.ancestors().nth(2)?.into())
}

fn under_prefix(directory: &str) -> Option<PathBuf> {
    Some(prefix()?.join(directory).join(FILE)).filter(|library| library.is_file())
}

//! What `BRAID_TEST_*` variables choose, and where the built files are.

use std::path::{Path, PathBuf};

use crate::env::TABLE;

/// A file that `make all soft-fabric` leaves under `build/`.
pub fn built(path: &str) -> PathBuf {
    let repository = Path::new(env!("CARGO_MANIFEST_DIR")).parent().unwrap();
    let path = repository.join("build").join(path);
    assert!(
        path.exists(),
        "{} is missing: run make all soft-fabric",
        path.display()
    );
    path
}

/// The plugin under test.
pub fn library() -> PathBuf {
    match option("BRAID_TEST_LIBRARY") {
        Some(path) => Path::new(&path)
            .canonicalize()
            .unwrap_or_else(|cause| panic!("BRAID_TEST_LIBRARY={path}: {cause}")),
        None => built("lib/libnccl-net-braid.so"),
    }
}

/// The version through which [`crate::Rank::plugin`] reaches it, if one was chosen.
pub fn table() -> Option<u8> {
    let version = option(TABLE)?;
    let version = version.trim().trim_start_matches(['v', 'V']).parse();
    Some(version.expect("BRAID_TEST_TABLE is 6 to 12"))
}

/// `full`, or `small` where `BRAID_TEST_SMALL` says that the machine is emulated.
pub fn scaled<T>(full: T, small: T) -> T {
    if flag("BRAID_TEST_SMALL") {
        small
    } else {
        full
    }
}

/// Whether [`crate::MpiLink::register`] makes dma-bufs in this rank.
pub fn uses_dma_bufs() -> bool {
    flag("BRAID_TEST_DMA_BUF") && option("SOFT_FABRIC").is_some()
}

pub(crate) fn option(name: &str) -> Option<String> {
    std::env::var(name).ok().filter(|value| !value.is_empty())
}

pub(crate) fn flag(name: &str) -> bool {
    option(name).is_some_and(|value| value != "0")
}

pub(crate) fn host_file() -> Option<String> {
    option("BRAID_TEST_HOSTFILE")
}

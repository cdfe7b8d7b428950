//! Runs a test's body on several MPI ranks, against the built plugin.
//!
//! ```ignore
//! on_ranks(2, Ground::Verbs, Env::default().lanes(4), |rank| {
//!     let link = rank.link();
//!     let region = link.register(4096);
//!     link.one(&region, 4096);
//! });
//! ```

mod env;
mod forked;
mod ground;
mod launch;
mod link;
pub mod nccl;
mod rank;
mod wait;

use std::path::{Path, PathBuf};

pub use env::{Env, Policy};
pub use forked::Forked;
pub use ground::Ground;
pub use launch::{local_mpirun, on_ranks};
pub use link::{BLANK, Link, Transfer};
pub use rank::{RECEIVER, Rank, SENDER};
pub use wait::{PATIENCE, until, until_some};

pub const KIB: usize = 1 << 10;
pub const MIB: usize = 1 << 20;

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

/// The version through which [`Rank::plugin`] reaches it, if one was chosen.
pub fn table() -> Option<u8> {
    let version = option(env::TABLE)?;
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

/// Whether [`Link::register`] makes dma-bufs in this rank.
pub fn uses_dma_bufs() -> bool {
    flag("BRAID_TEST_DMA_BUF") && option("SOFT_FABRIC").is_some()
}

fn option(name: &str) -> Option<String> {
    std::env::var(name).ok().filter(|value| !value.is_empty())
}

fn flag(name: &str) -> bool {
    option(name).is_some_and(|value| value != "0")
}

fn host_file() -> Option<String> {
    option("BRAID_TEST_HOSTFILE")
}

//! What the data path may cost, in the two ways that repeat as a time does not.

mod allocations;
mod instructions;

use std::path::{Path, PathBuf};

fn built(path: &str) -> PathBuf {
    let build = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../build");
    let path = build.join(path);
    let missing = path.display();
    assert!(
        path.exists(),
        "{missing} is missing: run make all soft-fabric"
    );
    path
}

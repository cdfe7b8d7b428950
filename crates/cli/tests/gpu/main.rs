//! GPU buffers and `braid bench --memory`, against the stand-in runtimes in `tests-gpu/stand-in`.

mod bench;
mod buffers;
mod shakedown;

use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;

/// Each runtime's flag and library.
const RUNTIMES: [(&str, &str); 3] = [
    ("cuda", "libcuda.so.1"),
    ("hip", "libamdhip64.so.7"),
    ("ze", "libze_loader.so.1"),
];

/// A directory with all three runtimes.
static STAND_INS: LazyLock<PathBuf> = LazyLock::new(|| compile("NEW"));
/// The same, from before dma-buf.
static OLD_STAND_INS: LazyLock<PathBuf> = LazyLock::new(|| compile("OLD"));

fn compile(age: &str) -> PathBuf {
    let sources = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tests-gpu/stand-in");
    let directory = Path::new(env!("CARGO_TARGET_TMPDIR")).join(format!("stand-in-{age}"));
    std::fs::create_dir_all(&directory).unwrap();
    for (runtime, library) in RUNTIMES {
        // Renamed when whole, in case another run has the library loaded.
        let fresh = directory.join(std::process::id().to_string());
        let status = Command::new("cc")
            .args(["-shared", "-fPIC", "-Wall", "-Wextra", "-D", age, "-o"])
            .args([&fresh, &sources.join(format!("{runtime}.c"))])
            .status();
        assert!(status.expect("starting cc").success());
        std::fs::rename(fresh, directory.join(library)).unwrap();
    }
    directory
}

#[track_caller]
fn assert_says(text: &str, words: &str) {
    assert!(text.contains(words), "no {words:?} in: {text}");
}

//! Links the library with libibverbs' symbol versions, which NCCL asks for by name.

use std::env;
use std::path::Path;
use std::process::Command;

fn main() {
    let variable = |name| env::var(name).expect("Cargo sets it");
    let link = |argument: &str| println!("cargo::rustc-link-arg-cdylib={argument}");
    println!("cargo::rerun-if-changed=versions.map");

    // GNU ld refuses a second version script beside rustc's own. lld does not, and Rust ships it.
    let output = Command::new(variable("RUSTC"))
        .args(["--print", "sysroot"])
        .output()
        .expect("rustc runs");
    let sysroot = String::from_utf8_lossy(&output.stdout);
    let bundled = format!(
        "{}/lib/rustlib/{}/bin/gcc-ld",
        sysroot.trim(),
        variable("HOST")
    );
    if Path::new(&bundled).exists() {
        link(&format!("-B{bundled}"));
    }
    link("-fuse-ld=lld");
    link(&format!(
        "-Wl,--version-script={}/versions.map",
        variable("CARGO_MANIFEST_DIR")
    ));
    link("-Wl,-soname,libibverbs.so.1");
    // The background thread outlives any `dlclose`.
    link("-Wl,-z,nodelete");
}

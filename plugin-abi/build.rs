fn main() {
    // Hosts unload a plugin without telling it, and the monitor thread may still be saying goodbye.
    println!("cargo::rustc-cdylib-link-arg=-Wl,-z,nodelete");
    println!("cargo::rerun-if-changed=build.rs");
}

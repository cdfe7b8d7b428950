//! Which machine this is.

pub fn host_name() -> String {
    nix::unistd::gethostname().map_or("unknown".into(), |name| name.to_string_lossy().into_owned())
}

pub fn boot_id() -> String {
    let id = std::fs::read_to_string("/proc/sys/kernel/random/boot_id");
    id.unwrap_or_default().trim().into()
}

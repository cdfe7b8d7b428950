//! A child's environment.

use std::process::Command;

/// Keeps this process's `NCCL_*` and `RCCL_*` variables from a child.
pub fn forget_host_settings(command: &mut Command) {
    for (name, _) in std::env::vars_os() {
        if matches!(name.as_encoded_bytes(), [b'N' | b'R', b'C', b'C', b'L', ..]) {
            command.env_remove(name);
        }
    }
}

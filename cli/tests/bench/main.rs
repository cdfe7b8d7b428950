//! `braid bench`, run as a user runs it.

mod endings;
mod refusals;
mod sweeps;

use std::path::PathBuf;
use std::process::{Command, Output};

/// The command over TCP on loopback, with no inherited settings.
fn bench(flags: &str) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_braid"));
    command
        .arg("bench")
        .args(flags.split_whitespace())
        .env_clear()
        .env("NCCL_SOCKET_IFNAME", "lo")
        .env("NCCL_BRAID_TRANSPORT", "tcp");
    command
}

/// A dependency's cdylib, which Cargo leaves beside this test.
fn built_library(name: &str) -> PathBuf {
    std::env::current_exe().unwrap().with_file_name(name)
}

fn stdout_of_success(command: &mut Command) -> String {
    let output = command.output().unwrap();
    assert!(output.status.success(), "{output:?}");
    String::from_utf8(output.stdout).unwrap()
}

#[track_caller]
fn assert_fails_saying(output: &Output, words: &str) {
    let stderr = String::from_utf8_lossy(&output.stderr);
    assert!(matches!(output.status.code(), Some(1 | 2)), "{output:?}");
    assert!(stderr.contains(words), "no {words:?} in: {stderr}");
}

//! `braid bench` and `braid report`, run as a user runs them.

mod browser;
mod endings;
mod files;
mod help;
mod large_files;
mod launchers;
mod modes;
mod refusals;
mod report;
mod sweeps;

use std::path::{Path, PathBuf};
use std::process::{Command, Output};
use std::sync::LazyLock;

use braid_soft_fabric::{Fabric, install_library};
use serde_json::Value;

const BRAID: &str = env!("CARGO_BIN_EXE_braid");

/// Over TCP on loopback, with no inherited settings.
fn isolated(program: &str, words: &str) -> Command {
    let mut command = Command::new(program);
    command
        .args(words.split_whitespace())
        .env_clear()
        .envs(std::env::var_os("PATH").map(|path| ("PATH", path)))
        .env("NCCL_SOCKET_IFNAME", "lo")
        .env("NCCL_BRAID_TRANSPORT", "tcp");
    command
}

fn bench(flags: &str) -> Command {
    isolated(BRAID, &format!("bench {flags}"))
}

/// A dependency's cdylib, which Cargo leaves beside this test.
fn built_library(name: &str) -> PathBuf {
    std::env::current_exe().unwrap().with_file_name(name)
}

fn put_on_fabric<'a>(command: &'a mut Command, fabric: &Fabric) -> &'a mut Command {
    static VERBS: LazyLock<PathBuf> = LazyLock::new(|| {
        let verbs = Path::new(env!("CARGO_TARGET_TMPDIR")).join("bench-soft-fabric");
        install_library(&built_library("libsoft_fabric.so"), &verbs).unwrap();
        verbs
    });
    command
        .env("NCCL_BRAID_TRANSPORT", "verbs")
        .envs(fabric.env(&*VERBS))
}

/// The name that the spy gives its device.
const ODD_NAME: &str = "<b>&\"";

/// Another plugin: `spy.c`.
fn spy() -> &'static Path {
    static SPY: LazyLock<PathBuf> = LazyLock::new(|| wrapper("spy"));
    &SPY
}

/// Compiles `NAME.c`, a plugin that passes calls on to braid.
fn wrapper(name: &str) -> PathBuf {
    let library = Path::new(env!("CARGO_TARGET_TMPDIR")).join(format!("lib{name}.so"));
    // Renamed when whole, in case another run has the library loaded.
    let fresh = library.with_extension(std::process::id().to_string());
    let status = Command::new("cc")
        .args(["-shared", "-fPIC", "-Wall", "-Wextra", "-Werror", "-o"])
        .args([&fresh, &beside_tests(&format!("{name}.c"))])
        .arg(format!("-DINNER={:?}", built_library("libbraid_plugin.so")))
        .arg(concat!(
            "-I",
            env!("CARGO_MANIFEST_DIR"),
            "/../../plugin-abi/include"
        ))
        .arg("-ldl")
        .status();
    assert!(status.expect("starting cc").success());
    std::fs::rename(fresh, &library).unwrap();
    library
}

fn beside_tests(name: &str) -> PathBuf {
    let tests = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/bench");
    tests.join(name)
}

/// If `program` is missing, says so.
fn skipped_without(program: &str) -> bool {
    let path = std::env::var_os("PATH").unwrap_or_default();
    let is_missing = !std::env::split_paths(&path).any(|place| place.join(program).exists());
    if is_missing {
        braid_skip::lacking(format_args!("it needs {program}"));
    }
    is_missing
}

#[track_caller]
fn stdout_of_success(command: &mut Command) -> String {
    let output = command.output().unwrap();
    assert!(output.status.success(), "{command:?}: {output:?}");
    String::from_utf8(output.stdout).unwrap()
}

#[track_caller]
fn results(command: &mut Command) -> Value {
    serde_json::from_str(&stdout_of_success(command.arg("--json"))).unwrap()
}

fn items(list: &Value) -> &[Value] {
    list.as_array().unwrap()
}

fn number(figure: &Value) -> f64 {
    figure.as_f64().unwrap()
}

#[track_caller]
fn assert_says(text: &str, words: &str) {
    assert!(text.contains(words), "no {words:?} in: {text}");
}

#[track_caller]
fn assert_fails_saying(output: &Output, words: &str) {
    assert!(matches!(output.status.code(), Some(1 | 2)), "{output:?}");
    assert_says(&String::from_utf8_lossy(&output.stderr), words);
}

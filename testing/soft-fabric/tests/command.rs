//! `soft-fabric run`, and the life of a fabric's file.

use std::io::{BufRead, BufReader};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use braid_soft_fabric::shared::Mapping;
use braid_soft_fabric::{Config, Fabric, install_library};

/// The commands here never load the library, so any file will do.
fn lib_dir() -> PathBuf {
    let lib_dir = Path::new(env!("CARGO_TARGET_TMPDIR")).join("soft-fabric-command");
    install_library(
        &Path::new(env!("CARGO_MANIFEST_DIR")).join("Cargo.toml"),
        &lib_dir,
    )
    .unwrap();
    lib_dir
}

fn run(arguments: &[&str]) -> (Option<i32>, String) {
    let output = Command::new(env!("CARGO_BIN_EXE_soft-fabric"))
        .args(["run", "--lib-dir"])
        .arg(lib_dir())
        .args(arguments)
        .output()
        .unwrap();
    (
        output.status.code(),
        String::from_utf8([output.stdout, output.stderr].concat()).unwrap(),
    )
}

#[test]
fn the_command_gets_a_fabric_that_ends_with_it() {
    let script = r#"test -f "$SOFT_FABRIC" && echo "$SOFT_FABRIC $LD_LIBRARY_PATH"; exit 7"#;
    let (code, said) = run(&[
        "--paths=240,60",
        "--roce",
        "--placement",
        "Hash",
        "--",
        "sh",
        "-c",
        script,
    ]);
    let (file, search) = said.split_once(' ').unwrap();
    assert_eq!(code, Some(7));
    assert!(search.starts_with(lib_dir().to_str().unwrap()), "{said}");
    assert!(!Path::new(file).exists());
}

#[test]
fn the_firmware_time_reaches_the_fabric() {
    let mut child = Command::new(env!("CARGO_BIN_EXE_soft-fabric"))
        .args(["run", "--firmware-us", "2000", "--lib-dir"])
        .arg(lib_dir())
        .args(["--", "sh", "-c", r#"echo "$SOFT_FABRIC"; cat"#])
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .spawn()
        .unwrap();
    let file = BufReader::new(child.stdout.take().unwrap()).lines().next();
    let shared = Mapping::open(file.unwrap().unwrap().as_ref()).unwrap();
    assert!(child.wait().unwrap().success());
    assert_eq!(shared.firmware_ns.get(), 2_000_000);
}

#[test]
fn a_signal_reaches_the_command() {
    let (code, _) = run(&["--", "sh", "-c", "kill $PPID; exec sleep 20"]);
    assert_eq!(code, Some(128 + 15));
}

#[test]
fn mistakes_are_named() {
    let cases: [(&[&str], &str); 7] = [
        (
            &["--firmware-us", "2ms", "--", "true"],
            "--firmware-us takes",
        ),
        (&["--paths", "fast", "--", "true"], "`fast`"),
        (&["--delay-us", "-1", "--", "true"], "--delay-us"),
        (&["--devices", "17", "--", "true"], "1 to 16 devices"),
        (
            &["--lib-dir", "/nowhere", "--", "true"],
            "no libibverbs.so.1 in /nowhere",
        ),
        (&["--", "/nowhere/program"], "cannot run /nowhere/program"),
        (&["--"], "no command"),
    ];
    for (arguments, expected) in cases {
        let (code, said) = run(arguments);
        assert!(code == Some(2) && said.contains(expected), "{said}");
    }
}

#[test]
fn only_the_creator_removes_the_file() {
    let fabric = Fabric::create(&Config::default()).unwrap();
    let file = fabric.file().to_owned();
    assert_eq!(Fabric::open(&file).unwrap().counters().paths.len(), 1);
    assert!(file.exists());
    drop(fabric);
    assert!(!file.exists());
}

#[test]
fn another_file_is_not_taken_for_a_fabric() {
    let file = Path::new(env!("CARGO_TARGET_TMPDIR")).join("not-a-fabric");
    std::fs::write(&file, "text").unwrap();
    let error = Fabric::open(file).err().unwrap().to_string();
    assert!(error.contains("not a fabric"), "{error}");
}

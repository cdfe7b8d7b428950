//! Seconds of `make soak`, so that it keeps working. Too short to judge memory.

use std::process::Command;

use rstest::rstest;

use crate::scene::built;

#[rstest]
fn a_short_soak_passes(#[values("verbs", "tcp")] transport: &str) {
    let mut soak = Command::new(env!("CARGO_BIN_EXE_soak"));
    soak.args(["--duration", "6s", "--seed", "1", "--transport", transport]);
    let output = soak.arg("--build").arg(built("")).output().unwrap();
    let said = String::from_utf8_lossy(&output.stdout);
    assert!(output.status.success(), "{output:?}");
    let (_, totals) = said.split_once("passed: ").expect("a verdict");
    assert!(!totals.starts_with("0 messages"), "{said}");
}

//! The release library's instruction counts stay under their ceilings.
#![cfg(target_arch = "x86_64")]

use std::process::Command;

use crate::built;

/// Rows of `braid-compare`, about 3% above braid's count. Lower one when its count falls.
const CEILINGS: &[(&str, f64)] = &[
    ("instructions-2.21-64", 1385.0),
    ("instructions-2.21-turn-64", 1310.0),
    // Its paths are timed, and some runs take 200 more than the rest.
    ("instructions-2.21-128k", 1850.0),
    ("instructions-2.21-group", 872.0),
    ("test-send-2.21", 154.0),
    ("test-receive-2.21", 167.0),
    ("register-2.21-10", 767.0),
];

#[test]
fn the_counts_are_under_their_ceilings() {
    let profiles = tempfile::tempdir().unwrap();
    let output = Command::new(env!("CARGO_BIN_EXE_braid-compare"))
        .arg("--side=braid")
        .arg("--library")
        .arg(built("lib/libnccl-net-braid.so"))
        .arg("--soft-fabric")
        .arg(built("soft-fabric"))
        .arg("--profiles")
        .arg(profiles.path())
        .args(CEILINGS.iter().map(|(row, _)| row))
        .output()
        .unwrap();
    let table = String::from_utf8_lossy(&output.stdout);
    let complaints = String::from_utf8_lossy(&output.stderr);
    assert!(output.status.success(), "{table}{complaints}");
    for &(row, ceiling) in CEILINGS {
        let count = figure(&table, row).unwrap_or_else(|| panic!("no count for {row} in\n{table}"));
        assert!(
            count <= ceiling,
            "{row} takes {count} instructions, and its ceiling is {ceiling}:\n{table}\
             `make compare ROWS='--side braid {row}'` leaves a profile in build/profiles"
        );
    }
}

/// braid's figure follows the dash that stands for the peer's.
fn figure(table: &str, row: &str) -> Option<f64> {
    let mut lines = table.lines().map(str::split_whitespace);
    let words = lines.find(|words| words.clone().next() == Some(row))?;
    let figure = words.skip_while(|&word| word != "-").nth(1)?;
    figure.replace(',', "").parse().ok()
}

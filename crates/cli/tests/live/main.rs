//! `braid top`, `metrics` and `why`, beside real jobs and on a stored sample.

mod fleet;
mod jobs;
mod sample;
mod terminal;
mod why;

use std::io::Write;
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

/// With no inherited settings, over TCP on loopback.
fn braid(words: &str) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_braid"));
    command
        .args(words.split_whitespace())
        .env_clear()
        .env("NCCL_SOCKET_IFNAME", "lo")
        .env("NCCL_BRAID_TRANSPORT", "tcp");
    command
}

#[track_caller]
fn printed(command: &mut Command) -> String {
    let output = command.output().unwrap();
    assert!(output.status.success(), "{output:?}");
    String::from_utf8(output.stdout).unwrap()
}

/// Runs the command until what it prints is as wanted.
#[track_caller]
fn printed_once(command: &mut Command, is_wanted: impl Fn(&str) -> bool) -> String {
    let start = Instant::now();
    loop {
        let text = printed(command);
        if is_wanted(&text) {
            return text;
        }
        assert!(start.elapsed() < Duration::from_secs(60), "still:\n{text}");
        std::thread::sleep(Duration::from_millis(200));
    }
}

/// The sum of the series with this name whose lines have all the `labels`.
fn sum(metrics: &str, name: &str, labels: &[&str]) -> f64 {
    let fits = |line: &&str| {
        line.split(['{', ' ']).next() == Some(name)
            && labels.iter().all(|label| line.contains(label))
    };
    let value = |line: &str| line.rsplit(' ').next().unwrap().parse::<f64>().unwrap();
    metrics.lines().filter(fits).map(value).sum()
}

/// `None` if the test is to be skipped.
fn promtool() -> Option<Command> {
    let promtool = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../build/promtool/promtool");
    if !promtool.exists() {
        braid_skip::lacking("it needs promtool: run ci/install-promtool");
        return None;
    }
    Some(Command::new(promtool))
}

fn assert_promtool_accepts(metrics: &str) {
    let Some(mut check) = promtool() else { return };
    check
        .args(["check", "metrics"])
        .stdin(Stdio::piped())
        .stderr(Stdio::piped());
    let mut check = check.spawn().unwrap();
    check
        .stdin
        .take()
        .unwrap()
        .write_all(metrics.as_bytes())
        .unwrap();
    let output = check.wait_with_output().unwrap();
    assert!(output.status.success(), "{output:?}\n{metrics}");
}

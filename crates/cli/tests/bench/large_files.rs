//! `braid report` on large files, with its address space limited. The limit is small so that the
//! files can be: memory grows in step with them.

use std::fs::{self, File};
use std::io::Write;
use std::path::Path;
use std::process::{Command, Output, Stdio};

use serde_json::{Value, json};

use crate::report::sample;
use crate::{BRAID, assert_fails_saying, assert_says, isolated};

/// In KiB, of which the program itself takes about 30,000.
const ADDRESS_SPACE: usize = 80_000;

fn report(flags: &str) -> Command {
    let mut command = isolated("sh", "-c");
    let script = format!("ulimit -v {ADDRESS_SPACE} && exec \"$0\" report {flags} \"$@\"");
    command.args([&script, BRAID]);
    command
}

fn report_on(file: &Path, flags: &str) -> Output {
    report(flags).arg(file).output().unwrap()
}

/// The sample with one series, and `text` in place of what `pointer` names.
fn file_with(mut run: Value, pointer: &str, text: &str) -> tempfile::NamedTempFile {
    run["series"].as_array_mut().unwrap().truncate(1);
    *run.pointer_mut(pointer).unwrap() = json!("@");
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, run.to_string().replace("\"@\"", text)).unwrap();
    file
}

fn list(count: usize, item: impl Fn(usize) -> String) -> String {
    format!("[{}]", Vec::from_iter((0..count).map(item)).join(","))
}

#[test]
fn an_oversize_file_is_refused_unread() {
    let file = tempfile::NamedTempFile::new().unwrap();
    file.as_file().set_len((1 << 30) + 1).unwrap();
    assert_fails_saying(&report_on(file.path(), ""), "is over 1 GiB");
}

#[test]
fn a_pipe_is_read_up_to_the_limit_and_no_further() {
    let mut command = report("/dev/stdin");
    let mut reader = command
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .spawn()
        .unwrap();
    write!(reader.stdin.take().unwrap(), "{}", sample()).unwrap();
    let table = reader.wait_with_output().unwrap().stdout;
    assert_says(&String::from_utf8(table).unwrap(), "adaptive");

    let endless = File::open("/dev/zero").unwrap();
    let output = report("/dev/stdin").stdin(endless).output().unwrap();
    assert_fails_saying(&output, "is over 1 GiB");
}

#[test]
fn a_file_that_would_outgrow_memory_is_refused() {
    let settings = Vec::from_iter((0..500_000).map(|name| format!("\"{name}\":\"a\"")));
    let row = |size| format!(r#"{{"size":{size},"lane_bytes":[]}}"#);
    for (pointer, text) in [
        ("/command", list(1_500_000, |_| "\"a\"".into())),
        ("/setup/settings", format!("{{{}}}", settings.join(","))),
        ("/series/0/label", format!("\"{}\"", "\x7f".repeat(8 << 20))),
        ("/series/0/rows", list(300_000, row)),
        (
            "/series/0/rows/0/lane_bytes",
            list(5_000_000, |_| "1".into()),
        ),
        ("/series/0/pairs", list(1_100_000, |_| "[0,1,1,1]".into())),
    ] {
        let file = file_with(sample(), pointer, &text);
        assert_fails_saying(&report_on(file.path(), ""), "is too large: it would take");
    }
    let file = file_with(sample(), "/command", &"[".repeat(1000));
    assert_fails_saying(&report_on(file.path(), ""), "nested too deeply");
}

#[test]
fn a_long_name_in_many_rows_is_printed_but_makes_no_page() {
    let mut run = sample();
    run["series"][0]["label"] = json!("&".repeat(20_000));
    let row = |size| format!(r#"{{"size":{size},"latency_median_us":1,"lane_bytes":[]}}"#);
    let file = file_with(run, "/series/0/rows", &list(1000, row));
    assert_fails_saying(&report_on(file.path(), "--html -"), "the page is too large");
    assert!(report_on(file.path(), "--csv").status.success());
}

#[test]
fn a_run_of_all_pairs_opens_in_less_memory_than_its_text_and_figures_together() {
    const RANKS: usize = 720;
    let mut run = sample();
    run["setup"]["hosts"] = json!(vec!["node"; RANKS]);
    run["series"][0]["devices"] = json!(vec!["mlx5_0"; RANKS]);
    let pairs = list(RANKS * RANKS, |nth| {
        let (from, to) = (nth / RANKS, nth % RANKS);
        format!(
            r#"{{"from":{from},"to":{to},"megabytes_per_second":23456.78,"latency_median_us":3.456}}"#
        )
    });
    let output = report_on(file_with(run, "/series/0/pairs", &pairs).path(), "");
    assert!(output.status.success(), "{output:?}");
}

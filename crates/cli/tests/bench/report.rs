//! `braid report`, on `version-1.json`: a run on the soft fabric that is never to be changed.

use std::fs;
use std::process::Output;

use serde_json::{Value, json};

use crate::{
    BRAID, assert_fails_saying, assert_says, bench, beside_tests, isolated, items, number, results,
    stdout_of_success,
};

pub fn sample() -> Value {
    serde_json::from_slice(&fs::read(beside_tests("version-1.json")).unwrap()).unwrap()
}

/// The files are `a.json` and `b.json`.
fn report(files: &[String], flags: &str) -> Output {
    let directory = tempfile::tempdir().unwrap();
    let mut command = isolated(BRAID, &format!("report {flags}"));
    for (name, text) in ["a.json", "b.json"].into_iter().zip(files) {
        fs::write(directory.path().join(name), text).unwrap();
        command.arg(name);
    }
    let output = command.current_dir(&directory).output().unwrap();
    for (name, text) in ["a.json", "b.json"].into_iter().zip(files) {
        let after = fs::read_to_string(directory.path().join(name)).unwrap();
        assert!(after == *text, "{name} was overwritten");
    }
    output
}

#[track_caller]
pub fn shown(runs: &[&Value], flags: &str) -> String {
    let files: Vec<_> = runs.iter().map(ToString::to_string).collect();
    let output = report(&files, flags);
    assert!(output.status.success(), "{output:?}");
    String::from_utf8(output.stdout).unwrap()
}

fn edited(pointer: &str, value: Value) -> Value {
    let mut sample = sample();
    *sample.pointer_mut(pointer).unwrap() = value;
    sample
}

#[test]
fn the_stored_sample_gives_its_table_and_its_csv() {
    let stored = |name| fs::read_to_string(beside_tests(name)).unwrap();
    let mut command = isolated(BRAID, "report");
    let table = stdout_of_success(command.arg(beside_tests("version-1.json")));
    assert_eq!(table, stored("version-1.txt"));
    let (csv, old) = (shown(&[&sample()], "--csv"), stored("version-1.csv"));
    assert_eq!(csv.lines().count(), old.lines().count());
    for (line, old) in csv.lines().zip(old.lines()) {
        assert!(line.starts_with(old), "{line} is no longer {old}");
    }
}

#[test]
fn a_run_still_writes_every_field_of_version_1() {
    fn compare(stored: &Value, fresh: &Value, place: &str) {
        match (stored, fresh) {
            (Value::Object(_), _) if place.ends_with("settings") => assert!(fresh.is_object()),
            (Value::Object(fields), _) => fields.iter().for_each(|(name, stored)| {
                let place = format!("{place}/{name}");
                compare(stored, fresh.get(name).expect(&place), &place);
            }),
            (Value::Array(stored), _) => compare(&stored[0], &fresh[0], place),
            (Value::Null, _) => {}
            // A loaded machine may not have replaced the lane in time.
            (_, Value::Null) => assert!(place.ends_with("restored_seconds"), "{place}"),
            _ => assert_eq!(
                std::mem::discriminant(stored),
                std::mem::discriminant(fresh)
            ),
        }
    }
    let flags = "--ranks 4 --policy even --duration 5ms --max-size 16 --drill 30ms";
    let fresh = results(&mut bench(flags));
    assert_eq!(fresh["format"], "braid-bench");
    assert_eq!(fresh["version"], 1);
    compare(&sample(), &fresh, "");
}

#[test]
fn a_file_may_have_been_through_an_editor_or_a_later_braid() {
    let mut later = sample();
    later["series"][0]["rows"][0]["added_later"] = json!([1]);
    let text = format!("\u{feff}{later:#}\n\n").replace('\n', "\r\n");
    let output = report(&[text], "");
    assert_eq!(output.stdout, shown(&[&sample()], "").as_bytes());
}

#[test]
fn a_damaged_file_is_named_with_its_fault() {
    let whole = sample().to_string();
    let with = |pointer, value| edited(pointer, value).to_string();
    #[rustfmt::skip]
    let cases = [
        (String::new(), "is empty"),
        (whole[..whole.len() / 2].into(), "is damaged: EOF while parsing"),
        (whole.repeat(2), "is damaged: trailing characters"),
        ("size,bandwidth\n".into(), "is not a results file"),
        ("{\"version\": 1}".into(), "is not a results file"),
        (with("/version", json!(2)), "has format version 2, and this braid reads up to 1"),
        (with("/series", json!([])), "is damaged: it has no series"),
        (with("/series/0/rows/0/size", json!("big")), "is damaged: invalid type"),
        (with("/series/0/pairs/0/to", json!(4)), "is damaged: in series 'even': there is no rank 4"),
        (with("/series/1/rows/0/latency_p99_us", json!(-1)), "is damaged: in series 'adaptive'"),
    ];
    for (text, words) in cases {
        let output = report(&[whole.clone(), text], "");
        assert_fails_saying(&output, &format!("b.json {words}"));
        assert_eq!(output.stdout, b"");
    }
    assert_fails_saying(&report(&[], "none.json"), "cannot read none.json");
}

#[test]
fn a_page_never_replaces_a_results_file() {
    let files = [sample().to_string(), sample().to_string()];
    assert_fails_saying(&report(&files, "--html"), "a.json looks like a results");
}

#[test]
fn two_runs_are_compared_size_by_size() {
    let mut after = edited("/setup/settings/NCCL_BRAID_TRANSPORT", json!("auto"));
    after["series"].as_array_mut().unwrap().reverse();
    let row = &mut after["series"][0]["rows"][1];
    row["megabytes_per_second"] = json!(number(&row["megabytes_per_second"]) / 2.0);
    row["latency_p99_us"] = json!(number(&row["latency_p99_us"]) * 3.0);

    let table = shown(&[&sample(), &after], "");
    assert_says(&table, "NCCL_BRAID_TRANSPORT: verbs in A, auto in B");
    let rows = table.lines().filter(|line| line.contains("KiB"));
    let ratios = rows.map(|row| {
        let cells: Vec<_> = row.split_whitespace().collect();
        [2, 5, 8, 11].map(|column| cells[column]).join(" ")
    });
    let (even, changed) = ("even 1.00 1.00 1.00", "adaptive 0.50 1.00 3.00");
    let expected = [even, "adaptive 1.00 1.00 1.00", even, changed];
    assert_eq!(ratios.collect::<Vec<_>>(), expected);

    for series in 0..2 {
        after["series"][series]["rows"] = json!([{"size": 1, "lane_bytes": []}]);
    }
    let output = report(&[sample().to_string(), after.to_string()], "");
    assert_fails_saying(&output, "have no message size in common");
}

#[test]
fn names_stay_text_in_a_spreadsheet_and_on_a_terminal() {
    let mut run = edited("/series/0/label", json!("=SUM(A1,\"x\")"));
    run["series"][0]["plugin"] = json!(" @home");
    run["series"][0]["devices"][0] = json!("\u{1b}[2J\nmlx5_0");

    let csv = shown(&[&run], "--csv");
    let rows = items(&run["series"][0]["rows"]).len();
    assert_eq!(csv.lines().count(), 1 + 2 * rows);
    let mut reader = csv::Reader::from_reader(csv.as_bytes());
    let first = reader.records().next().unwrap().unwrap();
    let expected = ["'=SUM(A1,\"x\")", "' @home", "verbs", "\\u{1b}[2J\\nmlx5_0"];
    assert_eq!(first.iter().take(4).collect::<Vec<_>>(), expected);

    for table in [shown(&[&run], ""), shown(&[&run, &sample()], "")] {
        assert!(!table.contains('\u{1b}'), "{table}");
    }
    assert_says(&shown(&[&run], ""), expected[3]);
}

#[test]
fn the_page_flags_a_lane_that_lags_and_no_other() {
    let flags = |last_lane: u64| {
        let sample = |step: u64| json!({"seconds": step, "lane_bytes": [100 * step, 90 * step, 0, last_lane * step]});
        let run = edited("/series/0/timeline/samples", (0..6).map(sample).collect());
        shown(&[&run], "--html -").matches("Slow: lane 3. ").count()
    };
    assert_eq!(flags(20), flags(60) + 1);
}

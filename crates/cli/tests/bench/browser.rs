//! The page, as Chromium draws it.

use std::fs;

use serde_json::{Value, json};

use crate::report::{sample, shown};
use crate::{
    ODD_NAME, assert_says, bench, beside_tests, isolated, items, number, skipped_without, spy,
    stdout_of_success,
};

/// What `browser.html` finds. No page may fetch or run anything, or be wider than its window.
fn look_at(page: &str) -> Value {
    let directory = tempfile::tempdir().unwrap();
    let viewer = directory.path().join("viewer.html");
    fs::write(directory.path().join("page.html"), page).unwrap();
    fs::copy(beside_tests("browser.html"), &viewer).unwrap();
    let mut chromium = isolated(
        "timeout",
        "120 chromium --headless --disable-gpu --disable-quic --no-first-run --disable-sync \
         --disable-background-networking --disable-component-update --no-proxy-server \
         --allow-file-access-from-files --user-data-dir=profile --dump-dom",
    );
    chromium
        .arg("--host-resolver-rules=MAP * ~NOTFOUND")
        .args(nix::unistd::geteuid().is_root().then_some("--no-sandbox"))
        .arg(&viewer)
        .current_dir(&directory)
        .env("HOME", directory.path());
    let dump = stdout_of_success(&mut chromium);
    let (_, rest) = dump.split_once("<body><pre>").expect(&dump);
    let seen: Value = serde_json::from_str(rest.split_once("</pre>").unwrap().0).unwrap();
    assert_eq!(seen["strangers"], 0);
    assert_eq!(seen["overflows"], json!([false, false]));
    seen
}

#[track_caller]
fn assert_near(found: &Value, due: &[f64], slack: impl Fn(f64) -> f64) {
    assert_eq!(items(found).len(), due.len());
    for (found, &due) in items(found).iter().map(number).zip(due) {
        assert!((found - due).abs() <= slack(due), "{found} for {due}");
    }
}

#[test]
fn the_plots_show_the_figures() {
    if skipped_without("chromium") {
        return;
    }
    let mut run = sample();
    for pair in run["series"][0]["pairs"].as_array_mut().unwrap() {
        let is_bad = pair["from"] == 3 && pair["to"] == 1;
        pair["megabytes_per_second"] = json!(if is_bad { 10 } else { 100 });
    }
    let seen = look_at(&shown(&[&run], "--html -"));

    for (nth, series) in items(&run["series"]).iter().enumerate() {
        let column = |name: &str| -> Vec<_> {
            let rows = items(&series["rows"]).iter();
            rows.map(|row| number(&row[name])).collect()
        };
        let bandwidth = column("megabytes_per_second");
        assert_near(&seen["bandwidth"][nth], &bandwidth, |due| due * 0.03);
        let latency = column("latency_median_us");
        assert_near(&seen["latency"][nth], &latency, |due| due * 0.03);

        // A band's area is its lane's share, averaged over time.
        let samples = items(&series["timeline"]["samples"]);
        let length = number(&samples[samples.len() - 1]["seconds"]);
        let mut areas = [0.0; 4];
        for (earlier, later) in samples.iter().zip(&samples[1..]) {
            let grown = |of: &dyn Fn(&Value) -> &Value| number(of(later)) - number(of(earlier));
            let bytes = [0, 1, 2, 3].map(|lane| grown(&|sample| &sample["lane_bytes"][lane]));
            let weight = grown(&|sample| &sample["seconds"]) / length;
            for (area, own) in areas.iter_mut().zip(bytes) {
                *area += weight * own / bytes.iter().sum::<f64>().max(1.0);
            }
        }
        assert_near(&seen["shares"][nth], &areas, |_| 0.03);
        let killed = format!("lane {} killed", series["drill"]["lane"]);
        assert!(items(&seen["marks"]).contains(&json!(killed)), "{seen}");
    }

    let cells = items(&seen["cells"][0]);
    let cell = |pair: &str| {
        let is_it = |cell: &&Value| cell["title"].as_str().unwrap().starts_with(pair);
        cells.iter().find(is_it).expect(pair)
    };
    let bad = cell("rank 3 to rank 1: 10.0 MB/s");
    let alike = cells.iter().filter(|cell| cell["fill"] == bad["fill"]);
    assert_eq!((cells.len(), alike.count()), (12, 1));
    assert_eq!(bad["y"], cell("rank 3 to rank 0")["y"]);
    assert_eq!(bad["x"], cell("rank 0 to rank 1")["x"]);
    assert_says(seen["slowest"][0].as_str().unwrap(), "rank 3 (");
    assert_says(seen["slowest"][1].as_str().unwrap(), "rank 1 (");
}

#[test]
fn one_bad_pair_among_many_ranks_still_shows() {
    if skipped_without("chromium") {
        return;
    }
    const RANKS: usize = 66;
    let mut run = sample();
    run["setup"]["hosts"] = json!(vec!["node"; RANKS]);
    run["series"].as_array_mut().unwrap().truncate(1);
    run["series"][0]["devices"] = json!(vec!["mlx5_0"; RANKS]);
    let pair = |nth| {
        let (from, to) = (nth / RANKS, nth % RANKS);
        let rate = if (from, to) == (5, 65) { 1 } else { 9 };
        json!({"from": from, "to": to, "megabytes_per_second": rate})
    };
    run["series"][0]["pairs"] = (0..RANKS * RANKS).map(pair).collect();
    let seen = look_at(&shown(&[&run], "--html -"));
    let cells = items(&seen["cells"][0]);
    let odd = cells.iter().filter(|cell| cell["fill"] != cells[0]["fill"]);
    let odd: Vec<_> = odd.map(|cell| &cell["title"]).collect();
    assert_eq!(cells.len(), 33 * 33);
    assert_eq!(odd, ["rank 5 to rank 65: 1.00 MB/s"]);
}

#[test]
fn a_device_with_an_odd_name_stays_text() {
    if skipped_without("chromium") {
        return;
    }
    let script = "</style></code><script>document.body.remove()</script>";
    let mut command = bench("--ranks 4 --iterations 5 --max-size 64 --html - --plugin");
    let page = stdout_of_success(command.arg(spy()).env("NCCL_REMARK", script));
    let seen = look_at(&page);
    let text = seen["text"].as_str().unwrap();
    assert_says(text, &format!("device 0 ({ODD_NAME})"));
    assert_says(text, &format!("NCCL_REMARK={script}"));
    assert_says(seen["slowest"][0].as_str().unwrap(), ODD_NAME);
    assert_eq!(items(&seen["bandwidth"][0]).len(), 3);
}

#[test]
fn a_comparison_draws_both_runs_and_marks_what_got_worse() {
    if skipped_without("chromium") {
        return;
    }
    let mut after = sample();
    after["series"][0]["devices"][0] = json!(ODD_NAME);
    after["command"] = json!(["braid", "--json", "it's $(mine)"]);
    for (figure, factor) in [("megabytes_per_second", 0.5), ("latency_p99_us", 0.25)] {
        let figure = &mut after["series"][1]["rows"][0][figure];
        *figure = json!(number(figure) * factor);
    }
    let seen = look_at(&shown(&[&sample(), &after], "--html -"));
    assert_eq!(items(&seen["bandwidth"]).len(), 4);
    assert_eq!(seen["worse"], json!(["0.50"]));
    let text = seen["text"].as_str().unwrap();
    assert_says(text, ODD_NAME);
    assert_says(text, r"braid --json 'it'\''s $(mine)'");
}

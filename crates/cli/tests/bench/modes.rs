//! Each kind of traffic is what its flag says.

use braid_soft_fabric::Fabric;
use serde_json::{Value, json};

use crate::report::shown;
use crate::{
    assert_says, bench, items, number, put_on_fabric, results, spy, stdout_of_success, wrapper,
};

fn pairs(results: &Value) -> Vec<[u64; 2]> {
    let ends = |pair: &Value| ["from", "to"].map(|end| pair[end].as_u64().unwrap());
    let pairs = items(&results["series"][0]["pairs"]).iter();
    let mut pairs: Vec<_> = pairs.map(ends).collect();
    pairs.sort_unstable();
    pairs
}

fn lane_total(row: &Value) -> f64 {
    items(&row["lane_bytes"]).iter().map(number).sum()
}

#[test]
fn the_plugin_is_driven_as_the_flags_say() {
    #[rustfmt::skip]
    let cases = [
        ("flood", 1, "44 sends, 8 in flight, refilled, 8 buffers, 0 registered"),
        ("flood --no-warm-up", 1, "40 sends, 8 in flight, refilled, 8 buffers"),
        ("flood --completion blocking", 1, "44 sends, 1 in flight, drained, 1 buffers"),
        ("flood --completion BULK --in-flight 5", 1, "44 sends, 5 in flight, drained, 5 buffers"),
        ("flood --buffers 13", 1, "44 sends, 8 in flight, refilled, 13 buffers"),
        // The marks that end a run take their turn too.
        ("flood --register per-use --no-warm-up", 1, "8 buffers, 48 registered singly"),
        ("flood --duplex", 2, "44 sends, 8 in flight, refilled, 8 buffers"),
        ("ping-pong", 2, "44 sends"),
    ];
    for (flags, senders, words) in cases {
        let output = bench(&format!("--only {flags}"))
            .args("--iterations 40 --min-size 1000 --max-size 1000 --check --plugin".split(' '))
            .arg(spy())
            .env("SPY_SIZE", "1000")
            .output()
            .unwrap();
        assert!(output.status.success(), "{flags}: {output:?}");
        let said = String::from_utf8(output.stderr).unwrap();
        assert_eq!(said.lines().count(), senders, "{flags}: {said}");
        said.lines().for_each(|line| assert_says(line, words));
    }
}

#[test]
fn every_style_at_once_carries_checked_bytes_on_verbs() {
    let fabric = Fabric::create(&"unlimited,unlimited".parse().unwrap()).unwrap();
    for op in ["send", "put", "get"] {
        let mut command = bench(
            "--duplex --completion bulk --register per-use --buffers 11 --check --iterations 30 \
             --min-size 70001 --max-size 70001",
        );
        let results = results(put_on_fabric(command.args(["--op", op]), &fabric));
        let series = &results["series"][0];
        assert_eq!(series["transport"], "verbs");
        assert!(lane_total(&series["rows"][0]) >= 30.0 * 70001.0, "{series}");
    }
    assert_eq!(fabric.counters().violations, 0);
}

#[test]
fn each_pairing_measures_its_pairs() {
    let all = [[0, 1], [0, 2], [1, 0], [1, 2], [2, 0], [2, 1]];
    for (flags, expected) in [
        ("--ranks 1", &[[0, 0]][..]),
        ("--ranks 3", &[[0, 1], [2, 2]]),
        ("--ranks 4 --pairing halves", &[[0, 2], [1, 3]]),
        ("--ranks 3 --pairing first-last", &[[0, 2]]),
        ("--ranks 3 --pairing all", &all),
        ("--ranks 3 --pairing all --op put", &all),
        ("--ranks 1 --op get", &[[0, 0]]),
    ] {
        let results = results(&mut bench(&format!(
            "{flags} --check --iterations 5 --max-size 32"
        )));
        assert_eq!(pairs(&results), expected, "{flags}");
        let series = &results["series"][0];
        let rates = items(&series["pairs"]).iter();
        let rates = rates.map(|pair| number(&pair["megabytes_per_second"]));
        let least = rates.reduce(f64::min).unwrap();
        let row = &series["rows"][1];
        assert!(least > 0.0 && number(&row["latency_p99_us"]) > 0.0, "{row}");
        if expected.len() > 1 {
            assert_eq!(row["slowest"]["megabytes_per_second"], least, "{series}");
        }
    }
}

#[test]
fn a_list_of_devices_is_dealt_to_the_ranks() {
    let mut config: braid_soft_fabric::Config = "unlimited".parse().unwrap();
    config.devices = 2;
    let fabric = Fabric::create(&config).unwrap();
    let mut command = bench("--ranks 3 --device 1,0 --iterations 1 --max-size 16");
    let results = results(put_on_fabric(&mut command, &fabric));
    let devices = &results["series"][0]["devices"];
    assert_eq!(*devices, json!(["soft1", "soft0", "soft1"]));
    assert_says(&shown(&[&results], ""), "device 1 (soft1) and 1 more, ");
}

#[test]
fn every_operation_runs_checked_on_both_transports() {
    let fabric = Fabric::create(&"unlimited,unlimited".parse().unwrap()).unwrap();
    let range = "--min-size 64K --max-size 100K";
    for transport in ["TCP", "verbs"] {
        for (op, flags, sizes) in [
            ("put", range, &[65536, 102400][..]),
            ("get", range, &[65536, 102400]),
            ("atomic", "", &[8]),
            ("barrier", "", &[0]),
            ("allreduce", range, &[65536, 102400]),
        ] {
            let mut command = bench(&format!(
                "--op {op} {flags} --ranks 3 --check --iterations 6"
            ));
            if transport == "verbs" {
                put_on_fabric(&mut command, &fabric);
            }
            let results = results(&mut command);
            let series = &results["series"][0];
            assert_eq!(results["setup"]["operation"], op);
            assert_eq!(series["transport"], transport);
            assert_eq!(items(&series["rows"]).len(), sizes.len());
            for (row, &size) in items(&series["rows"]).iter().zip(sizes) {
                assert_eq!(row["size"], size);
                assert!(number(&row["messages_per_second"]) > 0.0, "{row}");
                let median = number(&row["latency_median_us"]);
                assert!(0.0 < median && median <= number(&row["latency_p99_us"]));
            }
        }
    }
    assert_eq!(fabric.counters().violations, 0);
}

#[test]
fn a_drill_kills_a_lane_and_loses_no_byte() {
    let fabric = Fabric::create(&"100,100,100".parse().unwrap()).unwrap();
    let directory = tempfile::tempdir().unwrap();
    let file = directory.path().join("drill.json");
    for on_verbs in [false, true] {
        let mut command = bench("--drill 600ms --lanes 3 --iterations 2 --min-size 256K");
        command.args(["--max-size", "256K", "--json"]).arg(&file);
        if on_verbs {
            put_on_fabric(&mut command, &fabric);
        }
        let output = command.output().unwrap();
        assert!(output.status.success(), "{output:?}");
        let results: Value = serde_json::from_slice(&std::fs::read(&file).unwrap()).unwrap();
        let drill = &results["series"][0]["drill"];
        let [table, log] = [&output.stdout, &output.stderr].map(|all| String::from_utf8_lossy(all));
        let lane = format!("lane {}", drill["lane"]);
        assert_says(&table, &format!("{lane} from rank 0 to rank 1 killed at"));
        // The plugin's own word for it.
        assert_says(&log, "a drill killed it");

        let last = items(&drill["timeline"]["samples"]).last().unwrap();
        let killed = number(&drill["killed_seconds"]);
        let draining = number(&drill["timeline"]["draining_seconds"]);
        assert!(killed >= 0.2 && draining >= killed + 0.4, "{drill}");
        assert!(draining <= number(&last["seconds"]), "{drill}");
        assert!(lane_total(last) >= number(&drill["verified_bytes"]));
    }
    assert_eq!(fabric.counters().violations, 0);
}

#[test]
fn lanes_that_open_during_a_run_are_counted() {
    let growing = wrapper("growing");
    let run = |flags: &str| {
        let mut command = bench("--only flood --no-warm-up --min-size 32K --max-size 32K");
        command.args(flags.split(' ')).arg("--plugin").arg(&growing);
        results(command.args(["--lanes", "3", "--policy", "even"]))["series"][0].take()
    };
    let assert_holds = |timeline: &Value, bytes: f64| {
        let samples = items(&timeline["samples"]);
        let has_all = |sample: &Value| items(&sample["lane_bytes"]).len() == 3;
        assert!(samples.iter().all(has_all), "{timeline}");
        assert!(lane_total(samples.last().unwrap()) >= bytes, "{timeline}");
    };

    let series = run("--iterations 100");
    let bytes = 100.0 * 32768.0;
    assert!(lane_total(&series["rows"][0]) >= bytes, "{series}");
    assert_holds(&series["timeline"], bytes);

    let drill = &run("--iterations 2 --drill 600ms")["drill"];
    assert_holds(&drill["timeline"], number(&drill["verified_bytes"]));
}

#[test]
fn a_run_with_one_measurement_has_only_its_columns() {
    let table = |flags| stdout_of_success(bench(flags).args(["--iterations=1", "--max-size=16"]));
    let (flood, ping_pong) = (table("--only flood"), table("--only ping-pong"));
    assert!(flood.contains("MB/s") && !flood.contains("p99"), "{flood}");
    assert!(ping_pong.contains("p99") && !ping_pong.contains("MB/s"));
}

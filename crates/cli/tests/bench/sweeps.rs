use braid_soft_fabric::Fabric;

use crate::{assert_says, bench, built_library, put_on_fabric, spy, stdout_of_success};

/// Each row's size, and its other cells.
fn rows(table: &str) -> Vec<(String, Vec<&str>)> {
    let rows = table.lines().skip(4).take_while(|line| !line.is_empty());
    rows.map(|line| {
        let mut words: Vec<_> = line.split_whitespace().collect();
        let cells = words.split_off(2);
        (words.join(" "), cells)
    })
    .collect()
}

fn sizes(flags: &str) -> Vec<String> {
    let table = stdout_of_success(&mut bench(flags));
    rows(&table).into_iter().map(|(size, _)| size).collect()
}

fn numbers(cells: &[&str]) -> Vec<f64> {
    let number = |cell: &&str| cell.replace(',', "").parse().unwrap();
    cells.iter().map(number).collect()
}

#[test]
fn the_default_sweep_checks_every_size_and_names_what_carried_it() {
    let table = stdout_of_success(&mut bench("--check --iterations 20 --lanes 3"));
    let title = "braid over TCP, device 0 (lo), 3 lanes, 2 local ranks, 8 in flight\n";
    assert!(table.starts_with(title), "{table}");
    assert!(table.contains("Every byte arrived intact"), "{table}");
    let rows = rows(&table);
    assert_eq!(
        (rows.len(), &*rows[0].0, &*rows[17].0),
        (18, "16 B", "2 MiB")
    );
    for (_, cells) in rows {
        let [_, rate, median, p99, ref shares @ ..] = numbers(&cells)[..] else {
            panic!("{table}");
        };
        assert!(rate > 0.0 && median > 0.0 && p99 >= median, "{table}");
        assert_eq!(shares.len(), 3, "{table}");
        assert!((shares.iter().sum::<f64>() - 100.0).abs() <= 1.5, "{table}");
    }
}

#[test]
fn sizes_double_and_the_largest_is_always_included() {
    assert_eq!(
        sizes("--duration 5ms --check --min-size 3k --max-size 13KiB"),
        ["3 KiB", "6 KiB", "12 KiB", "13 KiB"]
    );
}

#[test]
fn sizes_grow_by_at_most_the_largest_step() {
    assert_eq!(
        sizes("--iterations 1 --min-size 1K --max-size 11k --max-step 3KiB"),
        ["1 KiB", "2 KiB", "4 KiB", "7 KiB", "10 KiB", "11 KiB"]
    );
}

#[test]
fn another_plugin_runs_beside_braids_policies() {
    let mut command = bench("--iterations 5 --max-size 16 --policy even,cast --plugin built-in");
    let table = stdout_of_success(command.arg("--plugin").arg(spy()));
    assert_says(&table, "built-in cast: braid over TCP, device 0 (lo)");
    assert_says(&table, "libspy.so: spy, device 0 (<b>&\")\n");
    let rows = table.lines().filter_map(|line| line.split_once("16 B  "));
    let labels: Vec<_> = rows.map(|(_, cells)| cells[..13].trim()).collect();
    assert_eq!(labels, ["built-in even", "built-in cast", "libspy.so"]);
}

#[test]
fn a_default_size_gives_way_to_the_other_end() {
    assert_eq!(sizes("--iterations 1 --max-size 1"), ["1 B"]);
    assert_eq!(sizes("--iterations 1 --min-size 3m"), ["3 MiB"]);
}

#[test]
fn the_smallest_and_largest_windows_carry_checked_bytes() {
    for in_flight in [1, 256] {
        let flags = format!("--check --iterations 300 --max-size 17 --in-flight {in_flight}");
        assert_eq!(sizes(&flags), ["16 B", "17 B"]);
    }
}

#[test]
fn a_library_runs_two_policies_side_by_side_on_verbs() {
    let fabric = Fabric::create(&"240,240,240,10".parse().unwrap()).unwrap();
    let mut command = bench("--min-size 512K --max-size 512K --iterations 12 --lanes 4 --check");
    let output = put_on_fabric(&mut command, &fabric)
        .args([
            "--policy",
            " Even,,cast,even",
            "--plugin",
            "libbraid_plugin.so",
        ])
        .current_dir(built_library(""))
        .env("NCCL_IB_SPLIT_DATA_ON_QPS", "1")
        .env("NCCL_DEBUG", "info")
        .output()
        .unwrap();
    assert!(output.status.success(), "{output:?}");
    let [table, log] = [output.stdout, output.stderr].map(|text| String::from_utf8(text).unwrap());
    assert!(
        log.contains("policy even") && log.contains("policy cast"),
        "{log}"
    );
    assert!(
        table.starts_with("braid over verbs, device 0 (soft0), 4 lanes"),
        "{table}"
    );
    let [(_, even), (_, cast)] = &rows(&table)[..] else {
        panic!("{table}");
    };
    assert_eq!((even[0], cast[0]), ("even", "cast"));
    assert_eq!(even[5..], ["25"; 4], "{table}");
    // A loaded machine can only lower the figure: a quarter of the bytes take the slow path.
    assert!(numbers(&even[1..2])[0] <= 40.5, "{table}");
    assert_eq!(fabric.counters().violations, 0);
}

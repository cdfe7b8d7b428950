//! Rollups, alert rules and the dashboard.

use std::fs;

use serde_json::{Value, json};
use tempfile::tempdir;

use crate::sample::{SAMPLE, directory, reader};
use crate::{assert_promtool_accepts, braid, printed, promtool, sum};

/// Eight ranks with a NIC and sixteen peers each. Only `mlx5_3` has lanes down.
fn rollups() -> String {
    let rank = |rank| {
        let mut snapshot: Value = serde_json::from_str(SAMPLE).unwrap();
        let mut link = snapshot["links"][0].take();
        link["ends"]["device"] = json!(format!("mlx5_{rank}"));
        link["lanes"][1]["down"] = json!(u8::from(rank == 3));
        let to_peer = |peer| {
            link["ends"]["peer"] = json!(format!("peer{peer}"));
            link.clone()
        };
        snapshot["links"] = (0..16).map(to_peer).collect();
        snapshot.to_string()
    };
    let texts = Vec::from_iter((0..8).map(rank));
    let root = directory(&Vec::from_iter(texts.iter().map(String::as_str)));
    printed(&mut reader("metrics --max-processes 0", &root))
}

#[test]
fn a_hundred_series_tell_which_of_eight_ports_is_bad() {
    let text = rollups();
    assert!(text.lines().filter(|it| !it.starts_with('#')).count() <= 100);
    let faulty = |labels: &[&str]| sum(&text, "braid_nic_faulty_peers", labels);
    assert_eq!([faulty(&["mlx5_3"]), faulty(&[])], [16.0; 2]);
    assert_promtool_accepts(&text);
}

#[test]
fn the_rules_and_the_dashboard_use_only_rollups() {
    let series = rollups();
    for what in ["rules", "Dashboard"] {
        let text = printed(&mut braid(&format!("metrics --print {what}")));
        let words = text.split(|it: char| !it.is_alphanumeric() && it != '_');
        let names = Vec::from_iter(words.filter(|it| it.starts_with("braid_")));
        assert!(
            names.len() > 5 && names.iter().all(|it| series.contains(&format!("\n{it}{{"))),
            "{names:?}"
        );
    }
    let dashboard: Value =
        serde_json::from_str(&printed(&mut braid("metrics --print dashboard"))).unwrap();
    let panels = dashboard["panels"].as_array().unwrap().iter();
    let rules = panels.map(|it| json!({"record": "panel", "expr": it["targets"][0]["expr"]}));
    let place = tempdir().unwrap();
    let file = place.path().join("panels.yml");
    fs::write(
        &file,
        json!({"groups": [{"name": "all", "rules": Vec::from_iter(rules)}]}).to_string(),
    )
    .unwrap();
    promtool().map(|mut it| printed(it.args(["check", "rules", "--lint=none"]).arg(file)));
}

#[test]
fn the_rules_fire_for_faults_and_only_for_them() {
    let place = tempdir().unwrap();
    printed(braid("metrics --print rules -o braid.yml").current_dir(&place));
    fs::write(place.path().join("test.yml"), include_str!("alerts.yml")).unwrap();
    promtool().map(|mut it| printed(it.args(["test", "rules", "test.yml"]).current_dir(&place)));
}

#[test]
fn top_counts_a_lane_once_when_it_sees_both_ends() {
    let mut mirror: Value = serde_json::from_str(SAMPLE).unwrap();
    let own = std::mem::replace(&mut mirror["origin"]["host"], json!("node2"));
    for list in ["links", "connections"] {
        let ends = &mut mirror[list][0]["ends"];
        (ends["direction"], ends["peer"]) = (json!("receive"), own.clone());
    }
    let mirror = mirror.to_string();
    for texts in [&[SAMPLE, &mirror][..], &[&mirror]] {
        let top = printed(&mut reader("top", &directory(texts)));
        let job = Vec::from_iter(top.lines().nth(1).unwrap().split_whitespace());
        assert_eq!(
            (job[5], top.matches("has 1 lane down").count()),
            ("1", 1),
            "{top}"
        );
    }
}

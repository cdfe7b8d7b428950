//! The commands on stored counters of format 1. Every later release must read them.

use std::fs::{self, File};
use std::io::Write;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::Path;
use std::process::Command;
use std::time::{Duration, SystemTime};

use serde_json::Value;
use tempfile::{TempDir, tempdir};

use crate::{assert_promtool_accepts, braid, printed, sum};

pub const SAMPLE: &str = include_str!("counters-1.json");

/// One folder for each text, written so late that its process seems to be running throughout.
pub fn directory(texts: &[&str]) -> TempDir {
    let root = tempdir().unwrap();
    for (number, text) in texts.iter().enumerate() {
        let folder = root.path().join(format!("braid-live-{number}-0badf00d"));
        fs::create_dir(&folder).unwrap();
        let mut file = File::create(folder.join("counters.json")).unwrap();
        file.write_all(text.as_bytes()).unwrap();
        file.set_modified(SystemTime::now() + Duration::from_secs(3600))
            .unwrap();
    }
    root
}

pub fn reader(words: &str, root: &TempDir) -> Command {
    let mut command = braid(words);
    command.args(["--all-hosts", "--dir"]).arg(root.path());
    command
}

/// `UPDATE_DOCS=1` rewrites the outputs. Series and fields may be added, but not changed.
#[test]
fn the_sample_is_shown_as_pinned() {
    let root = directory(&[SAMPLE]);
    for (words, file) in [("top", "top-1.txt"), ("metrics", "metrics-1.prom")] {
        let text = printed(&mut reader(words, &root));
        let lines = text
            .lines()
            .filter(|line| !line.starts_with("braid_build_info"));
        let text: String = lines.flat_map(|line| [line, "\n"]).collect();
        let file = Path::new(env!("CARGO_MANIFEST_DIR"))
            .join("tests/live")
            .join(file);
        if std::env::var_os("UPDATE_DOCS").is_some() {
            fs::write(&file, &text).unwrap();
        }
        assert_eq!(text, fs::read_to_string(file).unwrap());
    }
    let all: Value = serde_json::from_str(&printed(&mut reader("top --json", &root))).unwrap();
    assert_eq!(
        all["processes"][0]["snapshot"],
        serde_json::from_str::<Value>(SAMPLE).unwrap()
    );
}

#[test]
fn other_machines_and_jobs_are_left_out() {
    let root = directory(&[SAMPLE]);
    let of_this_machine = printed(braid("top --dir").arg(root.path()));
    for text in [of_this_machine, printed(&mut reader("top --job 47", &root))] {
        assert!(text.starts_with("No job found"), "{text}");
    }
    assert!(printed(&mut reader("top --job 4711", &root)).starts_with("JOB"));
}

#[test]
fn names_stay_text() {
    let odd = r#"<b>&\"},x=\\\n\u001b[2J\u009b\u202e"#;
    let text = ["4711", "node2", "mlx5_0"]
        .iter()
        .fold(SAMPLE.to_owned(), |text, name| text.replace(name, odd));
    let root = directory(&[&text]);
    let [top, metrics] = ["top", "metrics"].map(|words| printed(&mut reader(words, &root)));
    assert!(top.contains(r#"<b>&"},x=\??[2J??"#), "{top}");
    assert!(
        metrics.contains(r#"job="<b>&\"},x=\\??[2J??""#),
        "{metrics}"
    );
    assert!(!(top + &metrics).contains(['\x1b', '\u{9b}', '\u{202e}']));
    assert_promtool_accepts(&metrics);
}

#[test]
fn series_are_bounded_and_unique_and_what_is_left_out_is_counted() {
    let mut texts = vec![SAMPLE; 70];
    texts.push("{");
    let root = directory(&texts);
    let text = printed(&mut reader("metrics", &root));
    let names = [
        "braid_process_info",
        "braid_omitted_processes",
        "braid_unreadable_files",
    ];
    assert_eq!(names.map(|name| sum(&text, name, &[])), [64.0, 6.0, 1.0]);
    let mut seen = std::collections::HashSet::new();
    let mut series = text.lines().filter(|line| !line.starts_with('#'));
    assert!(series.all(|line| seen.insert(line.rsplit_once(' ').unwrap().0)));
}

#[test]
fn the_collectors_file_is_replaced_whole_and_a_link_is_not() {
    let (root, out) = (directory(&[SAMPLE]), tempdir().unwrap());
    let [file, link] = ["braid.prom", "link.prom"].map(|name| out.path().join(name));
    fs::write(&file, "old").unwrap();
    assert_eq!(printed(reader("metrics", &root).arg("-o").arg(&file)), "");
    assert_eq!(
        fs::read_to_string(&file).unwrap(),
        printed(&mut reader("metrics", &root))
    );
    assert_eq!(file.metadata().unwrap().permissions().mode() & 0o777, 0o644);

    symlink(&file, &link).unwrap();
    let absent = out.path().join("absent");
    for (flag, path, words) in [
        ("-o", &link, "not a plain file"),
        ("-o", &absent.join("braid.prom"), "cannot write"),
        ("--dir", &absent, "cannot read the directory"),
    ] {
        let output = reader("metrics", &root)
            .arg(flag)
            .arg(path)
            .output()
            .unwrap();
        let said = String::from_utf8_lossy(&output.stderr);
        assert!(
            !output.status.success() && said.contains(words),
            "{output:?}"
        );
    }
    assert_eq!(out.path().read_dir().unwrap().count(), 2);
}

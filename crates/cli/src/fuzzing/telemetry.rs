//! A process's counters that load can be shown by `braid top` and `braid metrics`.

use braid::live::{self, Query};
use tempfile::TempDir;

use super::terminal::assert_harmless_to_a_terminal;
use crate::metrics::series;
use crate::top::view;

/// Returns whether it loads.
pub fn check(file: &[u8]) -> bool {
    thread_local! {
        static ROOT: TempDir = TempDir::new().unwrap();
    }
    let root = ROOT.with(|root| root.path().to_owned());
    let folder = root.join("braid-live-1");
    std::fs::create_dir_all(&folder).unwrap();
    std::fs::write(folder.join("counters.json"), file).unwrap();
    let mut query = Query::default();
    (query.directories, query.all_hosts) = (vec![root], true);
    let reading = live::read(&query).unwrap();
    // Some file systems flush a file that is written over.
    std::fs::remove_file(folder.join("counters.json")).unwrap();
    assert_eq!(reading.processes.len() + reading.problems.len(), 1);

    for line in view::lines(&reading, None, Some(50)) {
        assert!(!line.text.contains(char::is_control), "{:?}", line.text);
    }
    let loads = reading.problems.is_empty();
    let metrics = series::text(reading, 1).unwrap();
    assert_harmless_to_a_terminal(&metrics);
    let mut names = std::collections::HashSet::new();
    for line in metrics.lines().filter(|line| !line.starts_with('#')) {
        check_series(line);
        let (name, _) = line.rsplit_once(' ').unwrap();
        assert!(names.insert(name), "{name} is there twice");
    }
    loads
}

/// Outside its quotes, a series has only names and its value.
fn check_series(line: &str) {
    let unescaped = line.replace(r"\\", "").replace("\\\"", "");
    let frame: String = unescaped.split('"').step_by(2).collect();
    let (names, value) = frame.rsplit_once(' ').unwrap();
    let is_plain = |letter: char| letter.is_ascii_alphanumeric() || "_{=,}".contains(letter);
    assert!(names.chars().all(is_plain), "{line}");
    assert!(value.parse::<f64>().is_ok(), "{line}");
}

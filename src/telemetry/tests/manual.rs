//! Keeps docs/troubleshooting.md and the log lines in step.

use std::fs;
use std::path::{Path, PathBuf};

const ROOT: &str = env!("CARGO_MANIFEST_DIR");

/// What starts a line that an operator may meet. Other kinds of error are a caller's or braid's bugs.
const OPENINGS: [&str; 6] = [
    "log::warn!(",
    "log::info!(",
    "log::log!(",
    "error!(Remote,",
    "error!(System,",
    "error!(InvalidUsage,",
];

/// These return their errors to a program, and log nothing.
const LIBRARIES: [&str; 5] = ["endpoint", "group", "launch", "probe", "gpu"];

/// Each file's code, with its string literals on one line and without its tests.
fn sources(path: &Path) -> Vec<(PathBuf, String)> {
    if path.is_dir() {
        let paths = path.read_dir().unwrap().map(|entry| entry.unwrap().path());
        let is_product = |path: &PathBuf| {
            !matches!(
                path.file_stem().unwrap().to_str(),
                Some("tests" | "simulator")
            )
        };
        return paths
            .filter(is_product)
            .flat_map(|path| sources(&path))
            .collect();
    }
    let text = fs::read_to_string(path).unwrap();
    let lines = text
        .lines()
        .map(str::trim)
        .take_while(|line| !line.ends_with("mod tests {"));
    let code = lines.map(|line| line.strip_suffix('\\').unwrap_or(line));
    vec![(path.into(), code.collect())]
}

/// The quotations in the tables' first columns.
fn entries() -> Vec<String> {
    let manual = fs::read_to_string(format!("{ROOT}/docs/troubleshooting.md")).unwrap();
    let rows = manual.lines().filter(|row| row.starts_with("| `"));
    let cells = rows.map(|row| row.split('|').nth(1).unwrap());
    cells
        .flat_map(|cell| cell.split('`').skip(1).step_by(2))
        .map(Into::into)
        .collect()
}

fn fits(entry: &str, text: &str) -> bool {
    let after = |text, part| Some(str::split_once(text, part)?.1);
    entry.split('…').try_fold(text, after).is_some()
}

#[test]
fn every_log_line_has_an_entry() {
    let (entries, mut lines) = (entries(), Vec::new());
    for (path, code) in sources(&Path::new(ROOT).join("src")) {
        let mut parts = path.strip_prefix(ROOT).unwrap().iter();
        if parts.any(|part| LIBRARIES.iter().any(|library| part == *library)) {
            continue;
        }
        let calls = OPENINGS
            .iter()
            .flat_map(|opening| code.split(opening).skip(1));
        lines.extend(calls.map(|call| call.split('"').nth(1).unwrap_or("").to_owned()));
    }
    assert!(lines.len() > 40, "the search has gone blind: {lines:?}");
    // With fewer words, a line only passes on what was said elsewhere.
    let words = |line: &str| line.split(' ').filter(|word| !word.contains('{')).count();
    lines.retain(|line| words(line) > 2 && !entries.iter().any(|entry| fits(entry, line)));
    assert_eq!(lines, [""; 0], "add these to docs/troubleshooting.md");
}

#[test]
fn every_entry_quotes_the_code() {
    let crates = ["src", "plugin-abi/src", "crates/verbs/src"].iter();
    let files: Vec<_> = crates
        .flat_map(|path| sources(&Path::new(ROOT).join(path)))
        .collect();
    let mut entries = entries();
    entries.retain(|entry| {
        let mut texts = files.iter().flat_map(|(_, code)| code.split('"'));
        !texts.any(|text| fits(entry, text))
    });
    assert_eq!(
        entries, [""; 0],
        "docs/troubleshooting.md has lines that braid does not say"
    );
}

//! Two runs side by side.

use std::collections::{BTreeSet, HashMap};
use std::io::{self, Write};

use anyhow::{Result, ensure};

use super::words::figure;
use super::{Results, Row};
use crate::text::printable;
use crate::units::format_size;

pub const RUN_NAMES: [&str; 2] = ["A", "B"];

pub(super) struct Quantity {
    pub name: &'static str,
    pub higher_is_better: bool,
    of: fn(&Row) -> Option<f64>,
}

const QUANTITIES: [Quantity; 3] = [
    Quantity {
        name: "bandwidth, MB/s",
        higher_is_better: true,
        of: |row| row.megabytes_per_second,
    },
    Quantity {
        name: "median latency, µs",
        higher_is_better: false,
        of: |row| row.latency_median_us,
    },
    Quantity {
        name: "p99 latency, µs",
        higher_is_better: false,
        of: |row| row.latency_p99_us,
    },
];

pub struct Comparison<'a> {
    pub(super) runs: [&'a Results; 2],
    pub(super) files: [String; 2],
    pub(super) lines: Vec<Line<'a>>,
}

/// One size of two matching series.
pub(super) struct Line<'a> {
    labels: [&'a str; 2],
    pub size: usize,
    rows: [&'a Row; 2],
}

impl Line<'_> {
    pub fn label(&self) -> String {
        match self.labels {
            [a, b] if a == b => a.into(),
            [a, b] => format!("{a} / {b}"),
        }
    }

    /// A's figure, B's, and B's divided by A's.
    pub fn figures(&self, quantity: &Quantity) -> ([String; 3], Option<f64>) {
        let [a, b] = self.rows.map(quantity.of);
        let ratio = a
            .zip(b)
            .map(|(a, b)| b / a)
            .filter(|ratio| ratio.is_finite());
        let text = ratio.map_or("-".into(), |ratio| format!("{ratio:.2}"));
        ([figure(a), figure(b), text], ratio)
    }
}

impl<'a> Comparison<'a> {
    /// Series are matched by label. If none match, a run's only series meets each of the other's.
    pub fn new(runs: [&'a Results; 2], files: [String; 2]) -> Result<Self> {
        let [first, second] = runs.map(|run| &run.series);
        let by_label: HashMap<_, _> = second.iter().rev().map(|b| (&b.label, b)).collect();
        let namesakes = first
            .iter()
            .filter_map(|a| Some((a, *by_label.get(&a.label)?)));
        let mut matches: Vec<_> = namesakes.collect();
        if matches.is_empty() && (first.len() == 1 || second.len() == 1) {
            let all = first
                .iter()
                .flat_map(|a| second.iter().map(move |b| (a, b)));
            matches = all.collect();
        }
        let both = printable(&files.join(" and "));
        ensure!(!matches.is_empty(), "{both} have no series in common");
        let mut lines = Vec::new();
        for (a, b) in matches {
            lines.extend(a.rows.iter().filter_map(|row| {
                let at = b.rows.binary_search_by_key(&row.size, |row| row.size);
                Some(Line {
                    labels: [&a.label, &b.label],
                    size: row.size,
                    rows: [row, &b.rows[at.ok()?]],
                })
            }));
        }
        ensure!(!lines.is_empty(), "{both} have no message size in common");
        lines.sort_by_key(|line| line.size);
        let comparison = Self { runs, files, lines };
        let comparable = comparison.quantities().next().is_some();
        ensure!(comparable, "{both} have no measurement in common");
        Ok(comparison)
    }

    /// Those that both runs have.
    pub(super) fn quantities(&self) -> impl Iterator<Item = &'static Quantity> {
        QUANTITIES.iter().filter(|quantity| {
            let in_both = |line: &Line| line.rows.iter().all(|row| (quantity.of)(row).is_some());
            self.lines.iter().any(in_both)
        })
    }

    /// What might explain a change, beyond the titles.
    pub(super) fn differences(&self) -> Vec<String> {
        let [a, b] = self.runs;
        let mut differences = Vec::new();
        let mut note = |name: &str, [a, b]: [&str; 2]| {
            differences.extend((a != b).then(|| format!("{name}: {a} in A, {b} in B")));
        };
        note("braid", [&a.braid_version, &b.braid_version]);
        let check = |run: &Results| if run.setup.checked { "on" } else { "off" };
        note("--check", self.runs.map(check));
        let memory = self.runs.map(|run| match &run.setup.memory {
            Some(sides) => sides.join(" to "),
            None => "host memory".into(),
        });
        note("memory", [&memory[0], &memory[1]]);
        let settings = self.runs.map(|run| &run.setup.settings);
        let names: BTreeSet<_> = settings.iter().flat_map(|all| all.keys()).collect();
        for name in names {
            note(
                name,
                settings.map(|all| all.get(name).map_or("unset", |value| value)),
            );
        }
        differences
    }

    pub fn write(&self, out: &mut impl Write) -> io::Result<()> {
        for ((name, file), run) in RUN_NAMES.iter().zip(&self.files).zip(self.runs) {
            let line = format!("{name}: {file}, {}: {}", run.when(), run.title());
            writeln!(out, "{}", printable(&line))?;
        }
        for difference in self.differences() {
            writeln!(out, "{}", printable(&difference))?;
        }
        let widest = self.lines.iter().map(|line| line.label().len()).max();
        let width = widest.unwrap_or(0).clamp(6, 60);
        let mut write = |size: &str, label: &str, cells: &dyn Fn(&Quantity) -> String| {
            let cells: String = self.quantities().map(cells).collect();
            writeln!(out, "{size:>9}  {label:<width$}{cells}")
        };
        let three = |[a, b, ratio]: [&str; 3]| format!(" {a:>10} {b:>9} {ratio:>6}");
        write("\n     size", "series", &|quantity| {
            format!("{:>28}", quantity.name)
        })?;
        write("", "", &|_| three(["A", "B", "B/A"]))?;
        for line in &self.lines {
            write(
                &format_size(line.size),
                &printable(&line.label()),
                &|quantity| three(line.figures(quantity).0.each_ref().map(String::as_str)),
            )?;
        }
        Ok(())
    }
}

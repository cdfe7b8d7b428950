//! Results as a table, whose rows can be written as they are measured.

use std::io::{self, Write};

use super::words::{figure, shares};
use super::{Drill, Results, Row, Series};
use crate::text::printable;
use crate::units::{format_number, format_size};

pub(super) struct Column {
    pub name: &'static str,
    pub unit: &'static str,
    /// Cells are right-aligned within it; with none they are left-aligned, as text.
    pub width: Option<usize>,
    pub cell: fn(&Row) -> String,
}

/// Those that this kind of run fills, after the size and the series.
pub(super) fn columns(results: &Results) -> Vec<Column> {
    let setup = &results.setup;
    let mut columns = Vec::new();
    let mut add = |filled: bool, name, unit, width, cell| {
        columns.extend(filled.then_some(Column {
            name,
            unit,
            width,
            cell,
        }));
    };
    let has_bandwidth = setup.flood || setup.operation == "allreduce";
    let bandwidth: fn(&Row) -> String = |row| figure(row.megabytes_per_second);
    add(has_bandwidth, "bandwidth", "MB/s", Some(11), bandwidth);
    let (name, unit) = match &*setup.operation {
        "send" => ("message rate", "messages/s"),
        _ => ("rate", "operations/s"),
    };
    let has_rate = setup.flood || setup.is_collective();
    add(has_rate, name, unit, Some(14), |row| {
        figure(row.messages_per_second)
    });
    add(setup.ping_pong, "latency", "median µs", Some(11), |row| {
        figure(row.latency_median_us)
    });
    add(setup.ping_pong, "latency", "p99 µs", Some(10), |row| {
        figure(row.latency_p99_us)
    });
    let has_slowest = setup.flood && setup.pairs > 1;
    add(has_slowest, "slowest", "pair", Some(13), |row| {
        let pair = row.slowest.as_ref();
        pair.map_or("-".into(), |pair| format!("{}→{}", pair.from, pair.to))
    });
    add(has_slowest, "slowest", "MB/s", Some(10), |row| {
        let pair = row.slowest.as_ref();
        figure(pair.and_then(|pair| pair.megabytes_per_second))
    });
    add(setup.flood, "lane shares", "% of bytes", None, |row| {
        shares(&row.lane_bytes)
    });
    columns
}

/// The heading of the column that tells the series apart, if one is needed.
pub(super) fn label_heading(results: &Results) -> Option<&'static str> {
    let first = &results.series[0];
    let differs = |series: &Series| series.library != first.library;
    match () {
        () if results.series.iter().any(differs) => Some("plugin"),
        () => first.policy.as_ref().map(|_| "policy"),
    }
}

/// Each size of each series, with equal sizes together.
pub(super) fn by_size(results: &Results) -> Vec<(&Series, &Row)> {
    let all = results.series.iter();
    let mut rows: Vec<_> = all
        .flat_map(|series| series.rows.iter().map(move |row| (series, row)))
        .collect();
    rows.sort_by_key(|(_, row)| row.size);
    rows
}

pub struct Table {
    columns: Vec<Column>,
    label_width: Option<usize>,
}

impl Table {
    /// Writes the title and the headings. The series need no rows yet.
    pub fn begin(results: &Results, out: &mut impl Write) -> io::Result<Self> {
        writeln!(out, "{}", printable(&results.title()))?;
        if results.carrier().is_none() {
            for series in &results.series {
                let line = format!("{}: {}", series.label, series.carrier());
                writeln!(out, "{}", printable(&line))?;
            }
        }
        if let Some([sender, receiver]) = &results.setup.memory {
            writeln!(out, "sender:   {}", printable(sender))?;
            writeln!(out, "receiver: {}", printable(receiver))?;
        }
        writeln!(out)?;
        let heading = label_heading(results);
        let labels = results.series.iter().map(|series| series.label.len());
        let table = Self {
            columns: columns(results),
            label_width: heading.map(|_| labels.max().unwrap_or(0).clamp(8, 60)),
        };
        let heading = heading.unwrap_or_default();
        table.line(out, "size", heading, |column| column.name.into())?;
        table.line(out, "", "", |column| column.unit.into())?;
        Ok(table)
    }

    pub fn row(&self, label: &str, row: &Row, out: &mut impl Write) -> io::Result<()> {
        let size = format_size(row.size);
        self.line(out, &size, &printable(label), |column| (column.cell)(row))
    }

    fn line(
        &self,
        out: &mut impl Write,
        size: &str,
        label: &str,
        cell: impl Fn(&Column) -> String,
    ) -> io::Result<()> {
        let mut line = format!("{size:>9}");
        if let Some(width) = self.label_width {
            line += &format!("  {label:<width$}");
        }
        for column in &self.columns {
            line += &match column.width {
                Some(width) => format!(" {:>1$}", cell(column), width - 1),
                None => format!("  {}", cell(column)),
            };
        }
        writeln!(out, "{line}")?;
        out.flush()
    }
}

/// What follows the rows.
pub fn end(results: &Results, out: &mut impl Write) -> io::Result<()> {
    let notes = results.setup.notes();
    if !notes.is_empty() {
        writeln!(out, "\n{}", notes.join("\n"))?;
    }
    for series in &results.series {
        if let Some(words) = series.slowest_pair(&results.setup) {
            let line = match results.series.len() {
                1 => format!("Slowest {words}"),
                _ => format!("Slowest with {} {words}", series.label),
            };
            writeln!(out, "{}", printable(&line))?;
        }
    }
    for series in &results.series {
        if let Some(drill) = &series.drill {
            let label = printable(&series.label);
            writeln!(out, "\nDrill ({label}): {}\n", drill.heading())?;
            write_phases(drill, out)?;
            writeln!(out, "\n{}", drill.outcome().join("\n"))?;
        }
    }
    out.flush()
}

pub fn write(results: &Results, out: &mut impl Write) -> io::Result<()> {
    let table = Table::begin(results, out)?;
    for (series, row) in by_size(results) {
        table.row(&series.label, row, out)?;
    }
    end(results, out)
}

/// Sixths of the run, cut again where the lane died and where it came back.
fn write_phases(drill: &Drill, out: &mut impl Write) -> io::Result<()> {
    let samples = &drill.timeline.samples;
    // The end, where the window drains, would show idle lanes.
    let end = drill.timeline.draining_seconds.unwrap_or(f64::MAX);
    let end = end.max(drill.restored_seconds.unwrap_or(drill.killed_seconds));
    let last = samples
        .partition_point(|sample| sample.seconds <= end)
        .max(2)
        - 1;
    let index = |seconds: f64| samples[..last].partition_point(|sample| sample.seconds < seconds);
    let killed = index(drill.killed_seconds);
    let restored = drill.restored_seconds.map_or(last, index);
    let sixths = [0, 1, 3, 4, 5].map(|sixth| index(samples[last].seconds * f64::from(sixth) / 6.0));
    let mut edges = [&sixths[..], &[killed, restored, last]].concat();
    edges.sort_unstable();
    edges.dedup();

    let mut line = |cells: [&str; 6]| {
        let [from, to, state, rate, share, shares] = cells;
        writeln!(
            out,
            "{from:>9}{to:>9}  {state:<8}{rate:>11}{share:>12}  {shares}"
        )
    };
    let lane = format!("lane {}", drill.lane);
    line(["from", "to", &lane, "bandwidth", "its share", "lane shares"])?;
    line(["s", "s", "", "MB/s", "% of bytes", "% of bytes"])?;
    for (&from, &to) in edges.iter().zip(&edges[1..]) {
        let (bytes, rate) = samples[to].since(&samples[from]);
        let own = bytes.get(drill.lane).copied().unwrap_or(0) as f64;
        line([
            &format!("{:.3}", samples[from].seconds),
            &format!("{:.3}", samples[to].seconds),
            match from {
                _ if from < killed => "up",
                _ if from < restored => "down",
                _ => "replaced",
            },
            &format_number(rate),
            &format!("{:.1}", 100.0 * own / super::format::total(&bytes).max(1.0)),
            &shares(&bytes),
        ])?;
    }
    Ok(())
}

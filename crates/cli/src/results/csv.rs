//! Results as CSV: a line for each size of each series. Columns are only ever appended.

use std::io::{self, Write};

use anyhow::Result;
use serde::Serialize;

use super::Results;
use super::table::by_size;
use crate::text::printable;

#[derive(Serialize)]
struct Line {
    series: String,
    plugin: String,
    transport: String,
    device: String,
    operation: String,
    ranks: usize,
    size: usize,
    megabytes_per_second: Option<f64>,
    messages_per_second: Option<f64>,
    latency_median_us: Option<f64>,
    latency_p99_us: Option<f64>,
    slowest_from: Option<usize>,
    slowest_to: Option<usize>,
    slowest_megabytes_per_second: Option<f64>,
    /// Separated by spaces.
    lane_bytes: String,
}

pub fn render(results: &Results) -> Result<Vec<u8>> {
    let mut sheet = Vec::new();
    write(results, &mut sheet)?;
    Ok(sheet)
}

pub fn write(results: &Results, out: impl Write) -> Result<()> {
    let mut writer = csv::Writer::from_writer(out);
    for (series, row) in by_size(results) {
        let slowest = row.slowest.as_ref();
        let lane_bytes: Vec<_> = row.lane_bytes.iter().map(u64::to_string).collect();
        writer
            .serialize(Line {
                series: text(&series.label),
                plugin: text(&series.plugin),
                transport: text(series.transport.as_deref().unwrap_or_default()),
                device: text(&series.devices[0]),
                operation: text(&results.setup.operation),
                ranks: results.setup.hosts.len(),
                size: row.size,
                megabytes_per_second: row.megabytes_per_second,
                messages_per_second: row.messages_per_second,
                latency_median_us: row.latency_median_us,
                latency_p99_us: row.latency_p99_us,
                slowest_from: slowest.map(|pair| pair.from),
                slowest_to: slowest.map(|pair| pair.to),
                slowest_megabytes_per_second: slowest.and_then(|pair| pair.megabytes_per_second),
                lane_bytes: lane_bytes.join(" "),
            })
            .map_err(cause_of)?;
    }
    Ok(writer.flush()?)
}

/// The command must be able to tell that its reader has gone.
fn cause_of(error: csv::Error) -> io::Error {
    match error.into_kind() {
        csv::ErrorKind::Io(cause) => cause,
        other => io::Error::other(format!("{other:?}")),
    }
}

/// A spreadsheet would run a cell that starts like a formula.
fn text(name: &str) -> String {
    let is_formula = name.trim_start().starts_with(['=', '+', '-', '@']);
    format!("{}{}", if is_formula { "'" } else { "" }, printable(name))
}

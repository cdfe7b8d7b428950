//! Reading a results file, which may be old, new, damaged or something else.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use anyhow::{Context, Result, anyhow, ensure};
use serde::Deserialize;

use super::{FORMAT, PairFigures, Results, Series, Timeline, VERSION, printable};

const MAX_FILE_BYTES: u64 = 1 << 30;
/// No real figure comes near, and the plots' arithmetic stays finite.
const FIGURES: std::ops::RangeInclusive<f64> = 0.0..=1e15;

/// What every version keeps.
#[derive(Deserialize)]
struct Heading {
    format: Option<String>,
    version: Option<u64>,
}

pub fn load(path: &Path) -> Result<Results> {
    let name = printable(&path.to_string_lossy());
    let mut bytes = Vec::new();
    File::open(path)
        .and_then(|file| file.take(MAX_FILE_BYTES + 1).read_to_end(&mut bytes))
        .with_context(|| format!("cannot read {name}"))?;
    parse(&bytes).map_err(|error| anyhow!("{name} {}", printable(&format!("{error:#}"))))
}

pub fn parse(bytes: &[u8]) -> Result<Results> {
    const FOREIGN: &str = "is not a results file of `braid bench --json`";
    const DAMAGED: &str = "is damaged";
    ensure!(bytes.len() as u64 <= MAX_FILE_BYTES, "is over 1 GiB");
    let bytes = bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(bytes);
    let bytes = bytes.trim_ascii_end();
    ensure!(!bytes.is_empty(), "is empty");
    ensure!(bytes.trim_ascii_start().starts_with(b"{"), FOREIGN);
    let heading: Heading = serde_json::from_slice(bytes).context(DAMAGED)?;
    ensure!(heading.format.as_deref() == Some(FORMAT), FOREIGN);
    let version = heading.version.filter(|&version| version > 0);
    let version = version.context("it has no version").context(DAMAGED)?;
    ensure!(
        version <= VERSION,
        "has format version {version}, and this braid reads up to {VERSION}; use a newer braid"
    );
    let results: Results = serde_json::from_slice(bytes).context(DAMAGED)?;
    ensure!(!results.series.is_empty(), "{DAMAGED}: it has no series");
    for series in &results.series {
        check_series(series, results.setup.hosts.len())
            .with_context(|| format!("{DAMAGED}: in series '{}'", series.label))?;
    }
    Ok(results)
}

fn check_series(series: &Series, ranks: usize) -> Result<()> {
    ensure!(
        ranks > 0 && series.devices.len() == ranks,
        "there are {} devices for {ranks} ranks",
        series.devices.len()
    );
    ensure!(!series.rows.is_empty(), "there are no rows");
    ensure!(
        series.rows.is_sorted_by(|one, next| one.size < next.size),
        "the sizes are out of order"
    );
    for row in &series.rows {
        check_figures(&[
            Some(row.size as f64),
            row.megabytes_per_second,
            row.messages_per_second,
            row.latency_median_us,
            row.latency_p99_us,
        ])?;
    }
    let slowest = series.rows.iter().flat_map(|row| &row.slowest);
    for pair @ PairFigures { from, to, .. } in series.pairs.iter().chain(slowest) {
        check_ranks(*from, *to, ranks)?;
        check_figures(&[pair.megabytes_per_second, pair.latency_median_us])?;
    }
    if let Some(drill) = &series.drill {
        check_timeline(&drill.timeline, ranks)?;
        check_figures(&[
            Some(drill.killed_seconds),
            drill.restored_seconds,
            Some(drill.stall_ms),
            Some(drill.stall_before_ms),
        ])?;
    }
    let mut timelines = series.timeline.iter();
    timelines.try_for_each(|timeline| check_timeline(timeline, ranks))
}

fn check_timeline(timeline: &Timeline, ranks: usize) -> Result<()> {
    check_ranks(timeline.from, timeline.to, ranks)?;
    check_figures(&[timeline.draining_seconds])?;
    ensure!(timeline.samples.len() >= 2, "a timeline lacks samples");
    for (earlier, later) in timeline.samples.iter().zip(&timeline.samples[1..]) {
        check_figures(&[Some(earlier.seconds), Some(later.seconds)])?;
        ensure!(
            earlier.seconds < later.seconds && earlier.lane_bytes.len() == later.lane_bytes.len(),
            "the sample at {} s does not follow from the one before",
            later.seconds
        );
    }
    Ok(())
}

fn check_ranks(from: usize, to: usize, ranks: usize) -> Result<()> {
    let rank = from.max(to);
    ensure!(rank < ranks, "there is no rank {rank} among {ranks}");
    Ok(())
}

fn check_figures(figures: &[Option<f64>]) -> Result<()> {
    for figure in figures.iter().flatten() {
        ensure!(FIGURES.contains(figure), "{figure:?} is out of range");
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;
    use crate::fuzzing::edits::places;
    use crate::fuzzing::results::check;

    const VERSION_1: &str = include_str!("../../tests/bench/version-1.json");

    #[test]
    fn nothing_of_version_1_is_lost_in_reading() {
        let stored: Value = serde_json::from_str(VERSION_1).unwrap();
        let read = serde_json::to_value(parse(VERSION_1.as_bytes()).unwrap()).unwrap();
        for place in places(&stored, "", usize::MAX) {
            let is_leaf = |value: &&Value| !value.is_object() && !value.is_array();
            let leaves = [&stored, &read].map(|all| all.pointer(&place).filter(is_leaf));
            assert_eq!(leaves[0], leaves[1], "{place}");
        }
    }

    #[test]
    fn whatever_is_accepted_can_be_shown() {
        let mut stored: Value = serde_json::from_str(VERSION_1).unwrap();
        stored["series"].as_array_mut().unwrap().truncate(1);
        let odd = json!([
            null,
            0,
            1e-300,
            1e15,
            100_000_000_000_000_u64,
            u64::MAX,
            "",
            []
        ]);
        let mut accepted = 0;
        for place in places(&stored, "", 2) {
            for value in odd.as_array().unwrap() {
                let mut damaged = stored.clone();
                *damaged.pointer_mut(&place).unwrap() = value.clone();
                accepted += usize::from(check(damaged.to_string().as_bytes()));
            }
        }
        assert!(accepted > 100);
    }
}

//! Reading a results file, which may be old, new, damaged or something else.

use std::fs::File;
use std::io::{self, BufRead, BufReader, ErrorKind, Read, Seek, SeekFrom};
use std::path::Path;

use anyhow::{Context, Result, anyhow, bail, ensure};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use tempfile::SpooledTempFile;

use super::footprint::{Footprint, ensure_room};
use super::{FORMAT, PairFigures, Results, Series, Timeline, VERSION};
use crate::text::printable;

const MAX_FILE_BYTES: u64 = 1 << 30;
/// Beyond this, what comes from a pipe is kept in a temporary file.
const MAX_PIPED_IN_MEMORY: usize = 16 << 20;
const BYTE_ORDER_MARK: &[u8] = "\u{feff}".as_bytes();
const FOREIGN: &str = "is not a results file of `braid bench --json`";
const DAMAGED: &str = "is damaged";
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
    open_and_parse(path).map_err(|error| match error.downcast_ref::<io::Error>() {
        Some(cause) => anyhow!("cannot read {name}: {cause}"),
        None => anyhow!("{name} {}", printable(&format!("{error:#}"))),
    })
}

/// Whether the file opens as JSON does, and as no page does.
pub fn starts_like_results(path: &Path) -> bool {
    File::open(path).is_ok_and(|file| skip_to_object(&mut BufReader::new(file)).is_ok())
}

fn open_and_parse(path: &Path) -> Result<Results> {
    let file = File::open(path)?;
    let metadata = file.metadata()?;
    if metadata.is_file() {
        check_size(metadata.len())?;
        return parse(file);
    }
    // A pipe has no size, and cannot be read twice.
    let mut copy = SpooledTempFile::new(MAX_PIPED_IN_MEMORY);
    check_size(io::copy(&mut file.take(MAX_FILE_BYTES + 1), &mut copy)?)?;
    copy.rewind()?;
    parse(copy)
}

fn check_size(bytes: u64) -> Result<()> {
    ensure!(bytes <= MAX_FILE_BYTES, "is over 1 GiB");
    Ok(())
}

/// Passes over what an editor may have put first.
fn skip_to_object(source: &mut impl BufRead) -> Result<()> {
    if source.fill_buf()?.starts_with(BYTE_ORDER_MARK) {
        source.consume(BYTE_ORDER_MARK.len());
    }
    loop {
        match source.fill_buf()?.first() {
            None => bail!("is empty"),
            Some(b'{') => return Ok(()),
            Some(byte) if byte.is_ascii_whitespace() => source.consume(1),
            Some(_) => bail!(FOREIGN),
        }
    }
}

/// The text is never held: it is read once for its footprint, once for its version, and once more.
pub fn parse(source: impl Read + Seek) -> Result<Results> {
    let mut source = BufReader::new(source);
    skip_to_object(&mut source)?;
    let start = source.stream_position()?;
    let mut footprint = Footprint::default();
    let length = match io::copy(&mut source.by_ref().take(MAX_FILE_BYTES), &mut footprint) {
        Err(cause) if cause.kind() == ErrorKind::InvalidData => bail!("{DAMAGED}: {cause}"),
        length => length?,
    };
    ensure_room(footprint.bytes())?;

    let mut source = source.into_inner();
    let heading: Heading = deserialize(&mut source, start, length)?;
    ensure!(heading.format.as_deref() == Some(FORMAT), FOREIGN);
    let version = heading.version.filter(|&version| version > 0);
    let version = version.context("it has no version").context(DAMAGED)?;
    ensure!(
        version <= VERSION,
        "has format version {version}, and this braid reads up to {VERSION}; use a newer braid"
    );
    let results: Results = deserialize(&mut source, start, length)?;
    ensure!(!results.series.is_empty(), "{DAMAGED}: it has no series");
    for series in &results.series {
        check_series(series, results.setup.hosts.len())
            .with_context(|| format!("{DAMAGED}: in series '{}'", series.label))?;
    }
    Ok(results)
}

fn deserialize<T: DeserializeOwned>(
    source: &mut (impl Read + Seek),
    start: u64,
    length: u64,
) -> Result<T> {
    source.seek(SeekFrom::Start(start))?;
    match serde_json::from_reader(BufReader::new(source.take(length))) {
        Err(cause) if cause.is_io() => Err(io::Error::from(cause).into()),
        outcome => outcome.context(DAMAGED),
    }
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
        let read = serde_json::to_value(parse(io::Cursor::new(VERSION_1)).unwrap()).unwrap();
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

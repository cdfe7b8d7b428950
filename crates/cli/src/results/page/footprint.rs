//! The memory that drawing a page takes. A page repeats names and spells out every point, so it can
//! be far larger than its results.

use super::curves::MAX_MARKERS;
use super::heat_map::MAX_CELLS;
use crate::results::{Results, Series, Timeline};

/// Bytes of markup.
const PER_SERIES: usize = 64 << 10;
const PER_ROW: usize = 1280;
const PER_MARKER: usize = 256;
const PER_CELL: usize = 512;
const PER_BAND: usize = 256;
const PER_STEP_OF_A_BAND: usize = 48;
/// Escaping makes a byte up to six.
const PER_BYTE_OF_A_NAME: usize = 6;
/// A series' names are in its tiles, headings, legends and list of the slowest pairs.
const NAMES_PER_SERIES: usize = 32;
const CURVES: usize = 4;
/// Markup is copied into what encloses it, in strings that grow by doubling.
const COPIES: usize = 4;
/// For ranking one series' pairs.
const PER_RANKED_PAIR: usize = 96;

/// An upper bound, for the page of one run or of two.
pub fn footprint(runs: &[&Results]) -> usize {
    let all = || {
        runs.iter()
            .flat_map(|run| run.series.iter().map(move |series| (run, series)))
    };
    // A comparison's rows have the other run's label too.
    let label = all()
        .map(|(_, series)| series.label.len())
        .max()
        .unwrap_or(0);
    let markup = all().map(|(run, series)| markup(series, label.max(longest(&run.setup.hosts))));
    let markup = markup.fold(0, usize::saturating_add);
    let pairs = all()
        .map(|(_, series)| series.pairs.len())
        .max()
        .unwrap_or(0);
    let text: usize = runs.iter().map(|run| text(run)).sum();
    (markup.saturating_add(text).saturating_mul(COPIES)).saturating_add(pairs * PER_RANKED_PAIR)
}

fn markup(series: &Series, longest_name: usize) -> usize {
    let name = (longest_name + longest(&series.devices)) * PER_BYTE_OF_A_NAME;
    let rows = series.rows.len() * (PER_ROW + 2 * name);
    let markers = CURVES * series.rows.len().min(MAX_MARKERS) * (PER_MARKER + name);
    let cells = (2 * series.pairs.len()).min(MAX_CELLS * MAX_CELLS) * PER_CELL;
    let timelines = series
        .timeline
        .iter()
        .chain(series.drill.iter().map(|drill| &drill.timeline));
    PER_SERIES
        + NAMES_PER_SERIES * name
        + rows
        + markers
        + cells
        + timelines.map(bands).sum::<usize>()
}

fn bands(timeline: &Timeline) -> usize {
    let lanes = timeline
        .samples
        .first()
        .map_or(0, |sample| sample.lane_bytes.len());
    // The bandwidth is drawn as two more.
    (lanes + 2) * (PER_BAND + timeline.samples.len() * PER_STEP_OF_A_BAND)
}

/// How the run was made.
fn text(run: &Results) -> usize {
    let setup = serde_json::to_string(&run.setup).map_or(0, |text| text.len());
    let carriers = run.series.iter().flat_map(|series| {
        [
            Some(&series.plugin),
            series.library.as_ref(),
            series.transport.as_ref(),
        ]
    });
    let words = run
        .command
        .iter()
        .chain([&run.started, &run.braid_version])
        .chain(carriers.flatten());
    // Each is shown up to twice.
    2 * PER_BYTE_OF_A_NAME * (setup + words.map(|word| word.len() + 1).sum::<usize>())
}

fn longest(names: &[String]) -> usize {
    names.iter().map(String::len).max().unwrap_or(0)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::results::{page, parse};

    #[test]
    fn the_stored_samples_page_is_within_its_footprint() {
        let stored = include_str!("../../../tests/bench/version-1.json");
        let run = parse(std::io::Cursor::new(stored)).unwrap();
        assert!(page::of_run(&run).len() * COPIES <= footprint(&[&run]));
    }
}

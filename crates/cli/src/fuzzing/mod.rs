//! The fuzz target for the files that the command reads, which `testing/fuzz/README.md` describes.

pub(crate) mod edits;
pub(crate) mod results;
mod telemetry;

use std::sync::LazyLock;

use braid_fuzz::{STEP, Target, step};
use serde_json::Value;

/// Text that would be markup or a new label if it were not escaped.
const BAIT: &str = "\"'><zq\\";

/// A stored file of each kind, with few items in its lists so that edits meet each field often.
static SAMPLES: LazyLock<[Value; 2]> = LazyLock::new(|| {
    let results = include_str!("../../tests/bench/version-1.json");
    let counters = include_str!("../../tests/live/counters-1.json");
    let mut samples = [results, counters].map(|text| serde_json::from_str::<Value>(text).unwrap());
    for (list, length) in [("", 1), ("/0/pairs", 3), ("/0/drill/timeline/samples", 4)] {
        let list = samples[0].pointer_mut(&format!("/series{list}"));
        list.and_then(Value::as_array_mut).unwrap().truncate(length);
    }
    samples
});

/// An input is a file, or else a step that names a sample and steps that edit it. Few changes to
/// its bytes leave a file JSON, so only edits get far.
pub const FILES: Target = Target {
    name: "files",
    seeds: || {
        let mut seeds = Vec::new();
        for (index, sample) in (0..).zip(&*SAMPLES) {
            seeds.push(sample.to_string().into_bytes());
            let starts = ["=", "+", "-", " @", "\t\x1b[J\r\n,"];
            let scripts = starts.map(|start| edits::in_every_text(sample, start));
            seeds.extend(scripts.map(|script| [&step(&[index]), &script[..]].concat()));
        }
        seeds
    },
    body: |input| match input.as_chunks::<STEP>().0 {
        [[index @ 0..2, ..], steps @ ..] => {
            let file = edits::edited(&SAMPLES[usize::from(*index)], steps);
            [results::check, telemetry::check][usize::from(*index)](file.to_string().as_bytes())
        }
        _ => results::check(input) || telemetry::check(input),
    },
};

#[track_caller]
fn assert_harmless_to_a_terminal(text: &str) {
    let commands = |letter: char| letter.is_control() && letter != '\n';
    assert!(!text.contains(commands), "{text:?}");
}

#[test]
fn any_file_that_loads_is_shown_with_its_text_escaped() {
    FILES.exercise(1000);
}

//! The fuzz target for the files that the command reads, which `testing/fuzz/README.md` describes.

pub(crate) mod edits;
pub(crate) mod results;
mod samples;
mod telemetry;
mod terminal;

use braid_fuzz::{STEP, Target, step};

use samples::SAMPLES;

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

#[test]
fn any_file_that_loads_is_shown_with_its_text_escaped() {
    FILES.exercise(1000);
}

//! Every record that is decoded from a run of bytes. The first byte of an input says which.

use braid_fuzz::Target;

use crate::{endpoint, group, launch, setup};

const KINDS: [Target; 8] = [
    setup::fuzzing::HANDLE,
    setup::fuzzing::GREETING,
    setup::fuzzing::FRAMES,
    endpoint::fuzzing::ADDRESS,
    endpoint::fuzzing::KEY,
    endpoint::fuzzing::FRAMES,
    group::fuzzing::NOTICE,
    launch::fuzzing::FRAMES,
];

pub const RECORDS: Target = Target {
    name: "records",
    seeds: || {
        let of_kind = |(first, kind): (u8, Target)| {
            let seeds = (kind.seeds)().into_iter();
            seeds.map(move |seed| [&[first], &seed[..]].concat())
        };
        (0..).zip(KINDS).flat_map(of_kind).collect()
    },
    body: |input| match input {
        [] => false,
        [first, rest @ ..] => (KINDS[usize::from(*first) % KINDS.len()].body)(rest),
    },
};

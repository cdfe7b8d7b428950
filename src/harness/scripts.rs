//! The scripts from which the fuzzing of a connection starts.

use braid_fuzz::step;

use super::connection::deed::*;

type Steps = &'static [&'static [u8]];

/// Lanes less one, policy, splitting, no failover, spare lanes.
const SETUPS: Steps = &[&[1, 2, 1], &[3, 0, 0, 0, 1], &[2, 1, 1]];

/// Leaves whole and cut messages on their way, and one receive without its message.
const UNDER_WAY: Steps = &[
    &[STREAM, 0, 0, 2, 0, 8],
    &[SEND, 0, 0, 0, 1, 0],
    &[RECEIVE, 0, 0, 0, 2, 0, 1],
    &[RECEIVE, 0, 0, 2, 4, 9],
    &[RECEIVE, 0, 0, 0, 4, 9],
    &[TICK, 1],
    &[TRICKLE, 0, 0],
    &[SEND, 0, 0, 1, 2, 0],
    &[SEND, 0, 0, 2, 4, 9],
    &[TEST, 0],
];

const TROUBLES: &[Steps] = &[
    // Past the wrap of the credits' numbers.
    &[&[STREAM, 0, 0, 255, 16, 8], &[STREAM, 0, 0, 255, 4]],
    // A lane dies within a piece, and before an acknowledgement.
    &[&[TRICKLE, 1, 0, 30], &[TEST, 1], &[CUT], &[WAIT, 0, 0, 19]],
    &[
        &[TRICKLE, 1, 1],
        &[TEST, 1],
        &[CUT, 0, 1],
        &[RELAY],
        &[WAIT, 0, 0, 19],
    ],
    // Either host closes.
    &[&[LINK, 0, 0, 1], &[WAIT, 0, 0, 21], &[RELAY], &[CLOSE, 0]],
    &[&[TRICKLE, 1, 0, 200, 2], &[TEST, 1], &[CLOSE, 1]],
    // A false suspicion and count; a false fence, final count and goodbye.
    &[
        &[NOTE, 0, 0, 3, 0, 1],
        &[TICK, 0],
        &[NOTE, 0, 0, 5, 0, 1, 0, 2],
    ],
    &[
        &[NOTE, 1, 0, 4, 1, 1, 9, 2],
        &[NOTE, 0, 0, 6, 0, 1, 0, 3],
        &[NOTE, 0, 0, 8],
    ],
    // A false credit and acknowledgement.
    &[
        &[FORGE, 0, 0, 3, 0, 1, 9, 5, 0, 8, 0, 9],
        &[FORGE, 0, 1, 4, 0, 1, 0, 1, 0, 16],
    ],
    &[
        &[CHANGE, 1, 0, 0, 12, 2, 2, 1],
        &[CHANGE, 1, 1, 0, 4, 2, 1, 0],
    ],
    &[
        &[REPEAT, 1, 0, 1, 1],
        &[TRICKLE, 1, 1, 100],
        &[TEST, 1],
        &[TRICKLE, 1, 0],
    ],
    &[&[DROP, 1, 1], &[REPEAT, 1, 0, 0, 0]],
];

const AFTERMATH: Steps = &[
    &[RELAY],
    &[WAIT, 0, 0, 19],
    &[RELAY],
    &[RELAY],
    &[SEND, 0, 0, 0, 3],
];

/// Leaves the second credit open, for 4,096 bytes.
const ONE_RECEIVE: Steps = &[
    &[STREAM, 0, 0, 1, 0, 8],
    &[RECEIVE, 0, 0, 0, 2, 96],
    &[RELAY],
];

/// Each is at a limit, or just beyond it.
const FORGERIES: &[Steps] = &[
    // A piece that fills the buffer, and a longer one.
    &[&[FORGE, 1, 0, 1, 0, 1, 9, 1, 2, 0]],
    &[&[FORGE, 1, 0, 1, 0, 1, 9, 1, 2, 1]],
    // One that ends where the buffer does, and one that ends later.
    &[&[FORGE, 1, 0, 1, 0, 2, 9, 1, 0, 8, 2, 248]],
    &[&[FORGE, 1, 0, 1, 0, 2, 9, 1, 0, 8, 2, 249]],
    // An early message at the end of the window.
    &[&[FORGE, 1, 1, 2, 0, 1, 9, 1, 0, 8, 5, 248]],
    // Another lane finishes the receive while a piece is landing in it.
    &[
        &[FORGE, 1, 0, 1, 0, 1, 9, 1, 2, 0],
        &[TRICKLE, 1, 0, 100],
        &[TEST, 1],
        &[FORGE, 1, 1, 1, 0, 1, 9, 1, 0, 8],
        &[TRICKLE, 1, 1],
        &[TEST, 1],
    ],
];

pub fn seeds() -> Vec<Vec<u8>> {
    let troubled = TROUBLES
        .iter()
        .map(|steps| [UNDER_WAY, steps, AFTERMATH].concat());
    let forged = FORGERIES.iter().map(|steps| [ONE_RECEIVE, steps].concat());
    let in_each_setup = |steps: Vec<&'static [u8]>| {
        SETUPS.iter().map(move |setup| {
            let steps = [setup].into_iter().chain(&steps);
            steps.flat_map(|start| step(start)).collect()
        })
    };
    troubled.chain(forged).flat_map(in_each_setup).collect()
}

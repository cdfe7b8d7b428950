//! The library's fuzz targets, which `testing/fuzz/README.md` describes. Those that need a
//! module's private parts have their bodies in that module's own `fuzzing`.

pub(crate) mod connection;
mod hosts;
mod records;
pub(crate) mod scripts;
mod settings;

use braid_fuzz::Target;

use crate::memory::Span;
use crate::proto::FIRST_CREDIT;
use crate::{tcp, verbs};

pub const TARGETS: [Target; 5] = [
    records::RECORDS,
    verbs::fuzzing::CONTROL,
    verbs::fuzzing::VERBS,
    tcp::fuzzing::TCP,
    settings::SETTINGS,
];

/// A number near one at which behaviour changes, which a blind mutation would seldom hit.
pub(crate) fn near_edge(edge: u8, offset: u8) -> u64 {
    const EDGES: [u64; 12] = [
        0,
        256,
        4096,
        16 << 10,
        64 << 10,
        128 << 10,
        1 << 31,
        1 << 32,
        1 << 63,
        FIRST_CREDIT as u64,
        FIRST_CREDIT as u64 + 256,
        FIRST_CREDIT as u64 + (64 << 10),
    ];
    EDGES[usize::from(edge) % EDGES.len()].wrapping_add_signed((offset as i8).into())
}

/// A peer's or a user's text goes into logs, where it must stay on its line.
#[track_caller]
pub(crate) fn assert_one_line(text: &str) {
    assert!(!text.contains(char::is_control), "{text:?}");
}

pub(crate) fn copy_of(span: Span) -> Vec<u8> {
    let mut bytes = vec![0; span.len() as usize];
    // SAFETY: `bytes` has that length, and is not otherwise used during the copy.
    unsafe { Span::new(bytes.as_mut_ptr() as u64, span.len()) }.fill_from(span);
    bytes
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn damaged_records_are_refused_or_survive_the_wire() {
        records::RECORDS.exercise(50_000);
    }

    #[test]
    fn torn_or_damaged_control_memory_is_never_used() {
        verbs::fuzzing::CONTROL.exercise(2000);
    }

    #[test]
    fn a_lying_peer_does_no_harm_on_verbs() {
        verbs::fuzzing::VERBS.exercise(1500);
    }

    #[test]
    fn a_lying_peer_does_no_harm_on_tcp() {
        tcp::fuzzing::TCP.exercise(1000);
    }

    #[test]
    fn any_setting_is_used_as_given_or_draws_a_warning() {
        settings::SETTINGS.exercise(3000);
    }
}

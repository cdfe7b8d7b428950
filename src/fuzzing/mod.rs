//! The library's fuzz targets, which `testing/fuzz/README.md` describes. Those that need a
//! module's private parts have their bodies in that module's own `fuzzing`.

mod records;
mod settings;

use braid_fuzz::Target;

use crate::{tcp, verbs};

pub const TARGETS: [Target; 5] = [
    records::RECORDS,
    verbs::fuzzing::CONTROL,
    verbs::fuzzing::VERBS,
    tcp::fuzzing::TCP,
    settings::SETTINGS,
];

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

//! Variables that were probably meant to be one of braid's settings.
//!
//! NCCL and RCCL have hundreds of settings of their own and add more with each release, so an
//! unknown name is no mistake. Only one that differs from a known name by a slip in one word is.

use strsim::damerau_levenshtein as distance;

use crate::doctor::finding::{Finding, Kind, Severity};

const OURS: &str = "NCCL_BRAID_";
/// Longer than any setting's name, and a bound on the work.
const LONGEST_NAME: usize = 100;

pub fn check(name: &str, known: &[&str]) -> Option<Finding> {
    if known.contains(&name) || name.len() > LONGEST_NAME {
        return None;
    }
    let upper = name.to_ascii_uppercase();
    let bare = upper.strip_prefix("RCCL_").unwrap_or(&upper);
    let typed = if bare.starts_with("BRAID_") {
        format!("NCCL_{bare}")
    } else {
        upper
    };
    let near = known.iter().filter(|known| is_slip(&typed, known));
    let remedy = match near.min_by_key(|known| distance(&typed, known)) {
        Some(meant) => format!("Did you mean {meant}?"),
        None if name.starts_with(OURS) => "`braid doctor --verbose` lists the settings.".into(),
        None => return None,
    };
    let summary = format!("{name} is set, but braid reads no such setting");
    Some(Finding::new(
        Severity::Warning,
        Kind::MisspeltSetting,
        summary,
        remedy,
    ))
}

fn is_slip(typed: &str, known: &str) -> bool {
    if typed.replace(['_', '-'], "") == known.replace('_', "") {
        return true;
    }
    let [typed, known] = [typed, known].map(|name| name.split('_').collect::<Vec<_>>());
    let mut differing = typed
        .iter()
        .zip(&known)
        .filter(|(typed, known)| typed != known);
    match (differing.next(), differing.next()) {
        _ if typed.len() != known.len() => false,
        // RCCL takes some of NCCL's settings under its own prefix, and so do its relatives.
        (Some((typed, &("NCCL" | "RCCL"))), None) if typed.len() == 4 && typed.ends_with("CCL") => {
            false
        }
        (Some((typed, &("NCCL" | "RCCL"))), None) => {
            typed.starts_with(['N', 'R']) && distance(&typed[1..], "CCL") <= 1
        }
        (Some((typed, known)), None) => {
            distance(typed, known)
                <= if typed.len().max(known.len()) < 5 {
                    1
                } else {
                    2
                }
        }
        _ => false,
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::doctor::local::HOST_SETTINGS;

    fn remedies(names: &str) -> Vec<Option<String>> {
        let only_tcp = |name: &str| (name == "NCCL_SOCKET_IFNAME").then(|| "lo".into());
        let (_, survey) = braid::probe::Machine::open(&only_tcp, None).unwrap();
        let read = survey.settings.iter().flat_map(|setting| &setting.names);
        let known: Vec<_> = read.map(String::as_str).chain(HOST_SETTINGS).collect();
        let remedy = |name| check(name, &known).map(|finding| finding.remedy);
        names.split_whitespace().map(remedy).collect()
    }

    #[test]
    fn a_slip_is_traced_to_the_name_that_was_meant() {
        for (typed, meant) in [
            (
                "NCCL_BRAID_LANE NCCL_BRIAD_LANES BRAID_LANES RCCL_BRAID_LANES",
                "NCCL_BRAID_LANES",
            ),
            (
                "NCCL_SOCKET_IF_NAME NCCL_SOCKET_IFNAMES nccl_socket_ifname",
                "NCCL_SOCKET_IFNAME",
            ),
            ("NCCL_IB_HAC NCL_IB_HCA NCCL_IB_HCAS", "NCCL_IB_HCA"),
            ("NCCL_IB_RETRY_COUNT", "NCCL_IB_RETRY_CNT"),
            ("NCCL_IB_GID_IDX", "NCCL_IB_GID_INDEX"),
            ("NCCL_NET_PLUGINS", "NCCL_NET_PLUGIN"),
            ("RCCL_IB_QP_SCHED_ENABLED", "RCCL_IB_QP_SCHED_ENABLE"),
        ] {
            for remedy in remedies(typed) {
                assert_eq!(remedy, Some(format!("Did you mean {meant}?")), "{typed}");
            }
        }
        assert!(remedies("NCCL_BRAID_TURBO")[0].is_some());
    }

    #[test]
    fn the_hosts_own_settings_and_strangers_are_left_alone() {
        let names = include_str!("../../../tests/doctor/host-settings.txt").to_owned()
            + " PATH BRAID_TEST_LIBRARY UCX_IB_SL CCL_NET UCCL_IB_HCA NVSHMEM_IB_SL É_IB_SL _";
        for (name, remedy) in names.split_whitespace().zip(remedies(&names)) {
            assert_eq!(remedy, None, "{name}");
        }
    }
}

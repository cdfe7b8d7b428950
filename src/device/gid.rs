//! Picks a RoCE port's source address from its GID table.

use std::net::Ipv6Addr;

use braid_verbs::{GidEntry, GidType};

use crate::settings::{Family, Settings};

pub fn describe(entry: &GidEntry) -> String {
    let version = match entry.kind {
        Some(GidType::RoceV2) => " v2",
        Some(GidType::RoceV1) => " v1",
        Some(GidType::InfiniBand) | None => "",
    };
    format!("{}: {}{version}", entry.index, Ipv6Addr::from(entry.gid))
}

/// `table` holds the slots that are in use. The error says why none will do.
pub fn choose(table: &[GidEntry], settings: &Settings) -> Result<GidEntry, String> {
    let found = match settings.gid_index {
        Some(index) => table.iter().find(|entry| entry.index == index),
        None => table.iter().min_by_key(|entry| faults(entry, settings)),
    };
    found.copied().ok_or_else(|| match settings.gid_index {
        Some(index) => {
            let slots: Vec<_> = table.iter().map(describe).collect();
            format!(
                "NCCL_IB_GID_INDEX={index} is an empty slot; in use: [{}]",
                slots.join(", ")
            )
        }
        None => "its GID table is empty; give its interface an IP address".into(),
    })
}

/// What is wrong with an entry, worst first.
fn faults(entry: &GidEntry, settings: &Settings) -> [bool; 3] {
    let address = Ipv6Addr::from(entry.gid);
    let v4 = address.to_ipv4_mapped();
    let family = if v4.is_some() { Family::V4 } else { Family::V6 };
    let version = if settings.roce_version == 2 {
        GidType::RoceV2
    } else {
        GidType::RoceV1
    };
    [
        address.is_unicast_link_local() || v4.is_some_and(|v4| v4.is_link_local()),
        entry.kind != Some(version),
        family != settings.gid_family,
    ]
}

#[cfg(test)]
mod tests {
    use super::*;

    fn table() -> Vec<GidEntry> {
        let slots = [
            (0, "fe80::1"),
            (1, "fe80::1"),
            (6, "::ffff:192.0.2.1"),
            (7, "::ffff:192.0.2.1"),
        ];
        let entries = slots.map(|(index, address)| GidEntry {
            index,
            gid: address.parse::<Ipv6Addr>().unwrap().octets(),
            kind: Some(if index % 2 == 0 {
                GidType::RoceV1
            } else {
                GidType::RoceV2
            }),
        });
        entries.to_vec()
    }

    #[test]
    fn a_routable_v2_address_wins_wherever_it_is() {
        assert_eq!(choose(&table(), &Settings::with(&[]).0).unwrap().index, 7);
    }

    #[test]
    fn a_forced_empty_slot_is_refused_with_the_table() {
        let why = choose(&table(), &Settings::with(&[("NCCL_IB_GID_INDEX", "3")]).0).unwrap_err();
        assert!(why.contains("7: ::ffff:192.0.2.1 v2"), "{why}");
    }
}

//! Picks a port's source address from its GID table.

use std::net::{IpAddr, Ipv6Addr};

use braid_verbs::{GidEntry, GidType};

use super::ip::{family, is_link_local};
use crate::settings::{Family, Settings};

/// An entry, and what is doubtful about it; or why none will do.
pub type Choice = Result<(GidEntry, Option<String>), String>;

pub fn ip(entry: &GidEntry) -> IpAddr {
    Ipv6Addr::from(entry.gid).to_canonical()
}

pub fn describe(entry: &GidEntry) -> String {
    let version = match entry.kind {
        Some(GidType::RoceV2) => " v2",
        Some(GidType::RoceV1) => " v1",
        Some(GidType::InfiniBand) | None => "",
    };
    format!("{}: {}{version}", entry.index, Ipv6Addr::from(entry.gid))
}

/// The LID by which routers reach a port from other InfiniBand subnets; 0 if it has none.
pub fn routable_lid(gid: &[u8; 16]) -> u16 {
    u16::from_be_bytes([gid[4], gid[5]])
}

/// `table` holds the slots that are in use.
pub fn choose_infiniband(table: &[GidEntry], settings: &Settings) -> Choice {
    let slot = |index| table.iter().find(|entry| entry.index == index);
    let routable = slot(settings.routable_gid_index).filter(|entry| routable_lid(&entry.gid) != 0);
    Ok((*routable.or(slot(0)).ok_or("it has no GID")?, None))
}

pub fn choose_roce(table: &[GidEntry], settings: &Settings) -> Choice {
    let slots = || table.iter().map(describe).collect::<Vec<_>>().join(", ");
    let best = *table
        .iter()
        .min_by_key(|entry| faults(entry, settings))
        .ok_or("its GID table is empty; give its interface an IP address")?;
    let Some(index) = settings.gid_index else {
        let doubt = faults(&best, settings)[1].then(|| {
            format!(
                "no GID is within NCCL_IB_ADDR_RANGE; using {}",
                describe(&best)
            )
        });
        return Ok((best, doubt));
    };
    let forced = table.iter().find(|entry| entry.index == index);
    let forced = *forced.ok_or_else(|| {
        format!(
            "NCCL_IB_GID_INDEX={index} is an empty slot; in use: [{}]",
            slots()
        )
    })?;
    let doubt = (is_link_local(ip(&forced)) && !is_link_local(ip(&best))).then(|| {
        format!("NCCL_IB_GID_INDEX={index} is link-local and cannot cross a router; without the setting it would be {}", describe(&best))
    });
    Ok((forced, doubt))
}

/// Why `chosen` is used, in words.
pub fn explain(chosen: &GidEntry, infiniband: bool, settings: &Settings) -> String {
    if infiniband {
        return match routable_lid(&chosen.gid) {
            0 => "the port's own; no GID has a FLID for crossing routers".into(),
            _ => "it has a FLID, so it can cross routers".into(),
        };
    } else if settings.gid_index.is_some() {
        return "NCCL_IB_GID_INDEX names it".into();
    }
    let family = match settings.gid_family {
        Family::V4 => "IPv4",
        Family::V6 => "IPv6",
    };
    let wishes = [
        Some("routable".to_owned()),
        settings.gid_range.map(|range| format!("within {range}")),
        Some(format!("RoCE v{}", settings.roce_version)),
        Some(family.to_owned()),
    ];
    let listed = |faulty: bool| {
        let judged = wishes.iter().zip(faults(chosen, settings));
        let words = judged.filter_map(|(wish, fault)| wish.as_deref().filter(|_| fault == faulty));
        words.collect::<Vec<_>>().join(", ")
    };
    match listed(true).as_str() {
        "" => format!("the first that is {}", listed(false)),
        unmet => format!("the best there is, though not {unmet}"),
    }
}

/// What is wrong with an entry, worst first.
fn faults(entry: &GidEntry, settings: &Settings) -> [bool; 4] {
    let address = ip(entry);
    let version = if settings.roce_version == 2 {
        GidType::RoceV2
    } else {
        GidType::RoceV1
    };
    [
        is_link_local(address),
        settings
            .gid_range
            .is_some_and(|range| !range.contains(&address)),
        entry.kind != Some(version),
        family(address) != settings.gid_family,
    ]
}

/// Where a known entry is now. After a flap its address may be back in another slot, or have been
/// replaced by a new one.
pub fn find_again(known: &GidEntry, table: &[GidEntry], settings: &Settings) -> Option<GidEntry> {
    let moved = table
        .iter()
        .find(|entry| (entry.gid, entry.kind) == (known.gid, known.kind))
        .copied();
    let replaced = || match known.kind {
        Some(GidType::InfiniBand) => choose_infiniband(table, settings).ok(),
        // A link-local address comes back first, and would be no substitute.
        _ => choose_roce(table, settings)
            .ok()
            .filter(|(entry, _)| faults(entry, settings) <= faults(known, settings)),
    };
    moved.or_else(|| replaced().map(|(entry, _)| entry))
}

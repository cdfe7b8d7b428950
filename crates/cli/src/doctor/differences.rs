//! The ranks whose settings or devices differ from the rest.

use std::collections::{BTreeMap, BTreeSet};

use braid::probe::{Medium, Nic};

use super::finding::Severity::{Fault, Note, Warning};
use super::finding::{Finding, Kind, NicName, format_megabits, name_medium};
use super::local::{HOST_SETTINGS, Rank};
use crate::text::{counted, list, name_ranks};

/// These name things on a machine, so they often differ on purpose.
const PARTICULAR: [&str; 9] = [
    "NCCL_IB_HCA",
    "NCCL_IB_GID_INDEX",
    "NCCL_IB_ADDR_RANGE",
    "NCCL_IB_PKEY",
    "NCCL_SOCKET_IFNAME",
    "NCCL_COMM_ID",
    "NCCL_BRAID_ROOT",
    "NCCL_BRAID_TELEMETRY_DIR",
    "RCCL_IB_QP_SCHED_LOG_PATH",
];

pub fn check(ranks: &[Rank]) -> Vec<Finding> {
    let mut findings = about_settings(ranks);
    findings.extend(about_media(ranks));
    findings.extend(about_namesakes(ranks));
    findings.extend(about_missing_nics(ranks));
    findings
}

/// Each value with those who have it, the commonest first, and then the greatest.
fn camps<V: Ord, W>(members: impl Iterator<Item = (V, W)>) -> Vec<(V, Vec<W>)> {
    let mut camps: BTreeMap<V, Vec<W>> = BTreeMap::new();
    for (value, who) in members {
        camps.entry(value).or_default().push(who);
    }
    let mut camps: Vec<_> = camps.into_iter().collect();
    camps.sort_by_key(|(_, members)| members.len());
    camps.reverse();
    camps
}

/// If the ranks disagree: who has what, and those outside the largest camp.
fn disagreement(values: impl Iterator<Item = (String, usize)>) -> Option<(String, Vec<usize>)> {
    let camps = camps(values);
    let (_, odd) = camps.split_first().filter(|(_, odd)| !odd.is_empty())?;
    let said = camps
        .iter()
        .map(|(value, ranks)| format!("{value} on {}", name_ranks(ranks)));
    Some((
        list(said),
        odd.iter().flat_map(|(_, ranks)| ranks.clone()).collect(),
    ))
}

fn about_settings(ranks: &[Rank]) -> Vec<Finding> {
    let mut values: BTreeMap<&str, Vec<(String, usize)>> = BTreeMap::new();
    for (number, rank) in ranks.iter().enumerate() {
        let own = rank.survey.settings.iter();
        let own = own.map(|setting| (setting.names[0].as_str(), setting.value.as_str()));
        let hosts = HOST_SETTINGS.map(|name| (name, rank.text_of(name).unwrap_or("unset")));
        for (name, value) in own.chain(hosts) {
            values
                .entry(name)
                .or_default()
                .push((format!("{value:?}"), number));
        }
    }
    let finding = |(name, values): (&str, Vec<_>)| {
        let (said, odd) = disagreement(values.into_iter())?;
        let severity = if PARTICULAR.contains(&name) {
            Note
        } else {
            Warning
        };
        let summary = format!("{name} differs between ranks: {said}");
        let remedy = "Unless that is meant, look for an nccl.conf or a profile that only some machines \
            have, and pass settings through the launcher (`mpirun -x`, `srun --export`).";
        Some(Finding::new(severity, Kind::SettingsDiffer, summary, remedy).of_ranks(odd))
    };
    values.into_iter().filter_map(finding).collect()
}

fn about_media(ranks: &[Rank]) -> Option<Finding> {
    let media = ranks.iter().enumerate().filter_map(|(number, rank)| {
        let media: BTreeSet<_> = rank.survey.nics.iter().map(|nic| nic.medium).collect();
        let only = media.first().filter(|_| media.len() == 1)?;
        Some((name_medium(*only).to_owned(), number))
    });
    let (said, odd) = disagreement(media)?;
    let summary = format!("some ranks could not connect to others, as braid would use {said}");
    let remedy =
        "Mend the RDMA ports of those that use TCP, or choose one kind of port with NCCL_IB_HCA.";
    Some(Finding::new(Fault, Kind::MixedLinkLayers, summary, remedy).of_ranks(odd))
}

/// A NIC with a lower speed or MTU than most of that name have on other machines.
fn about_namesakes(ranks: &[Rank]) -> Vec<Finding> {
    let mut seen = BTreeSet::new();
    let mut namesakes: BTreeMap<_, Vec<(usize, &Nic)>> = BTreeMap::new();
    for (number, rank) in ranks.iter().enumerate() {
        for nic in &rank.survey.nics {
            if seen.insert((&rank.survey.machine, &nic.name)) {
                namesakes
                    .entry((&nic.name, nic.medium))
                    .or_default()
                    .push((number, nic));
            }
        }
    }
    type Trait = (
        &'static str,
        fn(&Nic) -> Option<u32>,
        fn(u32) -> String,
        &'static str,
    );
    let traits: [Trait; 2] = [
        (
            "a speed",
            |nic| Some(nic.megabits),
            format_megabits,
            "The link has come up slower than its like. Reseat or replace the cable, and check the switch port's speed.",
        ),
        (
            "an MTU",
            |nic| nic.mtu,
            |bytes| bytes.to_string(),
            "Connections use the smaller. Set one MTU on all (`ip link set DEVICE mtu 9000`).",
        ),
    ];
    let mut findings = Vec::new();
    for (&(name, _), nics) in &namesakes {
        for (what, read, show, remedy) in traits {
            let camps = camps(
                nics.iter()
                    .filter_map(|&(rank, nic)| Some((read(nic)?, rank))),
            );
            let Some(((usual, _), odd)) = camps.split_first() else {
                continue;
            };
            for (value, owners) in odd.iter().filter(|(value, _)| value < usual) {
                let nics = owners.iter().map(|&rank| NicName {
                    rank,
                    host: ranks[rank].survey.host.clone(),
                    name: name.clone(),
                });
                let hosts = list(nics.clone().map(|nic| nic.host));
                let (value, usual) = (show(*value), show(*usual));
                let summary =
                    format!("{name} has {what} of {value} on {hosts}, and of {usual} elsewhere");
                let finding = Finding::new(Warning, Kind::UnequalDevices, summary, remedy);
                findings.push(nics.fold(finding, Finding::blaming));
            }
        }
    }
    findings
}

/// A card that has fallen off its bus is not even listed as down.
fn about_missing_nics(ranks: &[Rank]) -> Vec<Finding> {
    let mut machines: BTreeMap<&str, (usize, BTreeSet<&str>)> = BTreeMap::new();
    for (number, rank) in ranks
        .iter()
        .enumerate()
        .filter(|(_, rank)| rank.survey.uses_verbs)
    {
        let (_, ports) = machines
            .entry(&rank.survey.machine)
            .or_insert((number, BTreeSet::new()));
        let all = rank.survey.nics.iter().chain(&rank.survey.idle);
        ports.extend(
            all.filter(|nic| nic.medium != Medium::Tcp)
                .map(|nic| nic.name.as_str()),
        );
    }
    let camps = camps(machines.values().map(|machine| (machine.1.len(), machine)));
    let Some(((usual, _), odd)) = camps.split_first() else {
        return Vec::new();
    };
    let short = odd
        .iter()
        .filter(|(ports, _)| ports < usual)
        .flat_map(|(_, machines)| machines);
    let finding = |(rank, ports): &&(usize, BTreeSet<&str>)| {
        let (host, has) = (&ranks[*rank].survey.host, counted(ports.len(), "RDMA port"));
        let summary = format!(
            "{host} has {has} ({}), where other machines have {usual}",
            list(ports)
        );
        let remedy =
            "Look for the missing card with `lspci`, and for its driver's errors with `dmesg`.";
        Finding::new(Warning, Kind::UnequalDevices, summary, remedy).of_ranks([*rank])
    };
    short.map(finding).collect()
}

#[cfg(test)]
mod tests {
    use super::super::devices::tests::healthy;
    use super::*;

    #[test]
    fn the_odd_machine_out_is_named() {
        type Change = fn(&mut Vec<Nic>);
        let changes: [(Change, &str); 4] = [
            (
                |nics| nics[1].megabits = 100_000,
                "mlx5_1 has a speed of 100 Gb/s on node2, and of 400",
            ),
            (
                |nics| nics[0].mtu = Some(1024),
                "mlx5_0 has an MTU of 1024 on node2, and of 4096",
            ),
            (
                |nics| nics.truncate(1),
                "node2 has 1 RDMA port (mlx5_0), where other machines have 2",
            ),
            (
                |nics| {
                    nics.iter_mut()
                        .for_each(|nic| nic.medium = Medium::InfiniBand)
                },
                "RoCE on ranks 0-1, 3, InfiniBand on rank 2",
            ),
        ];
        for (change, said) in changes {
            let mut ranks: Vec<_> = (0..4).map(healthy).collect();
            assert_eq!(check(&ranks), []);
            change(&mut ranks[2].survey.nics);
            let findings = check(&ranks);
            let [finding] = &findings[..] else {
                panic!("{findings:?}")
            };
            assert!(finding.summary.contains(said), "{finding:?}");
            assert_eq!(finding.ranks, [2]);
        }
    }
}

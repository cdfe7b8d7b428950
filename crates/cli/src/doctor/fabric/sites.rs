//! The NICs to probe, each in the hands of one rank.

use std::collections::BTreeMap;

use braid::probe::Nic;

use crate::doctor::finding::NicName;
use crate::doctor::local::Rank;

#[derive(Clone, Debug)]
pub struct Site {
    pub name: NicName,
    /// Its place among its rank's NICs.
    pub index: usize,
    pub machine: usize,
    pub nic: Nic,
    /// `NCCL_CROSS_NIC=0` keeps its rings and trees on one rail.
    pub keeps_to_rails: bool,
}

/// Several ranks of a machine often see the same NICs, so each NIC goes to the rank that has the
/// fewest. They come in order of machine.
pub fn deal(ranks: &[Rank]) -> Vec<Site> {
    let mut machines: BTreeMap<&str, usize> = BTreeMap::new();
    let mut claims: BTreeMap<(usize, &str), Vec<Site>> = BTreeMap::new();
    for (number, rank) in ranks.iter().enumerate() {
        let next = machines.len();
        let machine = *machines.entry(&rank.survey.machine).or_insert(next);
        for (index, nic) in rank.survey.nics.iter().enumerate() {
            claims.entry((machine, &nic.name)).or_default().push(Site {
                name: NicName {
                    rank: number,
                    host: rank.survey.host.clone(),
                    name: nic.name.clone(),
                },
                index,
                machine,
                nic: nic.clone(),
                keeps_to_rails: rank.text_of("NCCL_CROSS_NIC").map(str::trim) == Some("0"),
            });
        }
    }
    // With only one NIC in all, its ranks can still probe each other through it.
    if claims.len() == 1 {
        return claims.into_values().flatten().collect();
    }
    let mut load = vec![0; ranks.len()];
    let dealt = claims.into_values().filter_map(|claims| {
        let site = claims.into_iter().min_by_key(|site| load[site.name.rank])?;
        load[site.name.rank] += 1;
        Some(site)
    });
    dealt.collect()
}

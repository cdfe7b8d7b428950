//! Flows as evidence: what an operator needs to find them in a switch.

use braid::probe::{Fate, Flow, Medium};

use super::sites::Site;
use super::trial::speed;
use crate::doctor::finding::{Finding, FlowEnd, Witness, name_medium};

const MOST_WITNESSES: usize = 4;

/// A flow with its sender and receiver.
pub type ObservedFlow<'a> = (usize, usize, &'a Flow);

pub fn with_witnesses<'a>(
    mut finding: Finding,
    sites: &[Site],
    observed: impl IntoIterator<Item = ObservedFlow<'a>>,
) -> Finding {
    let mut observed: Vec<_> = observed.into_iter().collect();
    // Different pairs say more than more flows of one.
    let mut pairs = observed.clone();
    pairs.dedup_by_key(|&mut (from, to, _)| (from, to));
    if pairs.len() > 1 {
        observed = pairs;
    }
    let witnesses = observed
        .into_iter()
        .map(|sighting| witness(sites, sighting));
    finding.flows.extend(witnesses.take(MOST_WITNESSES));
    finding
}

fn witness(sites: &[Site], (from, to, flow): ObservedFlow) -> Witness {
    let end = |site: &Site, side: usize| FlowEnd {
        nic: site.name.clone(),
        address: site.nic.address,
        port: flow.ports.map(|ports| ports[side]),
        lid: site.nic.lid,
    };
    let medium = sites[from].nic.medium;
    Witness {
        from: end(&sites[from], 0),
        to: end(&sites[to], 1),
        protocol: name_medium(medium).into(),
        flow_label: Some(flow.label).filter(|&label| medium == Medium::Roce && label != 0),
        bytes_per_second: speed(flow).map(|speed| speed.rate as u64),
        retransmits: speed(flow).and_then(|speed| speed.retransmits),
        failure: match &flow.fate {
            Fate::Silent(why) | Fate::Untried(why) => Some(why.clone()),
            Fate::OnlySmall => Some("only small packets pass".into()),
            Fate::Passed(_) | Fate::Elsewhere => None,
        },
    }
}

/// What bad flows have in common, as a sentence's end: one pair, one NIC, or nothing.
pub fn common_ground(sites: &[Site], observed: &[ObservedFlow]) -> String {
    let Some(&(from, to, _)) = observed.first() else {
        return String::new();
    };
    let is_in_all = |site: &usize| {
        observed
            .iter()
            .all(|(from, to, _)| site == from || site == to)
    };
    let shared: Vec<_> = [from, to]
        .into_iter()
        .filter(is_in_all)
        .map(|site| &sites[site].name)
        .collect();
    match shared[..] {
        [one, other] => format!("between {one} and {other}"),
        [one] => format!("to or from {one}"),
        _ => "between various NICs".into(),
    }
}

/// The ranks at their ends.
pub fn ranks(sites: &[Site], observed: &[ObservedFlow]) -> Vec<usize> {
    let ends = observed.iter().flat_map(|&(from, to, _)| [from, to]);
    ends.map(|site| sites[site].name.rank).collect()
}

/// How to get from a flow to the link that it crosses.
pub fn how_to_trace(medium: Medium) -> &'static str {
    match medium {
        Medium::InfiniBand => {
            "Trace these flows with `ibtracert LID LID`, and check the links that they share."
        }
        Medium::Roce | Medium::Tcp => {
            "Find the link that these flows share, with `traceroute --sport` or the switches' ECMP lookup \
             on their addresses and ports, and drain or mend it."
        }
    }
}

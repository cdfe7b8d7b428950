//! Flows that do not pass: a dead port, an unrouted rail or a dead path.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::mem::discriminant;
use std::time::Duration;

use anyhow::Result;
use braid::probe::{Fate, Flow, Medium, Pace};

use super::sites::Site;
use super::sweep::Sweep;
use super::trial::{Limits, Outcome, Prober, is_lost, was_tried};
use super::witness::{ObservedFlow, common_ground, how_to_trace, ranks, with_witnesses};
use crate::doctor::finding::{Finding, Kind, Severity};
use crate::text::{counted, list};

/// Long enough for TCP to repeat a lost SYN.
const PACE: Pace = Pace {
    patience: Duration::from_secs(2),
    window: Duration::from_millis(10),
};
const BATCHES: usize = 3;
/// In each direction, in one batch.
const TRIALS_PER_SITE: usize = 4;

/// Tries lost flows again on the same paths: all of them, or as many as show every NIC's lot.
pub fn confirm(sweep: &mut Sweep, limits: Limits, prober: &mut impl Prober) -> Result<()> {
    for batch in 0..BATCHES {
        let chosen = choose(sweep);
        if chosen.is_empty() || (batch > 0 && prober.elapsed() > limits.time) {
            break;
        }
        prober.show_progress("Trying lost flows again", batch, BATCHES);
        let trials: Vec<_> = chosen
            .iter()
            .map(|&place| sweep.outcomes[place].again())
            .collect();
        for (&place, flows) in chosen.iter().zip(prober.run(&trials, PACE)?) {
            let outcome = &mut sweep.outcomes[place];
            outcome.is_confirmed = true;
            let flows = outcome.flows.iter_mut().zip(flows);
            flows
                .filter(|(first, _)| is_lost(first))
                .for_each(|(first, second)| *first = second);
        }
        sweep
            .islands
            .learn(chosen.iter().map(|&place| &sweep.outcomes[place]));
    }
    Ok(())
}

fn choose(sweep: &Sweep) -> Vec<usize> {
    let Sweep {
        outcomes, islands, ..
    } = sweep;
    let sizes = islands.sizes();
    let is_doubtful =
        |&place: &usize| !outcomes[place].is_confirmed && outcomes[place].flows.iter().any(is_lost);
    let mut doubtful: Vec<_> = (0..outcomes.len()).filter(is_doubtful).collect();
    // First what could clear a lone NIC, with the most trustworthy partner.
    doubtful.sort_by_key(|&place| {
        let [a, b] = [outcomes[place].from, outcomes[place].to].map(|site| sizes[site]);
        (a.min(b) > 1, Reverse(a.max(b)))
    });
    // Trials between islands and within them have separate allowances, so neither hides the other.
    let mut load = vec![[[0; 2]; 2]; sizes.len()];
    doubtful.retain(|&place| {
        let Outcome { from, to, .. } = outcomes[place];
        let apart = usize::from(islands.are_apart(from, to));
        let fits = load[from][apart][0].max(load[to][apart][1]) < TRIALS_PER_SITE;
        load[from][apart][0] += usize::from(fits);
        load[to][apart][1] += usize::from(fits);
        fits
    });
    doubtful
}

pub fn diagnose(sites: &[Site], sweep: &Sweep) -> Vec<Finding> {
    let Sweep {
        outcomes, islands, ..
    } = sweep;
    let sizes = islands.sizes();
    let working: BTreeSet<_> = (0..sites.len())
        .filter(|&site| sizes[site] > 1)
        .map(|site| sites[site].nic.medium)
        .collect();
    let mut of_ports: BTreeMap<usize, Vec<ObservedFlow>> = BTreeMap::new();
    let (mut of_islands, mut of_paths, mut of_everything) = (Vec::new(), Vec::new(), Vec::new());
    for &Outcome {
        from,
        to,
        ref flows,
        ..
    } in outcomes.iter().filter(|outcome| outcome.is_confirmed)
    {
        let lost = flows
            .iter()
            .filter(|flow| is_lost(flow))
            .map(|flow| (from, to, flow));
        match (sizes[from], sizes[to]) {
            _ if !islands.are_apart(from, to) => of_paths.extend(lost),
            _ if !working.contains(&sites[from].nic.medium) => of_everything.extend(lost),
            (2.., 2..) => of_islands.extend(lost),
            _ => {
                for site in [from, to].into_iter().filter(|&site| sizes[site] == 1) {
                    of_ports.entry(site).or_default().extend(lost.clone());
                }
            }
        }
    }
    let ports = of_ports.iter().filter(|(_, lost)| !lost.is_empty());
    let mut findings: Vec<_> = ports
        .map(|(&site, lost)| dead_port(sites, site, lost))
        .collect();
    findings.extend(nothing_passes(sites, &of_everything));
    findings.extend(separate_islands(sites, sweep, &of_islands));
    let (large, all): (Vec<_>, Vec<_>) = of_paths.into_iter().partition(is_only_large_lost);
    findings.extend(
        [all, large]
            .iter()
            .filter_map(|lost| dead_paths(sites, sweep, lost)),
    );
    findings
}

const MATCH_THE_MTU: &str =
    "A switch port has a smaller MTU than the NICs. Raise it, or lower theirs.";

fn is_only_large_lost((.., flow): &ObservedFlow) -> bool {
    flow.fate == Fate::OnlySmall
}

/// Mostly: some may have met a dead path too.
fn are_only_large_lost(lost: &[ObservedFlow]) -> bool {
    2 * lost.iter().filter(|lost| is_only_large_lost(lost)).count() > lost.len()
}

fn dead_port(sites: &[Site], site: usize, lost: &[ObservedFlow]) -> Finding {
    let Site { name, nic, .. } = &sites[site];
    let (what, remedy) = match nic.medium {
        _ if are_only_large_lost(lost) => (
            "exchanges only small packets with the other NICs",
            MATCH_THE_MTU,
        ),
        Medium::InfiniBand => (
            "has a link but reaches no other NIC",
            "Check its cable and switch port, its partition key, and the subnet manager's log.",
        ),
        Medium::Roce | Medium::Tcp => (
            "has a link but reaches no other NIC",
            "Check its cable, its switch port and VLAN, its address and routes, and any firewall.",
        ),
    };
    let summary = format!("{name} {what}, on any flow");
    let finding = Finding::new(Severity::Fault, Kind::DeadPort, summary, remedy);
    with_witnesses(finding.blaming(name.clone()), sites, lost.iter().copied())
}

fn nothing_passes(sites: &[Site], lost: &[ObservedFlow]) -> Option<Finding> {
    let (what, remedy) = match sites[lost.first()?.0].nic.medium {
        _ if are_only_large_lost(lost) => ("only small packets pass", MATCH_THE_MTU),
        Medium::Tcp => (
            "no flow passes",
            "Check the routes, and that no firewall blocks high ports.",
        ),
        Medium::Roce => (
            "no flow passes",
            "Check the routes, the GIDs in use, NCCL_IB_TC, and that UDP port 4791 is let through.",
        ),
        Medium::InfiniBand => (
            "no flow passes",
            "Check NCCL_IB_PKEY, NCCL_IB_SL, and that the ports are on one fabric.",
        ),
    };
    let (place, hint) = match sites.len() {
        2 => (
            common_ground(sites, lost),
            " A third NIC would show which end is to blame.",
        ),
        _ => ("between any two NICs".into(), ""),
    };
    let summary = format!("{what} {place}");
    let finding = Finding::new(
        Severity::Fault,
        Kind::SplitFabric,
        summary,
        format!("{remedy}{hint}"),
    );
    Some(with_witnesses(
        finding.of_ranks(ranks(sites, lost)),
        sites,
        lost.iter().copied(),
    ))
}

fn separate_islands(sites: &[Site], sweep: &Sweep, lost: &[ObservedFlow]) -> Option<Finding> {
    let ends = lost.iter().flat_map(|&(from, to, _)| [from, to]);
    let mut islands: BTreeMap<_, Vec<&Site>> = ends
        .map(|site| (sweep.islands.of(site), Vec::new()))
        .collect();
    for (number, site) in sites.iter().enumerate() {
        islands
            .entry(sweep.islands.of(number))
            .and_modify(|members| members.push(site));
    }
    let mut islands: Vec<_> = islands.into_values().collect();
    islands.sort_by_key(|members| Reverse(members.len()));
    let (largest, others) = islands.split_first()?;
    let machines: BTreeSet<_> = largest.iter().map(|site| site.machine).collect();
    // Rails run side by side through the same machines, where a split parts machines.
    let are_rails = others
        .iter()
        .all(|island| island.iter().any(|site| machines.contains(&site.machine)));
    let describe = |members: &Vec<&Site>| {
        let names: BTreeSet<_> = members.iter().map(|site| &site.name.name).collect();
        let mut hosts: Vec<_> = members.iter().map(|site| &site.name.host).collect();
        hosts.dedup();
        let place = if are_rails {
            counted(hosts.len(), "machine")
        } else {
            list(hosts)
        };
        format!("[{} on {place}]", list(names))
    };
    let (number, groups) = (islands.len(), list(islands.iter().map(describe)));
    let summary =
        |noun| format!("the NICs form {number} {noun} with no route between them: {groups}");
    let finding = if !are_rails {
        let remedy =
            "Check the uplinks and routes of the switches that the smaller groups hang on.";
        Finding::new(
            Severity::Fault,
            Kind::SplitFabric,
            summary("groups"),
            remedy,
        )
    } else if sites.iter().all(|site| site.keeps_to_rails) {
        let remedy = "NCCL_CROSS_NIC=0 keeps rings and trees on one rail; sends between rails would still fail.";
        Finding::new(Severity::Note, Kind::UnroutedRail, summary("rails"), remedy)
    } else {
        let remedy = "Route between the rails' subnets, with a source rule for each NIC. If they are \
            meant to be apart, set NCCL_CROSS_NIC=0, or NCCL_IB_SUBNET_AWARE_ROUTING=1 on RoCE.";
        Finding::new(
            Severity::Warning,
            Kind::UnroutedRail,
            summary("rails"),
            remedy,
        )
    };
    let finding = finding.of_ranks(others.iter().flatten().map(|site| site.name.rank));
    Some(with_witnesses(finding, sites, lost.iter().copied()))
}

fn dead_paths(sites: &[Site], sweep: &Sweep, lost: &[ObservedFlow]) -> Option<Finding> {
    let trace = how_to_trace(sites[lost.first()?.0].nic.medium);
    let within = sweep
        .outcomes
        .iter()
        .filter(|outcome| !sweep.islands.are_apart(outcome.from, outcome.to));
    let flows = within.flat_map(|outcome| &outcome.flows);
    let tried = flows.clone().filter(|flow| was_tried(flow)).count();
    let is_alike = |flow: &&Flow| discriminant(&flow.fate) == discriminant(&lost[0].2.fate);
    let failed = flows.filter(is_alike).count();
    let (what, remedy) = match are_only_large_lost(lost) {
        true => (
            "drops full-sized packets",
            format!("{MATCH_THE_MTU} {trace}"),
        ),
        false => ("is dead", trace.into()),
    };
    let summary = format!(
        "a path {what}: {failed} of {tried} flows were lost, {}, while the same NICs pass other flows",
        common_ground(sites, lost)
    );
    let finding = Finding::new(Severity::Fault, Kind::DeadPath, summary, remedy);
    Some(with_witnesses(
        finding.of_ranks(ranks(sites, lost)),
        sites,
        lost.iter().copied(),
    ))
}

//! Probing every pair of NICs, and finding what is to blame. Nothing here makes a system call:
//! the network and the clock are behind [`Prober`].
//!
//! A quick *sweep* in parallel rounds raises suspicions. Only what fails again when it is measured
//! again, with more patience or alone, is named.

mod islands;
mod losses;
mod rounds;
mod sites;
mod slowness;
mod sweep;
#[cfg(test)]
mod tests;
mod trial;
mod witness;

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::Result;
use braid::probe::{Counters, Fate};
pub use sites::{Site, deal};

use super::finding::{Finding, Kind, Severity};
use crate::text::counted;
pub use trial::{Limits, Prober, Trial};
use trial::{Outcome, quantile, was_tried};

#[derive(Clone, Debug)]
pub struct Probe {
    pub sites: Vec<Site>,
    /// For each site, the median rate of the flows that it sent and that it received.
    pub rates: Vec<[Option<f32>; 2]>,
    /// For each site, those that rose during the probe, and by how much.
    pub counters: Vec<Counters>,
    /// Each direction counts.
    pub pairs: usize,
    pub pairs_probed: usize,
    pub rounds: usize,
    pub flows: usize,
    pub time: Duration,
    pub findings: Vec<Finding>,
}

pub fn probe(sites: &[Site], limits: Limits, prober: &mut impl Prober) -> Result<Probe> {
    let mut sweep = sweep::run(sites, limits, prober)?;
    losses::confirm(&mut sweep, limits, prober)?;
    let mut findings = losses::diagnose(sites, &sweep);
    findings.extend(slowness::diagnose(sites, &sweep, limits, prober)?);
    findings.extend(untried(sites, &sweep.outcomes));
    if sweep.pairs == 0 {
        let remedy = "Start ranks on two machines or more that have the same kind of NIC.";
        findings.push(Finding::new(
            Severity::Note,
            Kind::ProbeIncomplete,
            "there is no pair of NICs to probe",
            remedy,
        ));
    } else if sweep.pairs_left > 0 {
        let summary = format!(
            "the time ran out with {} of {} pairs not probed",
            sweep.pairs_left, sweep.pairs
        );
        let remedy = "Every NIC took part in each round. Raise --time-limit to try every pair.";
        findings.push(Finding::new(
            Severity::Note,
            Kind::ProbeIncomplete,
            summary,
            remedy,
        ));
    }

    let mut rates = vec![[Vec::new(), Vec::new()]; sites.len()];
    for outcome in &sweep.outcomes {
        for (way, site) in [outcome.from, outcome.to].into_iter().enumerate() {
            rates[site][way].extend(outcome.speeds().map(|speed| speed.rate));
        }
    }
    Ok(Probe {
        sites: sites.to_vec(),
        rates: rates
            .into_iter()
            .map(|ways| ways.map(|rates| quantile(rates, 0.5)))
            .collect(),
        counters: vec![Counters::new(); sites.len()],
        pairs: sweep.pairs,
        pairs_probed: sweep
            .outcomes
            .iter()
            .filter(|outcome| outcome.flows.iter().any(was_tried))
            .count(),
        rounds: sweep.rounds,
        flows: limits.flows,
        time: prober.elapsed(),
        findings,
    })
}

/// Pairs that a rank could not even try.
fn untried(sites: &[Site], outcomes: &[Outcome]) -> Option<Finding> {
    let mut causes: BTreeMap<&str, Vec<&Outcome>> = BTreeMap::new();
    for outcome in outcomes {
        if let Some(Fate::Untried(why)) = outcome.flows.first().map(|flow| &flow.fate) {
            causes.entry(why).or_default().push(outcome);
        }
    }
    let (why, sufferers) = causes.iter().max_by_key(|(_, sufferers)| sufferers.len())?;
    let pairs = counted(causes.values().map(Vec::len).sum(), "pair");
    let [from, to] = [sufferers[0].from, sufferers[0].to].map(|site| &sites[site].name);
    let finding = Finding::new(
        Severity::Warning,
        Kind::ProbeIncomplete,
        format!("{pairs} could not be probed, such as {from} to {to}: {why}"),
        "A job would meet the same refusal. Check `ulimit -n`, `ulimit -l` and the settings that it names.",
    );
    Some(finding.of_ranks([from.rank, to.rank]))
}

//! Flows that pass, but slowly: a slow port or a slow path.
//!
//! In the sweep, flows compete for paths and processors, so it only ranks the suspects. Each is
//! then measured alone, turn about with a *control*: a pair that did well. It is slow only if the
//! most that it could have carried is, three times, far below what the control did carry, and it
//! never does better.

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::Result;
use braid::probe::{Flow, Medium, Pace, Speed};

use super::sites::Site;
use super::sweep::Sweep;
use super::trial::{Limits, Outcome, Prober, Trial, quantile, speed};
use super::witness::{Sighting, common_ground, how_to_trace, ranks, with_witnesses};
use crate::doctor::finding::{Finding, Kind, Severity, format_rate};
use crate::text::counted;

const PACE: Pace = Pace {
    patience: Duration::from_secs(1),
    window: Duration::from_millis(40),
};
/// On one TCP stream, in bytes a second.
const ANY_PROCESSOR_CARRIES: f32 = 125e6;
/// In which a flow must be slow.
const HEARINGS: usize = 3;
/// In which a busy processor may leave that open.
const MISTRIALS: usize = 2;
/// Suspects come worst first, so after this many have been cleared the rest are let go.
const ACQUITTALS: usize = 4;
/// Enough to trace a path by.
const SLOW_PAIRS: usize = 3;
/// Beyond the time limit, only so many suspects are still heard.
const FEWEST_SUSPECTS: usize = 2;

/// NICs are compared only with those of their kind and link speed.
pub fn diagnose(
    sites: &[Site],
    sweep: &Sweep,
    limits: Limits,
    prober: &mut impl Prober,
) -> Result<Vec<Finding>> {
    let mut classes: BTreeMap<_, Vec<&Outcome>> = BTreeMap::new();
    for outcome in sweep
        .outcomes
        .iter()
        .filter(|outcome| outcome.best_rate().is_some())
    {
        let [from, to] = [outcome.from, outcome.to].map(|site| &sites[site].nic);
        classes
            .entry((from.medium, from.megabits.min(to.megabits)))
            .or_default()
            .push(outcome);
    }
    let mut findings = Vec::new();
    for ((medium, _), mut outcomes) in classes {
        outcomes.sort_by_cached_key(|outcome| outcome.best_rate().map(f32::to_bits));
        let mut court = Court {
            sites,
            limits,
            prober,
            medium,
            // Typical of the healthy, even if most pairs have a slow end.
            controls: &outcomes[outcomes.len() * 3 / 4..],
            controls_run: 0,
            bar: 0.0,
            heard: 0,
            unheard: 0,
        };
        findings.extend(court.judge(&outcomes)?);
    }
    Ok(findings)
}

struct Court<'a, P> {
    sites: &'a [Site],
    limits: Limits,
    prober: &'a mut P,
    medium: Medium,
    controls: &'a [&'a Outcome],
    controls_run: usize,
    /// A flow whose ceiling is above this is not worth a hearing.
    bar: f32,
    heard: usize,
    unheard: usize,
}

/// Flows that were found slow, and what the controls carried meanwhile.
struct Conviction {
    flows: Vec<(usize, usize, Flow)>,
    yardstick: f32,
}

impl Conviction {
    fn sightings(&self) -> impl Iterator<Item = Sighting<'_>> {
        self.flows.iter().map(|(from, to, flow)| (*from, *to, flow))
    }

    /// The best, since a flow may have waited behind what the one before left in a switch.
    fn rate(&self) -> f32 {
        let speeds = self.flows.iter().filter_map(|(.., flow)| speed(flow));
        speeds.map(|speed| speed.rate).fold(0.0, f32::max)
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Charge {
    EveryFlow,
    AnyFlow,
}

/// What one flow did at each hearing in which it passed.
#[derive(Clone, Default)]
struct Record(Vec<Speed>);

impl Record {
    fn times_below(&self, bar: f32) -> usize {
        self.0.iter().filter(|speed| speed.ceiling < bar).count()
    }

    fn is_cleared(&self, bar: f32) -> bool {
        self.0.iter().any(|speed| speed.rate >= bar)
            || self.0.len() - self.times_below(bar) > MISTRIALS
    }

    fn is_slow(&self, bar: f32) -> bool {
        !self.is_cleared(bar) && self.times_below(bar) >= HEARINGS
    }
}

impl Charge {
    fn has_failed(self, records: &[Record], bar: f32) -> bool {
        // A flow on a dead path has no say.
        let mut heard = records.iter().filter(|record| !record.0.is_empty());
        match self {
            Self::EveryFlow => heard.any(|record| record.is_cleared(bar)),
            Self::AnyFlow => heard.all(|record| record.is_cleared(bar)),
        }
    }
}

/// Sending or receiving; an index into a pair of ends.
type Way = usize;

fn ceilings<'a>(outcomes: impl IntoIterator<Item = &'a Outcome>) -> impl Iterator<Item = f32> {
    outcomes
        .into_iter()
        .flat_map(Outcome::speeds)
        .map(|speed| speed.ceiling)
}

impl<P: Prober> Court<'_, P> {
    /// Below this a flow is slow, where others reach `usual`.
    fn bar_for(&self, usual: f32) -> f32 {
        match self.medium {
            // One stream's rate also depends on where its threads happen to run.
            Medium::Tcp => ANY_PROCESSOR_CARRIES.min(usual / 2.0).max(usual / 4.0),
            _ => usual / 2.0,
        }
    }

    fn run(&mut self, trial: &Trial) -> Result<Outcome> {
        let mut results = self.prober.run(std::slice::from_ref(trial), PACE)?;
        Ok(Outcome::new(trial, results.pop().unwrap_or_default()))
    }

    fn run_control(&mut self) -> Result<f32> {
        let control = self.controls[self.controls_run % self.controls.len()].again();
        self.controls_run += 1;
        Ok(self.run(&control)?.best_rate().unwrap_or(0.0))
    }

    fn has_time(&mut self) -> bool {
        let has_time = self.heard < FEWEST_SUSPECTS || self.prober.elapsed() < self.limits.time;
        self.heard += usize::from(has_time);
        self.unheard += usize::from(!has_time);
        self.prober.show_progress(
            "Measuring suspects alone",
            self.heard,
            self.heard + ACQUITTALS,
        );
        has_time
    }

    /// Runs the trials in turn, and takes the flows in one place of each for one flow.
    fn hear(&mut self, trials: &[Trial], charge: Charge) -> Result<Option<Conviction>> {
        let mut records = vec![Record::default(); self.limits.flows];
        let (mut runs, mut yardsticks) = (Vec::new(), Vec::new());
        for trial in trials.iter().cycle().take(HEARINGS + MISTRIALS) {
            let run = self.run(trial)?;
            for (record, flow) in records.iter_mut().zip(&run.flows) {
                record.0.extend(speed(flow));
            }
            if charge.has_failed(&records, self.bar) {
                return Ok(None);
            }
            runs.push(run);
            yardsticks.push(self.run_control()?);
            if records
                .iter()
                .all(|record| record.is_cleared(self.bar) || record.is_slow(self.bar))
            {
                break;
            }
        }
        let yardstick = quantile(yardsticks, 0.5).unwrap_or(0.0);
        let bar = self.bar.min(self.bar_for(yardstick));
        let mut flows = Vec::new();
        for run in runs.into_iter().rev().take(trials.len()) {
            let judged = run.flows.into_iter().zip(&records);
            let slow = judged.filter(|(flow, record)| record.is_slow(bar) && speed(flow).is_some());
            flows.extend(slow.map(|(flow, _)| (run.from, run.to, flow)));
        }
        let stands = !flows.is_empty() && !charge.has_failed(&records, bar);
        Ok(stands.then_some(Conviction { flows, yardstick }))
    }

    fn judge(&mut self, outcomes: &[&Outcome]) -> Result<Vec<Finding>> {
        let swept = self.controls[0].best_rate().unwrap_or(0.0);
        let usual = self.run_control()?.max(swept);
        self.bar = self.bar_for(usual);
        let ports = self.judge_ports(outcomes)?;
        let is_unexplained = |outcome: &&Outcome| {
            !ports.contains_key(&outcome.from) && !ports.contains_key(&outcome.to)
        };
        let rest: Vec<_> = outcomes.iter().copied().filter(is_unexplained).collect();
        let mut findings: Vec<_> = ports
            .iter()
            .map(|(&site, ways)| self.slow_port(site, ways))
            .collect();
        findings.extend(self.judge_paths(&rest)?);
        if self.unheard > 0 {
            let summary = format!(
                "the time ran out with {} not measured again",
                counted(self.unheard, "slow suspect")
            );
            findings.push(Finding::new(
                Severity::Note,
                Kind::ProbeIncomplete,
                summary,
                "Raise --time-limit.",
            ));
        }
        Ok(findings)
    }

    /// A port is slow if fresh flows are, even with the partners that it did best with.
    fn judge_ports(
        &mut self,
        outcomes: &[&Outcome],
    ) -> Result<BTreeMap<usize, [Option<Conviction>; 2]>> {
        let mut records: BTreeMap<(usize, Way), Vec<&Outcome>> = BTreeMap::new();
        for &outcome in outcomes {
            for (way, site) in [outcome.from, outcome.to].into_iter().enumerate() {
                records.entry((site, way)).or_default().push(outcome);
            }
        }
        // With one partner, either end could be to blame.
        let suspects = records
            .iter()
            .filter(|(_, record)| record.len() > 1)
            .filter_map(|(&port, record)| {
                let usual = quantile(ceilings(record.iter().copied()), 0.6)?;
                (usual < self.bar).then_some((usual.to_bits(), port, record))
            });
        let mut suspects: Vec<_> = suspects.collect();
        suspects.sort_by_key(|&(usual, port, _)| (usual, port));

        let (mut convicted, mut acquitted) = (BTreeMap::<_, [_; 2]>::new(), 0);
        for (_, (site, way), record) in suspects {
            if acquitted == ACQUITTALS || !self.has_time() {
                continue;
            }
            let best = record.iter().rev().take(HEARINGS);
            let trials: Vec<_> = best
                .map(|best| Trial::fresh(best.from, best.to, self.limits.flows))
                .collect();
            match self.hear(&trials, Charge::EveryFlow)? {
                Some(conviction) => convicted.entry(site).or_default()[way] = Some(conviction),
                None => acquitted += 1,
            }
        }
        Ok(convicted)
    }

    fn slow_port(&self, site: usize, ways: &[Option<Conviction>; 2]) -> Finding {
        let name = &self.sites[site].name;
        let said = ["sends", "receives"]
            .into_iter()
            .zip(ways)
            .filter_map(|(verb, way)| {
                Some(format!(
                    "{verb} at {}",
                    format_rate(way.as_ref()?.rate().into())
                ))
            });
        let said = said.collect::<Vec<_>>().join(" and ");
        let yardstick = ways
            .iter()
            .flatten()
            .map(|way| way.yardstick)
            .fold(0.0, f32::max);
        let finding = Finding::new(
            Severity::Fault,
            Kind::SlowPort,
            format!(
                "{name} is slow with every partner and flow: it {said}, where others reach {}",
                format_rate(yardstick.into())
            ),
            "If no job is using it: check its cable and transceiver, its switch port's errors and \
             pauses, and its PCIe link's width and speed (`lspci -vv`).",
        );
        let sightings = ways.iter().flatten().flat_map(Conviction::sightings);
        with_witnesses(finding.blaming(name.clone()), self.sites, sightings)
    }

    fn judge_paths(&mut self, outcomes: &[&Outcome]) -> Result<Option<Finding>> {
        let suspects = outcomes.iter().filter_map(|&outcome| {
            let lowest = ceilings([outcome]).reduce(f32::min)?;
            (lowest < self.bar).then_some((lowest.to_bits(), outcome))
        });
        let mut suspects: Vec<_> = suspects.collect();
        suspects.sort_by_key(|&(lowest, _)| lowest);

        let (mut convictions, mut acquitted) = (Vec::new(), 0);
        for (_, suspect) in suspects {
            if acquitted == 2 * ACQUITTALS || convictions.len() == SLOW_PAIRS || !self.has_time() {
                break;
            }
            match self.hear(&[suspect.again()], Charge::AnyFlow)? {
                Some(conviction) => convictions.push(conviction),
                None => acquitted += 1,
            }
        }
        let Some(first) = convictions.first() else {
            return Ok(None);
        };
        let confirmed: Vec<_> = convictions.iter().flat_map(Conviction::sightings).collect();
        let speeds = confirmed.iter().filter_map(|(.., flow)| speed(flow));
        let as_slow = 1.25 * quantile(speeds.map(|speed| speed.ceiling), 0.5).unwrap_or(0.0);
        let swept = outcomes.iter().flat_map(|outcome| {
            outcome
                .flows
                .iter()
                .map(|flow| (outcome.from, outcome.to, flow))
        });
        let mut alike: Vec<_> = swept
            .filter(|(.., flow)| speed(flow).is_some_and(|speed| speed.ceiling < as_slow))
            .collect();
        let number = alike.len();
        alike.extend(&confirmed);
        let summary = format!(
            "a path is slow: it carries {} where others carry {}. {number} of {} flows were as slow, {}",
            format_rate(first.rate().into()),
            format_rate(first.yardstick.into()),
            ceilings(outcomes.iter().copied()).count(),
            common_ground(self.sites, &alike),
        );
        let remedy = format!(
            "{} Another job may also be filling it.",
            how_to_trace(self.medium)
        );
        let finding = Finding::new(Severity::Fault, Kind::SlowPath, summary, remedy);
        Ok(Some(with_witnesses(
            finding.of_ranks(ranks(self.sites, &confirmed)),
            self.sites,
            confirmed,
        )))
    }
}

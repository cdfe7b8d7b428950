//! Flows that pass, but slowly: a slow port or a slow path.
//!
//! In the sweep, flows compete for paths and processors, so it only ranks the suspects. Each is
//! then measured alone, turn about with a *control*: a pair that did well. It is slow only if the
//! most that it could have carried is, three times, far below what the control did carry, and it
//! never does better.

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::Result;
use braid::SLOW;
use braid::probe::{Flow, Medium, Pace, Speed};

use super::sites::Site;
use super::sweep::Sweep;
use super::trial::{Limits, Outcome, Prober, Trial, quantile, speed};
use super::witness::{ObservedFlow, common_ground, how_to_trace, ranks, with_witnesses};
use crate::doctor::finding::{Finding, Kind, Severity, format_rate};
use crate::text::counted;

const PACE: Pace = Pace {
    patience: Duration::from_secs(1),
    window: Duration::from_millis(40),
};
/// On one TCP stream, in bytes a second.
const ANY_PROCESSOR_CARRIES: f32 = 125e6;
/// Runs in which a flow must be slow.
const SLOW_RUNS: usize = 3;
/// Runs in which a busy processor may leave that open.
const INCONCLUSIVE_RUNS: usize = 2;
/// Suspects come worst first, so after this many have been cleared the rest are skipped.
const MAX_CLEARED: usize = 4;
/// Enough to trace a path by.
const SLOW_PAIRS: usize = 3;
/// Beyond the time limit, only so many suspects are still retested.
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
        let mut retest = Retest {
            sites,
            limits,
            prober,
            medium,
            // Typical of the healthy, even if most pairs have a slow end.
            controls: &outcomes[outcomes.len() * 3 / 4..],
            controls_run: 0,
            threshold: 0.0,
            retested: 0,
            skipped: 0,
        };
        findings.extend(retest.diagnose(&outcomes)?);
    }
    Ok(findings)
}

struct Retest<'a, P> {
    sites: &'a [Site],
    limits: Limits,
    prober: &'a mut P,
    medium: Medium,
    controls: &'a [&'a Outcome],
    controls_run: usize,
    /// A flow whose ceiling is above this is not measured again.
    threshold: f32,
    retested: usize,
    skipped: usize,
}

/// Flows that were found slow, and what the controls carried meanwhile.
struct Slow {
    flows: Vec<(usize, usize, Flow)>,
    control_rate: f32,
}

impl Slow {
    fn observed(&self) -> impl Iterator<Item = ObservedFlow<'_>> {
        self.flows.iter().map(|(from, to, flow)| (*from, *to, flow))
    }

    /// The best, since a flow may have waited behind what the one before left in a switch.
    fn rate(&self) -> f32 {
        let speeds = self.flows.iter().filter_map(|(.., flow)| speed(flow));
        speeds.map(|speed| speed.rate).fold(0.0, f32::max)
    }
}

/// Which flows of a trial are thought to be slow.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Hypothesis {
    EveryFlow,
    AnyFlow,
}

/// What one flow did in each run in which it passed.
#[derive(Clone, Default)]
struct Record(Vec<Speed>);

impl Record {
    fn times_below(&self, threshold: f32) -> usize {
        self.0
            .iter()
            .filter(|speed| speed.ceiling < threshold)
            .count()
    }

    fn is_cleared(&self, threshold: f32) -> bool {
        self.0.iter().any(|speed| speed.rate >= threshold)
            || self.0.len() - self.times_below(threshold) > INCONCLUSIVE_RUNS
    }

    fn is_slow(&self, threshold: f32) -> bool {
        !self.is_cleared(threshold) && self.times_below(threshold) >= SLOW_RUNS
    }
}

impl Hypothesis {
    fn is_refuted(self, records: &[Record], threshold: f32) -> bool {
        // A flow on a dead path has no say.
        let mut passed = records.iter().filter(|record| !record.0.is_empty());
        match self {
            Self::EveryFlow => passed.any(|record| record.is_cleared(threshold)),
            Self::AnyFlow => passed.all(|record| record.is_cleared(threshold)),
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

impl<P: Prober> Retest<'_, P> {
    /// Below this a flow is slow, where others reach `usual`.
    fn threshold_for(&self, usual: f32) -> f32 {
        match self.medium {
            // One stream's rate also depends on where its threads happen to run.
            Medium::Tcp => ANY_PROCESSOR_CARRIES
                .min(usual / SLOW as f32)
                .max(usual / 4.0),
            _ => usual / SLOW as f32,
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
        let has_time = self.retested < FEWEST_SUSPECTS || self.prober.elapsed() < self.limits.time;
        self.retested += usize::from(has_time);
        self.skipped += usize::from(!has_time);
        self.prober.show_progress(
            "Measuring suspects alone",
            self.retested,
            self.retested + MAX_CLEARED,
        );
        has_time
    }

    /// Runs the trials in turn, and takes the flows in one place of each for one flow.
    fn measure_alone(&mut self, trials: &[Trial], hypothesis: Hypothesis) -> Result<Option<Slow>> {
        let mut records = vec![Record::default(); self.limits.flows];
        let (mut runs, mut control_rates) = (Vec::new(), Vec::new());
        for trial in trials.iter().cycle().take(SLOW_RUNS + INCONCLUSIVE_RUNS) {
            let run = self.run(trial)?;
            for (record, flow) in records.iter_mut().zip(&run.flows) {
                record.0.extend(speed(flow));
            }
            if hypothesis.is_refuted(&records, self.threshold) {
                return Ok(None);
            }
            runs.push(run);
            control_rates.push(self.run_control()?);
            if records
                .iter()
                .all(|record| record.is_cleared(self.threshold) || record.is_slow(self.threshold))
            {
                break;
            }
        }
        let control_rate = quantile(control_rates, 0.5).unwrap_or(0.0);
        let threshold = self.threshold.min(self.threshold_for(control_rate));
        let mut flows = Vec::new();
        for run in runs.into_iter().rev().take(trials.len()) {
            let judged = run.flows.into_iter().zip(&records);
            let slow =
                judged.filter(|(flow, record)| record.is_slow(threshold) && speed(flow).is_some());
            flows.extend(slow.map(|(flow, _)| (run.from, run.to, flow)));
        }
        let is_confirmed = !flows.is_empty() && !hypothesis.is_refuted(&records, threshold);
        Ok(is_confirmed.then_some(Slow {
            flows,
            control_rate,
        }))
    }

    fn diagnose(&mut self, outcomes: &[&Outcome]) -> Result<Vec<Finding>> {
        let swept = self.controls[0].best_rate().unwrap_or(0.0);
        let usual = self.run_control()?.max(swept);
        self.threshold = self.threshold_for(usual);
        let ports = self.find_slow_ports(outcomes)?;
        let is_unexplained = |outcome: &&Outcome| {
            !ports.contains_key(&outcome.from) && !ports.contains_key(&outcome.to)
        };
        let rest: Vec<_> = outcomes.iter().copied().filter(is_unexplained).collect();
        let mut findings: Vec<_> = ports
            .iter()
            .map(|(&site, ways)| self.slow_port(site, ways))
            .collect();
        findings.extend(self.find_slow_path(&rest)?);
        if self.skipped > 0 {
            let summary = format!(
                "the time ran out with {} not measured again",
                counted(self.skipped, "slow suspect")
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
    fn find_slow_ports(
        &mut self,
        outcomes: &[&Outcome],
    ) -> Result<BTreeMap<usize, [Option<Slow>; 2]>> {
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
                (usual < self.threshold).then_some((usual.to_bits(), port, record))
            });
        let mut suspects: Vec<_> = suspects.collect();
        suspects.sort_by_key(|&(usual, port, _)| (usual, port));

        let (mut slow_ports, mut cleared) = (BTreeMap::<_, [_; 2]>::new(), 0);
        for (_, (site, way), record) in suspects {
            if cleared == MAX_CLEARED || !self.has_time() {
                continue;
            }
            let best = record.iter().rev().take(SLOW_RUNS);
            let trials: Vec<_> = best
                .map(|best| Trial::fresh(best.from, best.to, self.limits.flows))
                .collect();
            match self.measure_alone(&trials, Hypothesis::EveryFlow)? {
                Some(slow) => slow_ports.entry(site).or_default()[way] = Some(slow),
                None => cleared += 1,
            }
        }
        Ok(slow_ports)
    }

    fn slow_port(&self, site: usize, ways: &[Option<Slow>; 2]) -> Finding {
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
        let control_rate = ways
            .iter()
            .flatten()
            .map(|way| way.control_rate)
            .fold(0.0, f32::max);
        let finding = Finding::new(
            Severity::Fault,
            Kind::SlowPort,
            format!(
                "{name} is slow with every partner and flow: it {said}, where others reach {}",
                format_rate(control_rate.into())
            ),
            "If no job is using it: check its cable and transceiver, its switch port's errors and \
             pauses, and its PCIe link's width and speed (`lspci -vv`).",
        );
        let observed = ways.iter().flatten().flat_map(Slow::observed);
        with_witnesses(finding.blaming(name.clone()), self.sites, observed)
    }

    fn find_slow_path(&mut self, outcomes: &[&Outcome]) -> Result<Option<Finding>> {
        let suspects = outcomes.iter().filter_map(|&outcome| {
            let lowest = ceilings([outcome]).reduce(f32::min)?;
            (lowest < self.threshold).then_some((lowest.to_bits(), outcome))
        });
        let mut suspects: Vec<_> = suspects.collect();
        suspects.sort_by_key(|&(lowest, _)| lowest);

        let (mut slow_pairs, mut cleared) = (Vec::new(), 0);
        for (_, suspect) in suspects {
            if cleared == 2 * MAX_CLEARED || slow_pairs.len() == SLOW_PAIRS || !self.has_time() {
                break;
            }
            match self.measure_alone(&[suspect.again()], Hypothesis::AnyFlow)? {
                Some(slow) => slow_pairs.push(slow),
                None => cleared += 1,
            }
        }
        let Some(first) = slow_pairs.first() else {
            return Ok(None);
        };
        let confirmed: Vec<_> = slow_pairs.iter().flat_map(Slow::observed).collect();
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
            format_rate(first.control_rate.into()),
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

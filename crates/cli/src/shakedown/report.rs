//! The report, which the manual describes. Within a version, fields are only added.

use std::fmt;
use std::time::SystemTime;

use serde::Serialize;
use serde_json::Value;

use super::steps::Step;
use super::trial::Trial;
use crate::text::printable;

#[derive(Serialize)]
pub struct Report {
    format: &'static str,
    version: u32,
    braid_version: &'static str,
    started: String,
    architecture: &'static str,
    pub steps: Vec<Entry>,
}

impl Default for Report {
    fn default() -> Self {
        Self {
            format: "braid-shakedown",
            version: 1,
            braid_version: env!("CARGO_PKG_VERSION"),
            started: humantime::format_rfc3339_seconds(SystemTime::now()).to_string(),
            architecture: std::env::consts::ARCH,
            steps: Vec::new(),
        }
    }
}

impl Report {
    pub fn has_passed(&self) -> bool {
        let mut outcomes = self.steps.iter().map(|entry| entry.verdict.outcome);
        outcomes.all(|outcome| outcome != Outcome::Failed)
    }

    /// What an earlier step printed.
    pub fn output(&self, step: Step) -> &Value {
        let entry = self.steps.iter().find(|entry| entry.name == step.name());
        entry.map_or(&Value::Null, |entry| &entry.output)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Outcome {
    Passed,
    Failed,
    Skipped,
}

#[derive(Debug, Serialize)]
pub struct Verdict {
    pub outcome: Outcome,
    pub summary: String,
}

impl Verdict {
    pub fn new(has_passed: bool, summary: String) -> Self {
        let outcome = match has_passed {
            true => Outcome::Passed,
            false => Outcome::Failed,
        };
        Self { outcome, summary }
    }

    pub fn failed(summary: String) -> Self {
        Self::new(false, summary)
    }

    pub fn skipped(why: impl Into<String>) -> Self {
        let (outcome, summary) = (Outcome::Skipped, why.into());
        Self { outcome, summary }
    }
}

#[derive(Serialize)]
pub struct Entry {
    name: &'static str,
    #[serde(flatten)]
    verdict: Verdict,
    pub seconds: f64,
    command: Vec<String>,
    /// The doctor's report, or a benchmark's results.
    output: Value,
    /// One for each rank.
    logs: Vec<String>,
}

impl Entry {
    pub fn new(step: Step, verdict: Verdict) -> Self {
        Self {
            name: step.name(),
            verdict,
            seconds: 0.0,
            command: Vec::new(),
            output: Value::Null,
            logs: Vec::new(),
        }
    }

    pub fn of_trials(step: Step, command: Vec<String>, trials: Vec<Trial>) -> Self {
        let output: Value = serde_json::from_str(&trials[0].output).unwrap_or_default();
        let failure = trials.iter().find_map(|trial| trial.failure.clone());
        let verdict = match (step.judge(&output), failure) {
            // What it printed says more than its exit status.
            (Some(verdict), None)
            | (
                Some(
                    verdict @ Verdict {
                        outcome: Outcome::Failed,
                        ..
                    },
                ),
                _,
            ) => verdict,
            (_, failure) => Verdict::failed(failure.unwrap_or("it printed no results".into())),
        };
        Self {
            command,
            output,
            logs: trials.into_iter().map(|trial| trial.log).collect(),
            ..Self::new(step, verdict)
        }
    }
}

impl fmt::Display for Entry {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let outcome = match self.verdict.outcome {
            Outcome::Passed => "passed",
            Outcome::Failed => "FAILED",
            Outcome::Skipped => "skipped",
        };
        let summary = printable(&self.verdict.summary);
        write!(f, "{:<10} {outcome:<8} {summary}", self.name)
    }
}

//! What is asked of the network, and what comes back.

use std::time::Duration;

use anyhow::Result;
use braid::probe::{Fate, Flow, Pace, Speed};

/// Some flows from one site to another.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Trial {
    pub from: usize,
    pub to: usize,
    /// `None` for a fresh one.
    pub labels: Vec<Option<u32>>,
}

impl Trial {
    pub fn fresh(from: usize, to: usize, flows: usize) -> Self {
        let labels = vec![None; flows];
        Self { from, to, labels }
    }
}

pub trait Prober {
    /// Runs the trials at the same time, and returns a flow for each label of each.
    fn run(&mut self, trials: &[Trial], pace: Pace) -> Result<Vec<Vec<Flow>>>;

    /// Since the probe began.
    fn elapsed(&self) -> Duration;

    fn show_progress(&mut self, _step: &'static str, _done: usize, _of: usize) {}
}

#[derive(Clone, Copy, Debug)]
pub struct Limits {
    /// In each trial.
    pub flows: usize,
    pub time: Duration,
}

#[derive(Clone, Debug)]
pub struct Outcome {
    pub from: usize,
    pub to: usize,
    pub flows: Vec<Flow>,
    /// Its lost flows have been lost twice.
    pub is_confirmed: bool,
}

pub fn speed(flow: &Flow) -> Option<Speed> {
    match flow.fate {
        Fate::Passed(speed) => Some(speed),
        _ => None,
    }
}

pub fn is_lost(flow: &Flow) -> bool {
    matches!(flow.fate, Fate::Silent(_) | Fate::OnlySmall)
}

pub fn was_tried(flow: &Flow) -> bool {
    speed(flow).is_some() || is_lost(flow)
}

impl Outcome {
    pub fn new(trial: &Trial, flows: Vec<Flow>) -> Self {
        Self {
            from: trial.from,
            to: trial.to,
            flows,
            is_confirmed: false,
        }
    }

    pub fn speeds(&self) -> impl Iterator<Item = Speed> {
        self.flows.iter().filter_map(speed)
    }

    pub fn best_rate(&self) -> Option<f32> {
        self.speeds().map(|speed| speed.rate).reduce(f32::max)
    }

    /// The trial that takes the same paths.
    pub fn again(&self) -> Trial {
        let label = |flow: &Flow| Some(flow.label).filter(|&label| label != 0);
        Trial {
            from: self.from,
            to: self.to,
            labels: self.flows.iter().map(label).collect(),
        }
    }
}

/// The value that `share` of them are below.
pub fn quantile(values: impl IntoIterator<Item = f32>, share: f32) -> Option<f32> {
    let mut values: Vec<_> = values.into_iter().collect();
    let place = ((values.len() as f32 * share) as usize).min(values.len().checked_sub(1)?);
    Some(*values.select_nth_unstable_by(place, f32::total_cmp).1)
}

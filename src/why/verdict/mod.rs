//! From the clues of a whole job to what is holding it up.

mod links;
mod ranks;
mod steps;

use links::{about_faults, about_slow_links, about_stuck_links};
use ranks::{about_deaths, about_silence, about_standstill};
use serde::Serialize;
use steps::about_steps;

use super::Who;
use super::clues::{Absence, Clues, Harm};
use crate::clock::Nanos;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Cause {
    LateRank,
    FrozenRank,
    DeadRank,
    SlowLink,
    DeadLink,
    DeadNic,
}

#[derive(Clone, Debug, Serialize)]
pub struct Finding {
    pub cause: Cause,
    pub rank: Option<u32>,
    pub host: String,
    pub device: Option<String>,
    pub summary: String,
    /// A link's other end.
    pub peer: Option<Who>,
    /// If not, the summary names the other candidates.
    pub sure: bool,
}

impl Finding {
    pub(super) fn new(cause: Cause, who: &Who, summary: String) -> Self {
        Self {
            cause,
            rank: who.rank,
            host: who.host.clone(),
            device: None,
            summary,
            peer: None,
            sure: true,
        }
    }

    fn unless(mut self, rivals: impl IntoIterator<Item: ToString>) -> Self {
        let rivals = Vec::from_iter(rivals.into_iter().take(3).map(|it| it.to_string()));
        if !rivals.is_empty() {
            self.summary += &format!(
                " This is not certain: it could also be {}.",
                rivals.join(", or ")
            );
            self.sure = false;
        }
        self
    }
}

#[derive(Clone, Debug, Default, Serialize)]
pub struct Verdict {
    /// Likeliest first.
    pub findings: Vec<Finding>,
    /// The processes that answered, and those of them that stand still.
    pub answered: u32,
    pub waiting: u32,
    /// Some of those that a neighbour could not ask.
    pub unreached: Vec<Who>,
}

pub(super) fn seconds(time: Nanos) -> String {
    format!("{:.1} s", time as f64 / 1e9)
}

pub fn judge(clues: &Clues) -> Verdict {
    // Each of these would cause those after it.
    let questions: [fn(&Clues) -> Vec<Finding>; 7] = [
        about_deaths,
        |clues| about_faults(clues, Harm::Blocked),
        about_slow_links,
        about_silence,
        about_stuck_links,
        about_standstill,
        about_steps,
    ];
    let first = questions
        .iter()
        .map(|it| it(clues))
        .find(|it| !it.is_empty());
    let mut findings = first.unwrap_or_default();
    // A port that suddenly slows has its peers try standbys.
    if findings.iter().all(|it| it.cause != Cause::SlowLink) {
        findings.extend(about_faults(clues, Harm::OnStandby));
        findings.extend(about_faults(clues, Harm::LacksLane));
    }
    let is_alive = |who: &&Who| clues.absent(Absence::Dead).all(|it| it != *who);
    Verdict {
        findings,
        answered: clues.answered,
        waiting: clues.waiting,
        unreached: clues
            .absent(Absence::Unreached)
            .filter(is_alive)
            .cloned()
            .collect(),
    }
}

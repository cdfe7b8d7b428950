//! What a part of a job has to say. It is of bounded size, however many processes it sums.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::clock::Nanos;
use crate::telemetry::who::{Who, name};

/// Of each kind of clue.
const KEPT: usize = 8;

#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct End {
    pub who: Who,
    #[serde(deserialize_with = "name")]
    pub device: String,
}

impl End {
    /// Ranks of one machine may share it.
    pub fn nic(&self) -> (&str, &str) {
        (&self.who.host, &self.device)
    }
}

/// Worst first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Harm {
    Blocked,
    OnStandby,
    LacksLane,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Fault {
    pub harm: Harm,
    /// The first is the faulty one if that is known, and else the sender.
    pub ends: [End; 2],
    pub is_pinned: bool,
    pub lasted: Nanos,
}

/// The sending end first.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct BusyLink {
    pub ends: [End; 2],
    /// In bytes per second, while it had something in flight.
    pub speed: u64,
}

/// Likeliest first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Stance {
    /// It waits for nobody.
    Idle,
    /// It has sent nothing since it posted the receives that it waits on, as when its kernel is late.
    Mute,
    Waiting,
}

/// A process that may have stopped first.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Suspect {
    pub who: Who,
    pub stance: Stance,
    /// The device on which a peer waits for it, if one does.
    #[serde(deserialize_with = "name")]
    pub awaited_on: String,
    /// Others of the job share its machine, and it may be waiting for them unseen.
    pub has_mates: bool,
    /// When the question came, the time since it last sent, or if it is idle last did anything.
    pub quiet_for: i64,
    /// How far that may be wrong, from the question's travel.
    pub slack: Nanos,
}

/// A process that both sends and receives.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Stepper {
    pub who: Who,
    /// The percentage of its time in which it had sent its part, and waited for others.
    pub ready: u8,
}

/// Why a process gave no answer. Worst first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Absence {
    Dead,
    /// Its machine took the question.
    Frozen,
    Unreached,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Clues {
    pub answered: u32,
    /// Those of them that stood still, waiting.
    pub waiting: u32,
    pub absent: Vec<(Absence, Who)>,
    pub faults: Vec<Fault>,
    pub suspects: Vec<Suspect>,
    pub busy_links: Vec<BusyLink>,
    /// How many links there are of each speed, by half octaves.
    pub speeds: BTreeMap<u8, u32>,
    pub steppers: Vec<Stepper>,
    /// How many of those there are for each `ready`.
    pub readiness: BTreeMap<u8, u32>,
}

impl Clues {
    /// `other` was asked so much later, give or take `slack`.
    pub fn add(&mut self, mut other: Self, later: Nanos, slack: Nanos) {
        for suspect in &mut other.suspects {
            suspect.quiet_for = suspect.quiet_for.saturating_sub_unsigned(later);
            suspect.slack = suspect.slack.saturating_add(slack);
        }
        self.answered = self.answered.saturating_add(other.answered);
        self.waiting = self.waiting.saturating_add(other.waiting);
        for (sums, terms) in [
            (&mut self.speeds, other.speeds),
            (&mut self.readiness, other.readiness),
        ] {
            for (bucket, count) in terms {
                let sum = sums.entry(bucket).or_default();
                *sum = sum.saturating_add(count);
            }
        }
        keep(&mut self.absent, other.absent, Clone::clone);
        keep(&mut self.faults, other.faults, |it| {
            let mut nics = it.ends.clone().map(|end| (end.who.host, end.device));
            nics.sort();
            (it.harm, !it.is_pinned, nics)
        });
        keep(&mut self.suspects, other.suspects, |it| {
            (
                it.awaited_on.is_empty() && !it.has_mates,
                it.stance,
                Reverse(it.quiet_for),
                it.who.clone(),
            )
        });
        keep(&mut self.busy_links, other.busy_links, |it| {
            (it.speed, it.ends.clone())
        });
        keep(&mut self.steppers, other.steppers, |it| {
            (it.ready, it.who.clone())
        });
    }
}

/// The first few by `key`, each once.
fn keep<T, K: Ord>(kept: &mut Vec<T>, more: Vec<T>, key: impl Fn(&T) -> K) {
    if !more.is_empty() {
        kept.extend(more);
        kept.sort_by_cached_key(&key);
        kept.dedup_by_key(|it| key(it));
        kept.truncate(KEPT);
    }
}

/// The bucket at this fraction of the way up.
pub fn quantile(counts: &BTreeMap<u8, u32>, fraction: f64) -> Option<u8> {
    let total: u64 = counts.values().copied().map(u64::from).sum();
    let mut below = 0;
    let mut buckets = counts.iter().skip_while(|&(_, &count)| {
        below += u64::from(count);
        below as f64 <= fraction * total as f64
    });
    buckets.next().map(|(&bucket, _)| bucket)
}

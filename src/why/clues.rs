//! What a part of a job has to say. It is of bounded size, however many processes it sums.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::clock::Nanos;
use crate::telemetry::who::{Who, name};

/// Of each kind of clue.
const KEPT: usize = 8;

/// Evenly spaced over the time that a process watches itself.
pub const MOMENTS: usize = 32;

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
    /// The first is the one whose port is down if `is_pinned`, and else the sender.
    pub ends: [End; 2],
    pub is_pinned: bool,
    pub lasted: Nanos,
}

/// The sending end first.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct BusyLink {
    pub ends: [End; 2],
    /// In bytes per second of its port's time, while it had something in flight. `None` if that is stuck.
    pub speed: Option<u64>,
    /// It is busy for most of the time.
    pub is_saturated: bool,
}

/// Likeliest first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Stance {
    /// It waits for nobody over the network.
    Idle,
    /// It has sent nothing since it posted the receives that it waits on, as when its kernel is late.
    Mute,
    Waiting,
    /// It has no connections, so braid sees nothing of it.
    Unseen,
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
    /// It has not joined the collective.
    pub is_behind: bool,
    /// When the question came, the time since it last sent, or posted if it never sends.
    pub quiet_for: i64,
    /// How far that may be wrong, from the question's travel.
    pub slack: Nanos,
}

impl Suspect {
    /// Nothing but itself can be holding it up.
    pub fn is_plain(&self) -> bool {
        self.stance == Stance::Idle && !self.has_mates
    }
}

/// What a [`Suspect`] would say at one moment. An answer has hundreds, and may have to cross the slow link.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Stop {
    #[serde(rename = "b")]
    pub is_behind: bool,
    #[serde(rename = "q")]
    pub quiet_for: i64,
}

/// A process that goes on from step to step.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Stepper {
    pub who: Who,
    /// The percentage of its time in which it stood waiting for others, having sent its part.
    pub ready: u8,
    /// A peer spends much of its time waiting for it.
    pub is_awaited: bool,
    /// At each of the moments that all processes look at. `None` if it was not stalled.
    pub stops: [Option<Stop>; MOMENTS],
    pub has_mates: bool,
}

/// Why a process gave no answer. Worst first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Absence {
    Dead,
    /// Its machine took the question.
    Frozen,
    /// It is no longer on its machine, and may simply have finished.
    Left,
    Unreached,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Clues {
    pub answered: u32,
    /// Those of them that stood still, waiting.
    pub waiting: u32,
    /// And those that went on sending or receiving.
    pub moving: u32,
    pub absent: Vec<(Absence, Who)>,
    pub faults: Vec<Fault>,
    pub suspects: Vec<Suspect>,
    pub busy_links: Vec<BusyLink>,
    /// How many links there are of each speed, by half octaves.
    pub speeds: BTreeMap<u8, u32>,
    /// The most peers that any process heard from, for each that it sent to.
    pub funnel: u32,
    pub steppers: Vec<Stepper>,
    /// The moments at which some process stood ready.
    pub held_up: [bool; MOMENTS],
    /// How many that both send and receive there are for each `ready`.
    pub readiness: BTreeMap<u8, u32>,
}

impl Clues {
    pub fn absent(&self, why: Absence) -> impl Iterator<Item = &Who> {
        self.absent
            .iter()
            .filter(move |it| it.0 == why)
            .map(|it| &it.1)
    }

    /// `other` was asked so much later, give or take `slack`.
    pub fn add(&mut self, mut other: Self, later: Nanos, slack: Nanos) {
        for suspect in &mut other.suspects {
            suspect.quiet_for = suspect.quiet_for.saturating_sub_unsigned(later);
            suspect.slack = suspect.slack.saturating_add(slack);
        }
        for stop in other
            .steppers
            .iter_mut()
            .flat_map(|it| &mut it.stops)
            .flatten()
        {
            stop.quiet_for = stop.quiet_for.saturating_sub_unsigned(later);
        }
        self.answered = self.answered.saturating_add(other.answered);
        self.waiting = self.waiting.saturating_add(other.waiting);
        self.moving = self.moving.saturating_add(other.moving);
        self.funnel = self.funnel.max(other.funnel);
        self.held_up = std::array::from_fn(|it| self.held_up[it] || other.held_up[it]);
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
            let order = (
                it.awaited_on.is_empty(),
                !it.is_plain(),
                !it.is_behind,
                it.stance >= Stance::Waiting,
            );
            (order, Reverse(it.quiet_for), it.who.clone())
        });
        keep(&mut self.busy_links, other.busy_links, |it| {
            (it.speed, it.ends.clone())
        });
        keep(&mut self.steppers, other.steppers, |it| {
            let quiet_for = it
                .stops
                .iter()
                .flatten()
                .fold(0i64, |sum, it| sum.saturating_add(it.quiet_for));
            (it.ready / 10, Reverse(quiet_for), it.who.clone())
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

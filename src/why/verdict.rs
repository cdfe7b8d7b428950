//! From the clues of a whole job to what is holding it up.

use std::collections::BTreeSet;

use serde::Serialize;

use super::Who;
use super::clues::{Absence, Clues, End, Fault, Harm, Stance, Suspect, quantile};
use super::inquiry::WINDOW;
use crate::clock::{MILLISECOND, Nanos};

/// Two processes that stopped within this time of each other stopped together.
const TOGETHER: Nanos = 50 * MILLISECOND;

/// A busy link is slow if the job's good ones are this many times as fast. Busy hosts explain less.
const SLOW_LINK: f64 = 8.0;

/// A rank is late in every step if it waits for so many percent of the time less than most do.
const LATE_BY: u8 = 20;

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

    fn on(cause: Cause, end: &End, summary: String) -> Self {
        Self {
            device: Some(end.device.clone()),
            ..Self::new(cause, &end.who, summary)
        }
    }

    fn between(cause: Cause, [near, far]: &[End; 2], summary: String) -> Self {
        Self {
            peer: Some(far.who.clone()),
            ..Self::on(cause, near, summary)
        }
    }

    fn unless(mut self, rivals: Vec<&Who>) -> Self {
        if !rivals.is_empty() {
            let rivals = Vec::from_iter(rivals.iter().take(3).map(ToString::to_string));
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

fn name(end: &End) -> String {
    format!("{} of {}", end.device, end.who)
}

pub fn judge(clues: &Clues) -> Verdict {
    let absent = |why| Vec::from_iter(clues.absent.iter().filter(|it| it.0 == why).map(|it| &it.1));
    let dead = absent(Absence::Dead);
    let is_cut_off = |who: &Who| {
        let blocked = clues.faults.iter().filter(|it| it.harm == Harm::Blocked);
        blocked.flat_map(|it| &it.ends).any(|end| end.who == *who)
    };
    let mut findings = Vec::from_iter(dead.iter().map(|&who| {
        let summary = format!("{who} has gone without a goodbye. Read its log, and dmesg there.");
        // The death of one brings others down.
        Finding::new(Cause::DeadRank, who, summary)
            .unless(dead.iter().copied().filter(|&it| it != who).collect())
    }));
    findings.extend(about_faults(clues, Harm::Blocked));
    for who in absent(Absence::Frozen)
        .into_iter()
        .filter(|it| !dead.contains(it) && !is_cut_off(it))
    {
        let summary = format!(
            "{who} does not answer, though its machine does{}. See whether process {} there is stopped, in a debugger or swapping.",
            waiters(clues.waiting),
            who.pid
        );
        findings.push(Finding::new(Cause::FrozenRank, who, summary));
    }
    // Each of these would follow from any before it.
    for later in [about_standstill, about_slow_links, about_steps] {
        if findings.is_empty() {
            findings = later(clues);
        }
    }
    findings.extend(
        [Harm::OnStandby, Harm::LacksLane]
            .into_iter()
            .flat_map(|it| about_faults(clues, it)),
    );
    let mut unreached = absent(Absence::Unreached);
    unreached.retain(|it| !dead.contains(it));
    Verdict {
        findings,
        answered: clues.answered,
        waiting: clues.waiting,
        unreached: unreached.into_iter().cloned().collect(),
    }
}

fn waiters(count: u32) -> String {
    match count {
        0 => String::new(),
        1 => ", and 1 rank is waiting for it".into(),
        _ => format!(", and {count} ranks are waiting for it"),
    }
}

/// The NIC that is in most of these links, if that is with several others.
fn common_end<'a>(links: &[&'a [End; 2]]) -> Option<&'a End> {
    let partners = |end: &End| {
        let with_it = links
            .iter()
            .filter(|it| it.iter().any(|it| it.nic() == end.nic()));
        BTreeSet::from_iter(with_it.flat_map(|it| it.iter().map(End::nic))).len() - 1
    };
    let best = links
        .iter()
        .copied()
        .flatten()
        .max_by_key(|it| partners(it));
    best.filter(|it| partners(it) >= 2)
}

fn about_faults(clues: &Clues, harm: Harm) -> Vec<Finding> {
    let mut faults = Vec::from_iter(clues.faults.iter().filter(|it| it.harm == harm));
    let mut findings = Vec::new();
    while let Some(&Fault {
        ends,
        is_pinned,
        lasted,
        ..
    }) = faults.first().as_ref()
    {
        let effect = match harm {
            Harm::Blocked => format!(
                "has passed nothing for {}, and the job is blocked",
                seconds(*lasted)
            ),
            Harm::OnStandby => "has failed, and standby NICs carry its traffic".into(),
            Harm::LacksLane => "has lost a lane, and the others carry its traffic".into(),
        };
        let links = Vec::from_iter(faults.iter().map(|it| &it.ends));
        let shared = common_end(&links).filter(|_| harm != Harm::LacksLane);
        match is_pinned.then_some(&ends[0]).or(shared) {
            Some(end) => {
                let summary = format!(
                    "{} {effect}. Check its cable, transceiver and switch port.",
                    name(end)
                );
                findings.push(Finding::on(Cause::DeadNic, end, summary));
                faults.retain(|it| it.ends.iter().all(|it| it.nic() != end.nic()));
            }
            None => {
                let [near, far] = ends.each_ref().map(name);
                let summary = format!(
                    "The link from {near} to {far} {effect}. Check both ports, and the switches between."
                );
                findings.push(Finding::between(Cause::DeadLink, ends, summary));
                faults.remove(0);
            }
        }
    }
    findings
}

fn about_standstill(clues: &Clues) -> Vec<Finding> {
    let awaited = || clues.suspects.iter().filter(|it| !it.awaited_on.is_empty());
    // Within a machine, braid does not see who waits for whom.
    let is_involved = |it: &&Suspect| {
        awaited()
            .any(|other| other.who == it.who || other.has_mates && other.who.host == it.who.host)
    };
    let suspects = Vec::from_iter(clues.suspects.iter().filter(is_involved));
    let Some((first, others)) = suspects.split_first().filter(|_| clues.waiting > 0) else {
        return Vec::new();
    };
    let is_rival = |other: &&&Suspect| {
        let margin = TOGETHER
            .saturating_add(first.slack)
            .saturating_add(other.slack);
        let is_later = other.quiet_for.saturating_add_unsigned(margin) < first.quiet_for;
        match (first.stance, other.stance) {
            (Stance::Idle, _) if !first.has_mates => false,
            (Stance::Idle | Stance::Mute, Stance::Waiting) => false,
            // In a tree, the last send of one that must first hear from others is long ago too.
            (Stance::Mute, _) => true,
            _ => !is_later,
        }
    };
    let finding = |suspect: &Suspect| {
        let (who, time) = (
            &suspect.who,
            seconds(WINDOW.saturating_add_signed(suspect.quiet_for)),
        );
        let summary = match suspect.stance {
            Stance::Idle => format!(
                "{who} has posted nothing for {time}{}. See what process {} there is doing, as with py-spy or gdb.",
                waiters(clues.waiting),
                who.pid
            ),
            Stance::Mute | Stance::Waiting => format!(
                "{who} has posted receives but has sent nothing for {time}{}. Its kernel is late: see what its GPU is running.",
                waiters(clues.waiting - 1)
            ),
        };
        let device = Some(suspect.awaited_on.clone()).filter(|it| !it.is_empty());
        Finding {
            device,
            ..Finding::new(Cause::LateRank, who, summary)
        }
    };
    let rivals = others.iter().filter(is_rival).map(|it| &it.who).collect();
    let also_late = others
        .iter()
        .filter(|it| it.stance == Stance::Idle && !it.has_mates);
    std::iter::once(finding(first).unless(rivals))
        .chain(also_late.map(|it| finding(it)))
        .collect()
}

fn about_slow_links(clues: &Clues) -> Vec<Finding> {
    let good = quantile(&clues.speeds, 0.75).map_or(0.0, |bucket| (f64::from(bucket) / 2.0).exp2());
    let slow = Vec::from_iter(
        clues
            .busy_links
            .iter()
            .filter(|it| it.speed as f64 * SLOW_LINK <= good),
    );
    let Some(slowest) = slow.first() else {
        return Vec::new();
    };
    let effect = format!(
        "carries {:.1} MB/s where others carry {:.0}, and is busy for much of the time",
        slowest.speed as f64 / 1e6,
        good / 1e6
    );
    let remedy = "Check the link's speed, its error and pause counters, and what else uses it.";
    vec![
        match common_end(&Vec::from_iter(slow.iter().map(|it| &it.ends))) {
            Some(end) => Finding::on(
                Cause::SlowLink,
                end,
                format!("{} {effect}. {remedy}", name(end)),
            ),
            None => {
                let [near, far] = slowest.ends.each_ref().map(name);
                let summary = format!("The link from {near} to {far} {effect}. {remedy}");
                Finding::between(Cause::SlowLink, &slowest.ends, summary)
            }
        },
    ]
}

/// The rank that comes last to each step is the one that never has to wait.
fn about_steps(clues: &Clues) -> Vec<Finding> {
    let (Some((least, others)), Some(usual)) = (
        clues.steppers.split_first(),
        quantile(&clues.readiness, 0.5),
    ) else {
        return Vec::new();
    };
    let (who, ready) = (&least.who, least.ready);
    if usual.saturating_sub(ready) < LATE_BY || ready > usual / 2 {
        return Vec::new();
    }
    let summary = format!(
        "{who} is late in every step: other ranks wait for {usual}% of their time, and it for {ready}%. Compare its work, its GPU's clocks and its cores with theirs."
    );
    let rivals = others
        .iter()
        .filter(|it| it.ready < ready + (usual - ready) / 2);
    vec![Finding::new(Cause::LateRank, who, summary).unless(rivals.map(|it| &it.who).collect())]
}

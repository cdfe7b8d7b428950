//! From the clues of a whole job to what is holding it up.

use std::collections::BTreeSet;

use serde::Serialize;

use super::Who;
use super::clues::{
    Absence, BusyLink, Clues, End, Fault, Harm, MOMENTS, Stance, Stepper, Suspect, quantile,
};
use super::inquiry::WINDOW;
use crate::clock::{MILLISECOND, Nanos, SECOND};

/// Two processes that stopped within this time of each other stopped together.
const TOGETHER: Nanos = 50 * MILLISECOND;

/// A process that has been quiet for so much longer than another takes no part in its collective.
const ONE_STEP: i64 = SECOND as i64;

/// A busy link is slow if the job's good ones are this many times as fast. Busy hosts explain less.
const SLOW_LINK: f64 = 8.0;

/// Steps are held up if ranks that have sent their part stand waiting for so many percent of the time.
const HELD_UP: u8 = 15;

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

fn name(end: &End) -> String {
    format!("{} of {}", end.device, end.who)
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

fn about_deaths(clues: &Clues) -> Vec<Finding> {
    let dead = || clues.absent(Absence::Dead);
    let finding = |who| {
        let summary = format!("{who} has gone without a goodbye. Read its log, and dmesg there.");
        // The death of one brings others down.
        Finding::new(Cause::DeadRank, who, summary).unless(dead().filter(|&it| it != who))
    };
    dead().map(finding).collect()
}

/// It can hold up answers, and keep a rank waiting for long.
fn congestion(clues: &Clues) -> Option<String> {
    (clues.moving > 0).then(|| "a congested link, since other ranks still move".into())
}

fn about_silence(clues: &Clues) -> Vec<Finding> {
    let finding = |who: &Who| {
        let summary = format!(
            "{who} does not answer, though its machine does{}. See whether process {} there is stopped, in a debugger or swapping.",
            waiters(clues.waiting),
            who.pid
        );
        Finding::new(Cause::FrozenRank, who, summary).unless(congestion(clues))
    };
    clues.absent(Absence::Frozen).map(finding).collect()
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
        match shared.or(is_pinned.then_some(&ends[0])) {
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
                // Standbys get round a dead link and a silent NIC alike.
                let rival =
                    (harm == Harm::OnStandby).then_some("either NIC, if it has no other peer");
                findings.push(Finding::between(Cause::DeadLink, ends, summary).unless(rival));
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
    let mut suspects = Vec::from_iter(clues.suspects.iter().filter(is_involved));
    // A rank that only sends is fed by a mate, for which nobody else need be waiting.
    let feeds_first = |it: &&Suspect| {
        let first = suspects[0];
        let lead = it.quiet_for.saturating_sub(first.quiet_for);
        [it.stance, first.stance] == [Stance::Idle; 2]
            && !first.is_behind
            && it.who.host == first.who.host
            && (1..ONE_STEP).contains(&lead)
    };
    if let Some(place) = suspects.iter().position(feeds_first) {
        suspects.swap(0, place);
    }
    let Some((first, others)) = suspects.split_first().filter(|_| clues.waiting > 0) else {
        return Vec::new();
    };
    let is_rival = |other: &&&Suspect| {
        let margin = TOGETHER
            .saturating_add(first.slack)
            .saturating_add(other.slack);
        let is_later = other.quiet_for.saturating_add_unsigned(margin) < first.quiet_for;
        match other.stance {
            _ if first.is_plain() => false,
            Stance::Waiting if first.stance != Stance::Waiting => false,
            Stance::Waiting => !is_later,
            // In a tree or behind a mate, one that must first hear from others has long been quiet too.
            _ => !other.awaited_on.is_empty() || other.who.host == first.who.host,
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
            _ => format!(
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
    if let Some(who) = clues
        .absent(Absence::Left)
        .find(|it| it.host == first.who.host)
    {
        let summary = format!(
            "{who} has exited or was killed{}. Read its log, and dmesg there.",
            waiters(clues.waiting)
        );
        let dead = Finding::new(Cause::DeadRank, who, summary);
        return vec![dead.unless([&first.who]), finding(first).unless([who])];
    }
    let unreached = clues
        .absent(Absence::Unreached)
        .filter(|_| !first.is_plain());
    let rivals = others
        .iter()
        .filter(is_rival)
        .map(|it| &it.who)
        .chain(unreached);
    let rivals = rivals.map(Who::to_string).chain(congestion(clues));
    let also_late = others.iter().filter(|it| it.is_plain());
    // Where all that moves crosses a slow port, there is no good link to compare it with.
    let is_brief = clues.moving > 0 && first.quiet_for < WINDOW as i64 && !first.is_plain();
    let busy = Vec::from_iter(clues.busy_links.iter().filter(|_| is_brief));
    let bottleneck = busy.first().map(|it| {
        let effect = format!(
            "is busy at {:.1} MB/s while ranks wait",
            it.speed as f64 / 1e6
        );
        slow_link(&busy, &effect).unless([&first.who])
    });
    (bottleneck
        .into_iter()
        .chain([finding(first).unless(rivals)]))
    .chain(also_late.map(|it| finding(it)))
    .collect()
}

fn about_slow_links(clues: &Clues) -> Vec<Finding> {
    let good = quantile(&clues.speeds, 0.9).map_or(0.0, |bucket| (f64::from(bucket) / 2.0).exp2());
    // Senders cannot see that they share their receiver's port.
    let limit = good / SLOW_LINK.max(2.0 * f64::from(clues.funnel));
    let is_slow = |it: &&BusyLink| it.speed > 0 && it.speed as f64 <= limit;
    let slow = Vec::from_iter(clues.busy_links.iter().filter(is_slow));
    let effect = |slowest: &&BusyLink| {
        format!(
            "carries {:.1} MB/s where others carry {:.0}, and is busy for much of the time",
            slowest.speed as f64 / 1e6,
            good / 1e6
        )
    };
    Vec::from_iter(slow.first().map(|it| slow_link(&slow, &effect(it))))
}

/// A link that suddenly slows is left with pieces that take seconds, though it answers probes.
fn about_stuck_links(clues: &Clues) -> Vec<Finding> {
    let stuck = Vec::from_iter(clues.busy_links.iter().filter(|it| it.speed == 0));
    let effect = format!(
        "has delivered none of its data for {} or more",
        seconds(WINDOW / 2)
    );
    Vec::from_iter(
        stuck
            .first()
            .map(|_| slow_link(&stuck, &effect).unless(["a dead link"])),
    )
}

/// About the NIC that `links` have in common, or else the first.
fn slow_link(links: &[&BusyLink], effect: &str) -> Finding {
    let rest = format!(
        "{effect}. Check the link's speed, its error and pause counters, and what else uses it."
    );
    match common_end(&Vec::from_iter(links.iter().map(|it| &it.ends))) {
        Some(end) => Finding::on(Cause::SlowLink, end, format!("{} {rest}", name(end))),
        None => {
            let [near, far] = links[0].ends.each_ref().map(name);
            let summary = format!("The link from {near} to {far} {rest}");
            Finding::between(Cause::SlowLink, &links[0].ends, summary)
        }
    }
}

/// The rank that comes last to each step never stands ready, and at each stall it stopped first.
fn about_steps(clues: &Clues) -> Vec<Finding> {
    let usual = quantile(&clues.readiness, 0.9).unwrap_or(0);
    let unready = Vec::from_iter(clues.steppers.iter().filter(|it| it.ready <= usual / 4));
    let first_to_stop = |moment: usize| {
        let is_stall = clues.steppers.iter().all(|it| it.stops[moment].is_some());
        unready
            .iter()
            .max_by_key(|it| it.stops[moment])
            .filter(|_| is_stall)
    };
    let stalls = Vec::from_iter((0..MOMENTS).filter_map(first_to_stop));
    let votes = |it: &&&Stepper| stalls.iter().filter(|first| first.who == it.who).count();
    let is_late = |it: &&&Stepper| usual >= HELD_UP && votes(it) >= 2.max(stalls.len() / 2);
    let Some(Stepper {
        who,
        ready,
        has_mates,
        ..
    }) = unready.iter().max_by_key(votes).filter(is_late)
    else {
        return Vec::new();
    };
    let summary = format!(
        "{who} is late in every step: other ranks wait for {usual}% of their time, and it for {ready}%. Compare its work, its GPU's clocks and its cores with theirs."
    );
    let mates = has_mates.then(|| format!("another rank on {}", who.host));
    let rivals = unready
        .iter()
        .filter(|it| it.who.host != who.host)
        .map(|it| it.who.to_string());
    vec![Finding::new(Cause::LateRank, who, summary).unless(mates.into_iter().chain(rivals))]
}

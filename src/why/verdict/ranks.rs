//! Findings about ranks that have stopped.

use super::links::slowest;
use super::{Cause, Finding, seconds};
use crate::clock::{MILLISECOND, Nanos, SECOND};
use crate::why::clues::{Absence, Clues, Stance, Suspect};
use crate::why::{WINDOW, Who};

/// Two processes that stopped within this time of each other stopped together.
const TOGETHER: Nanos = 50 * MILLISECOND;

/// A process that has been quiet for so much longer than another takes no part in its collective.
const ONE_STEP: i64 = SECOND as i64;

pub fn about_deaths(clues: &Clues) -> Vec<Finding> {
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

pub fn about_silence(clues: &Clues) -> Vec<Finding> {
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

/// Those that could have caused a standstill, the likeliest first.
fn suspects(clues: &Clues) -> Vec<&Suspect> {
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
    suspects
}

/// Whether `other` fits the evidence as well as `first`.
fn is_rival(first: &Suspect, other: &Suspect) -> bool {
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
}

fn late(suspect: &Suspect, waiting: u32) -> Finding {
    let who = &suspect.who;
    let time = seconds(WINDOW.saturating_add_signed(suspect.quiet_for));
    let summary = match suspect.stance {
        Stance::Idle => format!(
            "{who} has posted nothing for {time}{}. See what process {} there is doing, as with py-spy or gdb.",
            waiters(waiting),
            who.pid
        ),
        _ => format!(
            "{who} has posted receives but has sent nothing for {time}{}. Its kernel is late: see what its GPU is running.",
            waiters(waiting - 1)
        ),
    };
    let device = Some(suspect.awaited_on.clone()).filter(|it| !it.is_empty());
    Finding {
        device,
        ..Finding::new(Cause::LateRank, who, summary)
    }
}

pub fn about_standstill(clues: &Clues) -> Vec<Finding> {
    let suspects = suspects(clues);
    let Some((first, others)) = suspects.split_first().filter(|_| clues.waiting > 0) else {
        return Vec::new();
    };
    let finding = |suspect: &Suspect| late(suspect, clues.waiting);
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
        .filter(|it| is_rival(first, it))
        .map(|it| &it.who)
        .chain(unreached);
    let rivals = rivals.map(Who::to_string).chain(congestion(clues));
    let also_late = others.iter().filter(|it| it.is_plain());
    // Where all that moves crosses a slow port, there is no good link to compare it with.
    let is_brief = clues.moving > 0 && first.quiet_for < WINDOW as i64 && !first.is_plain();
    let effect = |speed| format!("is busy at {speed:.1} MB/s while ranks wait");
    let bottleneck = slowest(clues, |_| is_brief, effect).map(|it| it.unless([&first.who]));
    (bottleneck
        .into_iter()
        .chain([finding(first).unless(rivals)]))
    .chain(also_late.map(|it| finding(it)))
    .collect()
}

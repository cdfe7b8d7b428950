//! Finds the rank that is late in every step. It never stands ready, and at each stall it stopped first.

use super::{Cause, Finding};
use crate::why::clues::{Clues, MOMENTS, Stepper, quantile};

/// The percentage of the time for which a rank must stall the job. Crowded cores have stalled a tree
/// for a fifth.
const PLAINLY: usize = 30;

/// So many separate stalls will do instead, if no other machine could be the cause.
const REPEATS: usize = 4;

/// Either way, ranks that have sent their part must stand waiting for so many percent of the time.
const HELD_UP: u8 = 15;

pub fn about_steps(clues: &Clues) -> Vec<Finding> {
    let usual = quantile(&clues.readiness, 0.9).unwrap_or(0);
    let unready = Vec::from_iter(clues.steppers.iter().filter(|it| it.ready <= usual / 4));
    let first_to_stop = |moment: usize| {
        let is_stall =
            clues.held_up[moment] && clues.steppers.iter().all(|it| it.stops[moment].is_some());
        let guilt = |it: &&&Stepper| {
            it.stops[moment].map(|stop| (it.is_awaited, stop.is_behind, stop.quiet_for))
        };
        let first = unready.iter().max_by_key(guilt).filter(|_| is_stall);
        first.map(|it| &it.who)
    };
    let culprits = Vec::from_iter((0..MOMENTS).map(first_to_stop));
    let votes = |suspect: &Stepper| {
        let stalls = culprits.iter().flatten();
        stalls.filter(|&&it| *it == suspect.who).count()
    };
    let Some(suspect @ Stepper { who, ready, .. }) = unready.iter().max_by_key(|it| votes(it))
    else {
        return Vec::new();
    };
    // Ranks inside a tree never stand ready either.
    let rivals = unready.iter().map(|it| &it.who);
    let rivals = Vec::from_iter(rivals.filter(|it| it.host != who.host));
    let stalls = culprits.chunk_by(|a, b| a == b);
    let stalls = stalls.filter(|it| it[0] == Some(who)).count();
    let share = 100 * votes(suspect) / MOMENTS;
    // On crowded cores ranks wait for each other in turn, and no one of them explains most of that.
    let explains = usual >= HELD_UP && 2 * share >= usual.into();
    if !(explains && (share >= PLAINLY || rivals.is_empty() && stalls >= REPEATS)) {
        return Vec::new();
    }
    let summary = format!(
        "{who} is late in every step: other ranks wait for {usual}% of their time, and it for {ready}%. Compare its work, its GPU's clocks and its cores with theirs."
    );
    let mates = (suspect.has_mates).then(|| format!("another rank on {}", who.host));
    let others = mates
        .into_iter()
        .chain(rivals.iter().map(|it| it.to_string()))
        .chain((stalls == 1).then(|| "a single pause".into()));
    vec![Finding::new(Cause::LateRank, who, summary).unless(others)]
}

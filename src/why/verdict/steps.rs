//! Finds the rank that is late in every step. It never stands ready, and at each stall it stopped first.

use super::{Cause, Finding};
use crate::why::clues::{Clues, MOMENTS, Stepper, quantile};

/// The percentage of the time for which a rank must stall the job. Crowded cores have stalled a tree
/// for a fifth.
const PLAINLY: usize = 30;

/// Less will do if no other machine could be the cause, and there are so many separate stalls.
const BARELY: usize = 12;
const REPEATS: usize = 4;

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
    let recurs = stalls.filter(|it| it[0] == Some(who)).count() >= REPEATS;
    let least = if rivals.is_empty() && recurs {
        BARELY
    } else {
        PLAINLY
    };
    if 100 * votes(suspect) < least * MOMENTS {
        return Vec::new();
    }
    let summary = format!(
        "{who} is late in every step: other ranks wait for {usual}% of their time, and it for {ready}%. Compare its work, its GPU's clocks and its cores with theirs."
    );
    let mates = (suspect.has_mates).then(|| format!("another rank on {}", who.host));
    let others = mates
        .into_iter()
        .chain(rivals.iter().map(|it| it.to_string()));
    vec![Finding::new(Cause::LateRank, who, summary).unless(others)]
}

//! One quick trial of every pair.

use std::time::Duration;

use anyhow::Result;
use braid::probe::Pace;

use super::islands::Islands;
use super::rounds::Rounds;
use super::sites::Site;
use super::trial::{Limits, Outcome, Prober, Trial};

/// Of the time limit. The rest is for measuring again.
const SHARE: f32 = 0.7;
const SHORTEST_WINDOW: Duration = Duration::from_millis(4);
const LONGEST_WINDOW: Duration = Duration::from_millis(20);
/// Even the shortest limit allows enough to tell a port from a path.
const FEWEST_ROUNDS: usize = 3;

pub struct Sweep {
    pub outcomes: Vec<Outcome>,
    pub islands: Islands,
    pub rounds: usize,
    pub pairs: usize,
    /// For which there was no time.
    pub pairs_left: usize,
}

pub fn run(sites: &[Site], limits: Limits, prober: &mut impl Prober) -> Result<Sweep> {
    let rounds = Rounds::new(sites);
    let shifts = rounds.shifts();
    let time = limits.time.mul_f32(SHARE);
    // Two thirds of a round are left for making queue pairs and waiting for lost flows.
    let window = time / (3 * shifts.len().max(1) * limits.flows) as u32;
    let window = window.clamp(SHORTEST_WINDOW, LONGEST_WINDOW);
    let patience = 4 * window;

    let mut sweep = Sweep {
        outcomes: Vec::new(),
        islands: Islands::new(sites.len()),
        rounds: 0,
        pairs: 0,
        pairs_left: 0,
    };
    for (done, &shift) in shifts.iter().enumerate() {
        sweep.pairs += rounds.pairs(shift).count();
        let open = rounds
            .pairs(shift)
            .filter(|&(from, to)| !sweep.islands.are_walled_off(from, to));
        if prober.elapsed() > time && sweep.rounds >= FEWEST_ROUNDS {
            sweep.pairs_left += open.count();
            continue;
        }
        let trials: Vec<_> = open
            .map(|(from, to)| Trial::fresh(from, to, limits.flows))
            .collect();
        if trials.is_empty() {
            continue;
        }
        prober.show_progress("Probing pairs", done, shifts.len());
        let results = prober.run(&trials, Pace { patience, window })?;
        let first = sweep.outcomes.len();
        let outcomes = trials
            .iter()
            .zip(results)
            .map(|(trial, flows)| Outcome::new(trial, flows));
        sweep.outcomes.extend(outcomes);
        sweep.islands.learn(&sweep.outcomes[first..]);
        sweep.rounds += 1;
    }
    Ok(sweep)
}

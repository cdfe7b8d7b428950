//! Groups of NICs that reach each other, directly or through others.
//!
//! A healthy fabric is one island. A dead port is an island of its own, and so is an unrouted rail.

use std::collections::HashMap;

use super::trial::{Outcome, is_lost};

/// After this many trials between two islands have all been lost, more would only cost time.
const LOST_TRIALS_FOR_A_WALL: usize = 16;

pub struct Islands {
    /// For each site, the lowest site of its island.
    island: Vec<usize>,
    /// Lost trials between two islands, the lower first.
    losses: HashMap<[usize; 2], usize>,
}

impl Islands {
    pub fn new(sites: usize) -> Self {
        Self {
            island: (0..sites).collect(),
            losses: HashMap::new(),
        }
    }

    fn between(&self, a: usize, b: usize) -> Option<[usize; 2]> {
        let (a, b) = (self.island[a], self.island[b]);
        (a != b).then(|| [a.min(b), a.max(b)])
    }

    pub fn learn<'a>(&mut self, outcomes: impl IntoIterator<Item = &'a Outcome>) {
        let mut has_merged = false;
        for outcome in outcomes {
            let Some([lower, higher]) = self.between(outcome.from, outcome.to) else {
                continue;
            };
            if outcome.best_rate().is_some() {
                let absorbed = self.island.iter_mut().filter(|island| **island == higher);
                absorbed.for_each(|island| *island = lower);
                has_merged = true;
            } else if outcome.flows.iter().all(is_lost) {
                *self.losses.entry([lower, higher]).or_default() += 1;
            }
        }
        if has_merged {
            for ([a, b], losses) in std::mem::take(&mut self.losses) {
                if let Some(islands) = self.between(a, b) {
                    *self.losses.entry(islands).or_default() += losses;
                }
            }
        }
    }

    pub fn of(&self, site: usize) -> usize {
        self.island[site]
    }

    pub fn are_apart(&self, a: usize, b: usize) -> bool {
        self.between(a, b).is_some()
    }

    pub fn are_walled_off(&self, a: usize, b: usize) -> bool {
        let losses = self
            .between(a, b)
            .and_then(|islands| self.losses.get(&islands));
        losses.is_some_and(|&losses| losses >= LOST_TRIALS_FOR_A_WALL)
    }

    /// For each site, how many are on its island.
    pub fn sizes(&self) -> Vec<usize> {
        let mut sizes = vec![0; self.island.len()];
        self.island.iter().for_each(|&island| sizes[island] += 1);
        self.island.iter().map(|&island| sizes[island]).collect()
    }
}

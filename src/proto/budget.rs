//! How many lanes the connections of one NIC, or over TCP of one process, may have between them.
//!
//! A half always gets its *first* lanes. *Extra* ones, for speed, are lent while there is room and
//! are called in when there is none. *Scouts* look for a way out of a fault, and have room of their
//! own. The counts only guide, so no ordering matters.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};

use crate::clock::{Nanos, SECOND};

/// For each port or interface. Every queue pair that is busy takes room in its NIC's cache.
pub const EXTRA_LANES: usize = 384;

/// How long a shortage lowers the ceiling.
const SHORTAGE: Nanos = 60 * SECOND;

/// Longer than a refused connection waits before it asks again.
const CONTEST: Nanos = 3 * SECOND;

#[derive(Debug, Default)]
pub struct Budget {
    /// First and extra lanes together, and the extra ones alone.
    ceiling: usize,
    extra_ceiling: usize,
    lanes: AtomicUsize,
    extras: AtomicUsize,
    scouts: AtomicUsize,
    lowered_to: AtomicUsize,
    lowered_until: AtomicU64,
    /// A busy connection has been refused, and none has made way since.
    has_suitor: AtomicBool,
    /// Until then, room that comes free is kept for busy connections.
    contested_until: AtomicU64,
}

impl Budget {
    /// `limit` is how many lanes the system allows. Half is left to the host and to other processes.
    pub fn new(limit: usize, members: usize) -> Arc<Self> {
        Arc::new(Self {
            ceiling: limit / 2,
            extra_ceiling: EXTRA_LANES * members,
            ..Self::default()
        })
    }

    fn ceiling(&self, now: Nanos) -> usize {
        match now < self.lowered_until.load(Relaxed) {
            true => self.lowered_to.load(Relaxed),
            false => self.ceiling,
        }
    }

    /// The lanes that fit under the ceiling.
    pub fn room(&self, now: Nanos) -> usize {
        self.ceiling(now).saturating_sub(self.lanes.load(Relaxed))
    }

    /// The system has run out of something that lanes are made of, or nearly.
    pub fn on_shortage(&self, now: Nanos) {
        let lowered = self.ceiling(now).min(self.lanes.load(Relaxed) * 3 / 4);
        self.lowered_to.store(lowered, Relaxed);
        self.lowered_until.store(now + SHORTAGE, Relaxed);
    }
}

/// What one half holds of a budget.
pub struct Share {
    budget: Arc<Budget>,
    first: usize,
    extra: usize,
    scouts: usize,
}

/// Changes a sum's term from `own` to `new`.
fn replace_in(sum: &AtomicUsize, own: usize, new: usize) {
    if new != own {
        sum.fetch_add(new.wrapping_sub(own), Relaxed);
    }
}

impl Share {
    pub fn new(budget: Arc<Budget>, first: usize) -> Self {
        budget.lanes.fetch_add(first, Relaxed);
        Self {
            budget,
            first,
            extra: 0,
            scouts: 0,
        }
    }

    pub fn first(&self) -> usize {
        self.first
    }

    /// Its first lanes and its extra ones.
    pub fn lanes(&self) -> usize {
        self.first + self.extra
    }

    /// Returns whether there was room. There always is for fewer.
    fn resize(&mut self, lanes: usize, now: Nanos) -> bool {
        let (budget, extra) = (&self.budget, lanes.saturating_sub(self.first));
        let spare = (budget.extra_ceiling).saturating_sub(budget.extras.load(Relaxed));
        let fits = extra.saturating_sub(self.extra) <= budget.room(now).min(spare);
        if fits {
            replace_in(&budget.lanes, self.extra, extra);
            replace_in(&budget.extras, self.extra, extra);
            self.extra = extra;
        }
        fits
    }

    /// As `resize`. A busy connection that is refused asks an idler to make way, and comes first.
    pub fn claim(&mut self, lanes: usize, is_busy: bool, now: Nanos) -> bool {
        let is_contested = now < self.budget.contested_until.load(Relaxed);
        let is_granted =
            (is_busy || !is_contested || lanes <= self.lanes()) && self.resize(lanes, now);
        if is_busy && !is_granted {
            self.budget.has_suitor.store(true, Relaxed);
            self.budget.contested_until.store(now + CONTEST, Relaxed);
        }
        is_granted
    }

    /// All but its first lanes.
    pub fn give_back(&mut self) {
        self.resize(0, 0);
        self.hold_scouts(0, 0);
    }

    /// Whether it has extra lanes that it must give back now.
    pub fn is_called_in(&self, is_idler: bool, now: Nanos) -> bool {
        let budget = &self.budget;
        self.extra > 0
            && (budget.lanes.load(Relaxed) > budget.ceiling(now)
                || is_idler && budget.has_suitor.swap(false, Relaxed))
    }

    /// Returns how many it may have, which is never none if it wants any.
    pub fn hold_scouts(&mut self, wanted: usize, now: Nanos) -> usize {
        let others = self.budget.scouts.load(Relaxed) - self.scouts;
        let scouts = wanted.min((self.budget.ceiling(now) / 2).saturating_sub(others).max(1));
        replace_in(&self.budget.scouts, self.scouts, scouts);
        self.scouts = scouts;
        scouts
    }

    pub fn on_shortage(&self, now: Nanos) {
        self.budget.on_shortage(now);
    }
}

impl Drop for Share {
    fn drop(&mut self) {
        self.give_back();
        self.budget.lanes.fetch_sub(self.first, Relaxed);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn shares(budget: &Arc<Budget>, count: usize) -> Vec<Share> {
        (0..count).map(|_| Share::new(budget.clone(), 1)).collect()
    }

    fn widen(shares: &mut [Share], now: Nanos) -> usize {
        let granted = shares.iter_mut().map(|share| share.resize(4, now));
        granted.filter(|&granted| granted).count()
    }

    /// Returns how many had to.
    fn give_back(shares: &mut [Share], are_idlers: bool, now: Nanos) -> usize {
        let yields = |it: &mut Share| it.is_called_in(are_idlers, now) && it.resize(1, now);
        shares.iter_mut().map(yields).filter(|&it| it).count()
    }

    #[test]
    fn extra_lanes_are_bounded_and_make_way_for_first_ones() {
        assert_eq!(widen(&mut shares(&Budget::new(1 << 20, 1), 2000), 0), 128);

        let budget = Budget::new(100, 1);
        let mut early = shares(&budget, 20);
        assert_eq!(widen(&mut early, 0), 10);
        let late = shares(&budget, 12);
        assert_eq!(give_back(&mut early, false, 0), 4);
        drop((early, late));
        assert_eq!(budget.room(0), 50);
    }

    #[test]
    fn one_idler_makes_way_for_a_busy_connection_and_no_other() {
        let mut all = shares(&Budget::new(100, 1), 20);
        widen(&mut all, 0);
        assert_eq!(give_back(&mut all, true, 0), 0);
        assert!(!all[19].claim(4, true, 0));
        assert_eq!(give_back(&mut all, false, 0), 0);
        assert_eq!(give_back(&mut all, true, 0), 1);
        assert!(!all[18].claim(4, false, 0));
        assert!(all[19].claim(4, true, 0));
    }

    #[test]
    fn a_shortage_frees_a_quarter_for_a_minute() {
        let budget = Budget::new(1000, 1);
        let mut all = shares(&budget, 12);
        widen(&mut all, 0);
        budget.on_shortage(0);
        assert_eq!(give_back(&mut all, false, 0), 4);
        assert_eq!(
            [SHORTAGE - 1, SHORTAGE].map(|now| widen(&mut all, now)),
            [8, 12]
        );
    }

    #[test]
    fn every_connection_may_have_one_scout() {
        let mut all = shares(&Budget::new(40, 1), 3);
        let scouts = all.iter_mut().map(|share| share.hold_scouts(8, 0));
        assert!(scouts.eq([8, 2, 1]));
    }
}

//! Which lanes a policy may use: not those that are down, spare, resting or being replaced.

use super::meter::Meter;
use super::rehash::{Advice, Rehash};
use super::widen::{Look, Widening, Widths};
use super::{Rule, Scheduler};
use crate::clock::Nanos;
use crate::lane_set::LaneSet;

impl Scheduler {
    /// Without this, it uses every lane.
    pub fn on_demand(mut self, widths: Widths) -> Self {
        self.widening = Widening::new(widths);
        self.standbys = LaneSet::all(self.meters.len()).without(LaneSet::all(widths.places));
        if let Rule::Cast(cast) = &mut self.rule {
            cast.set_width(widths.places);
        }
        self.rehash = self.rehash.map(|_| Rehash::new(widths.least));
        self
    }

    /// The time for which it has had bytes queued.
    pub fn busy_time(&self) -> Nanos {
        self.load.busy
    }

    /// Returns how many lanes it wants, counting from the first. Those that are `waiting` have bytes in
    /// the network, and `pieces` have been delivered.
    pub fn widen(
        &mut self,
        waiting: LaneSet,
        pieces: u64,
        now: Nanos,
        permit: impl FnOnce() -> bool,
    ) -> usize {
        let (width, proven) = (self.widening.width, self.widening.proven_width());
        let in_use = LaneSet::all(width);
        let look = Look {
            are_up: in_use.without(self.usable).is_empty(),
            are_full: 4 * in_use.shared_with(waiting).len() >= 3 * width,
            pieces,
        };
        self.widening.advance(look, &self.load, now, permit);
        if self.widening.proven_width() != proven {
            // What a lane did among another number says little, and would keep it apart from the rest.
            self.meters.iter_mut().for_each(|meter| meter.rate.expire());
            let lanes = self.widening.proven_width();
            self.rehash = self.rehash.take().map(|_| Rehash::new(lanes));
        }
        if (self.widening.width, self.widening.proven_width()) != (width, proven) {
            self.on_change(0);
        }
        self.widening.width
    }

    /// Spare lanes stand in for those that are down.
    fn eligible(&self) -> LaneSet {
        let own = self.admitted.without(self.standbys);
        (self.admitted).without(own.without(own.lowest(self.widening.width)))
    }

    #[inline]
    pub fn usable(&self) -> LaneSet {
        self.usable
    }

    /// Follows the lane table.
    pub fn set_lanes(&mut self, up: LaneSet) {
        (self.admitted.without(up).iter()).for_each(|lane| self.exclude(lane));
        (up.without(self.admitted).iter()).for_each(|lane| self.admit(lane));
    }

    /// A fresh lane, of which nothing is known, takes this place.
    pub(super) fn admit(&mut self, lane: usize) {
        self.admitted.insert(lane);
        self.on_emptied(lane);
        self.meters[lane] = Meter::default();
        if let Rule::Cast(cast) = &mut self.rule {
            cast.forget(lane);
        }
        self.on_change(lane);
    }

    /// What the lane had queued will never be delivered on it.
    pub fn on_emptied(&mut self, lane: usize) {
        let meter = &mut self.meters[lane];
        self.load.queued_bytes -= meter.queued_bytes;
        meter.empty();
    }

    /// A lane has been fenced for a fault.
    pub fn on_fault(&mut self, now: Nanos) {
        self.rehash
            .iter_mut()
            .for_each(|rehash| rehash.on_fault(now));
    }

    pub(super) fn exclude(&mut self, lane: usize) {
        self.admitted.remove(lane);
        self.on_change(lane);
    }

    fn on_change(&mut self, lane: usize) {
        if let Some(rehash) = &mut self.rehash {
            rehash.on_change(lane, &self.meters);
        }
        self.set_usable(self.eligible());
    }

    fn set_usable(&mut self, usable: LaneSet) {
        if std::mem::replace(&mut self.usable, usable) != usable
            && let Rule::Adaptive(adaptive, small) = &mut self.rule
        {
            adaptive.on_lanes_changed(usable);
            small.on_lanes_changed();
        }
    }

    /// Excludes and returns a lane that would probably be faster on another path, if `permit` agrees.
    pub fn retire_slow_lane(&mut self, now: Nanos, permit: impl FnOnce() -> bool) -> Option<usize> {
        let (mut usable, meters) = (self.eligible(), &self.meters[..self.widening.width]);
        let is_steady = usable == LaneSet::all(meters.len()) && !self.widening.is_trying();
        let rehash = self.rehash.as_mut().filter(|_| is_steady)?;
        match rehash.advise(meters, now, permit) {
            Advice::Keep => {}
            Advice::Rest(lane) => usable.remove(lane),
            Advice::Replace(lane) => {
                self.exclude(lane);
                return Some(lane);
            }
        }
        self.set_usable(usable);
        None
    }
}

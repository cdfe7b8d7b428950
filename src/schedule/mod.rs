//! Policies: which lanes a message's pieces take. They see only sizes, samples and the time that
//! is passed in.

mod adaptive;
mod cast;
mod coast;
mod cut;
mod forecast;
mod meter;
mod rate;
mod rehash;
#[cfg(test)]
mod tests;
mod tokens;
mod trial;
mod widen;

use adaptive::Adaptive;
pub use cast::{Cast, CastParameters, CastState};
pub use cut::Cut;
use meter::{Load, Meter};
use rehash::{Advice, Rehash};
use widen::{Look, Widening};

use crate::clock::Nanos;
use crate::lane_set::LaneSet;
use crate::limits::CUT_ALIGNMENT;
use crate::settings::{Policy, Settings};

/// A decision that all messages of one receive share.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Route {
    #[default]
    Undecided,
    Lane(u8),
    Equal {
        first: u8,
    },
    Weighted,
}

impl Route {
    /// Fills `cuts`, unless there is only one piece: then it returns that piece's lane.
    #[inline(always)]
    fn apply(
        self,
        size: u32,
        usable: LaneSet,
        weight: impl Fn(usize) -> f64,
        cuts: &mut Vec<Cut>,
    ) -> Option<usize> {
        cuts.clear();
        match self {
            Self::Lane(lane) => return Some(lane.into()),
            Self::Equal { first } => cut::equal(size, usable, first.into(), cuts),
            Self::Weighted | Self::Undecided => cut::weighted(size, usable, weight, cuts),
        }
        (cuts.len() == 1).then(|| cuts[0].lane)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Placement {
    /// `None` if the message is cut; [`Scheduler::cuts`] then says how.
    pub whole_on: Option<usize>,
    pub timing: Timing,
    /// 0 if its pieces are not timed.
    pub now: Nanos,
}

impl Placement {
    #[inline(always)]
    pub fn untimed(lane: usize) -> Self {
        Self {
            whole_on: Some(lane),
            timing: Timing::None,
            now: 0,
        }
    }
}

/// What the scheduler is to be told of a piece.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Timing {
    #[default]
    None,
    /// That it is queued and when it is delivered, which makes no sample.
    Counted,
    /// When it is queued and when it is delivered.
    Metered,
    /// With its delivery, also when it was queued.
    RoundTrip,
}

/// Takes the usable lanes in turn.
#[derive(Clone, Copy, Debug, Default)]
struct Rotation(usize);

impl Rotation {
    #[inline]
    fn next(&mut self, usable: LaneSet) -> u8 {
        let lane = usable.next_from(self.0).unwrap_or(0);
        self.0 = lane + 1;
        lane as u8
    }
}

/// What a scheduler knows of its lanes before they carry anything.
#[derive(Clone, Debug)]
pub struct LaneFacts {
    /// The nominal speed of each lane's link.
    pub megabits: Vec<u32>,
    /// What one more piece costs the two hosts.
    pub piece_cost: Nanos,
    /// No cut is worth making for less.
    pub smallest_piece: u32,
    /// Whether a new lane may take another path.
    pub hashes_lanes: bool,
}

// The default policy is not boxed: it is on the path of every message.
#[allow(clippy::large_enum_variant)]
enum Rule {
    Adaptive(Adaptive),
    Cast(Box<Cast>),
    Even { split: bool, rotation: Rotation },
}

pub struct Scheduler {
    rule: Rule,
    admitted: LaneSet,
    /// Those of them that are neither resting nor spare.
    usable: LaneSet,
    meters: Box<[Meter]>,
    load: Load,
    cuts: Vec<Cut>,
    rehash: Option<Rehash>,
    widening: Widening,
}

impl Scheduler {
    /// No lane is usable at first.
    pub fn new(settings: &Settings, facts: &LaneFacts) -> Self {
        let lanes = facts.megabits.len();
        let rule = match settings.policy() {
            Policy::Adaptive => Rule::Adaptive(Adaptive::new(
                facts.piece_cost,
                facts.smallest_piece,
                facts.megabits[0],
            )),
            Policy::Cast => Rule::Cast(Box::new(Cast::new(settings, &facts.megabits))),
            Policy::Even => Rule::Even {
                split: settings.split_data,
                rotation: Rotation::default(),
            },
        };
        // Replacing a lane takes a fence.
        let rehashes = matches!(rule, Rule::Adaptive(_))
            && facts.hashes_lanes
            && settings.rehash
            && settings.failover;
        Self {
            rule,
            admitted: LaneSet::EMPTY,
            usable: LaneSet::EMPTY,
            meters: vec![Meter::default(); lanes].into(),
            load: Load::default(),
            cuts: Vec::with_capacity(lanes),
            rehash: rehashes.then(|| Rehash::new(lanes)),
            widening: Widening::new(lanes, lanes),
        }
    }

    /// Leaves the last lanes unused until they are found to add something.
    pub fn keep_spare(&mut self, spare: usize) {
        let width = self.meters.len() - spare;
        self.widening = Widening::new(width, self.meters.len());
        self.rehash = self.rehash.take().map(|_| Rehash::new(width));
    }

    /// Returns how many lanes it wants, counting from the first. Those that are `waiting` have bytes in
    /// the network.
    pub fn widen(&mut self, waiting: LaneSet, now: Nanos, permit: impl FnOnce() -> bool) -> usize {
        let (width, proven) = (self.widening.width, self.widening.proven_width());
        let in_use = LaneSet::all(width);
        let look = Look {
            are_up: in_use.without(self.usable).is_empty(),
            are_full: 4 * in_use.shared_with(waiting).len() >= 3 * width,
        };
        self.widening.advance(look, &self.load, now, permit);
        if self.widening.proven_width() != proven {
            let lanes = self.widening.proven_width();
            self.rehash = self.rehash.take().map(|_| Rehash::new(lanes));
        }
        if (self.widening.width, self.widening.proven_width()) != (width, proven) {
            self.on_change(0);
        }
        if let Rule::Adaptive(adaptive) = &mut self.rule
            && self.widening.width > width
        {
            adaptive.trust_cutting();
        }
        self.widening.width
    }

    /// The admitted lanes that are in use or, if there is none, the others.
    fn eligible(&self) -> LaneSet {
        let in_use = self.admitted.shared_with(LaneSet::all(self.widening.width));
        if in_use.is_empty() {
            self.admitted
        } else {
            in_use
        }
    }

    #[inline]
    pub fn usable(&self) -> LaneSet {
        self.usable
    }

    /// A fresh lane, of which nothing is known, takes this place.
    pub fn admit(&mut self, lane: usize) {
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
        self.load.queued_pieces -= meter.queued_pieces;
        (meter.queued_bytes, meter.queued_pieces) = (0, 0);
    }

    /// A lane has been fenced for a fault.
    pub fn on_fault(&mut self, now: Nanos) {
        self.rehash
            .iter_mut()
            .for_each(|rehash| rehash.on_fault(now));
    }

    pub fn exclude(&mut self, lane: usize) {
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
            && let Rule::Adaptive(adaptive) = &mut self.rule
        {
            adaptive.on_lanes_changed();
        }
    }

    /// Time has passed, so even sparse small messages are timed.
    pub fn on_upkeep(&mut self) {
        if let Rule::Adaptive(adaptive) = &mut self.rule {
            adaptive.time_next_round();
        }
    }

    /// Whether a message of its own receive might be cut. It changes nothing.
    pub fn would_cut(&self, size: u32) -> bool {
        let splits = match &self.rule {
            Rule::Adaptive(adaptive) => adaptive.may_cut(size),
            Rule::Cast(cast) => cast.splits(size, 1),
            Rule::Even { split, .. } => *split,
        };
        splits && size > CUT_ALIGNMENT
    }

    /// The lane for a message whose piece need not be timed.
    #[inline(always)]
    pub fn place_untimed(
        &mut self,
        size: u32,
        is_busy: impl FnOnce(usize) -> bool,
    ) -> Option<usize> {
        match &mut self.rule {
            Rule::Adaptive(adaptive) => adaptive.place_untimed(size, is_busy),
            Rule::Cast(_) | Rule::Even { .. } => None,
        }
    }

    /// Places a whole message on a lane that the transport favours, if the policy is free to.
    #[inline(always)]
    pub fn place_on(
        &self,
        lane: Option<usize>,
        size: u32,
        clock: impl FnOnce() -> Nanos,
    ) -> Option<Placement> {
        let lane = lane.filter(|&lane| self.usable.contains(lane))?;
        let (timing, now) = match self.rule {
            Rule::Adaptive(_) if size < meter::RATE_SAMPLE_BYTES => (Timing::None, 0),
            Rule::Adaptive(_) => (Timing::Metered, clock()),
            Rule::Cast(_) | Rule::Even { .. } => return None,
        };
        Some(Placement {
            whole_on: Some(lane),
            timing,
            now,
        })
    }

    /// Lets the next large messages go untimed, if those of this size have been going steadily.
    #[inline(always)]
    pub fn consider_coasting(&mut self, size: u32) {
        if let Rule::Adaptive(adaptive) = &mut self.rule {
            let is_calm = || self.rehash.as_ref().is_none_or(Rehash::is_calm);
            adaptive.consider_coasting(size, &self.meters, &self.load, is_calm);
        }
    }

    /// If so, it must be told of every queued piece, and then `end_coast`, before `place_timed`.
    #[inline(always)]
    pub fn is_coasting(&self) -> bool {
        matches!(&self.rule, Rule::Adaptive(adaptive) if adaptive.coast.is_on())
    }

    pub fn end_coast(&mut self, now: Nanos) {
        if let Rule::Adaptive(adaptive) = &mut self.rule {
            adaptive.end_coast(&self.load, now);
        }
    }

    #[inline(always)]
    pub fn has_timed_pieces(&self) -> bool {
        self.load.queued_pieces > 0
    }

    /// For a message that `place_untimed` has turned down. Some lane must be usable.
    /// `receive` gives its route and group.
    #[inline(always)]
    pub fn place_timed<'a>(
        &mut self,
        size: u32,
        now: Nanos,
        receive: impl FnOnce() -> (&'a mut Route, usize),
    ) -> Placement {
        let (whole_on, timing) = if let Rule::Adaptive(adaptive) = &mut self.rule
            && let Some(lane) = adaptive.place_steadily(size, &self.meters, &self.load, now)
        {
            (Some(lane), Timing::Metered)
        } else {
            let (route, group) = receive();
            self.decide(route, size, group, now)
        };
        Placement {
            whole_on,
            timing,
            now,
        }
    }

    #[inline(never)]
    fn decide(
        &mut self,
        route: &mut Route,
        size: u32,
        group: usize,
        now: Nanos,
    ) -> (Option<usize>, Timing) {
        let Self {
            rule,
            usable,
            meters,
            load,
            cuts,
            ..
        } = self;
        let usable = *usable;
        let undecided = |route: Route| match route {
            Route::Undecided => true,
            Route::Lane(lane) => !usable.contains(lane.into()),
            Route::Equal { .. } | Route::Weighted => false,
        };
        match rule {
            Rule::Adaptive(adaptive) => (
                adaptive.place(size, meters, load, usable, now, cuts),
                Timing::Metered,
            ),
            Rule::Cast(cast) => {
                if undecided(*route) {
                    *route = cast.route(size, group, usable);
                }
                let whole_on = route.apply(size, usable, |lane| cast.weight(lane), cuts);
                match cast.after_post(*route, usable, now) {
                    true => (whole_on, Timing::RoundTrip),
                    false => (whole_on, Timing::Metered),
                }
            }
            Rule::Even { split, rotation } => {
                if undecided(*route) {
                    let first = rotation.next(usable);
                    *route = if *split {
                        Route::Equal { first }
                    } else {
                        Route::Lane(first)
                    };
                }
                (route.apply(size, usable, |_| 1.0, cuts), Timing::Metered)
            }
        }
    }

    /// The consecutive pieces of the message that was last cut.
    #[inline]
    pub fn cuts(&self) -> &[Cut] {
        &self.cuts
    }

    /// A lane for a piece whose own was fenced.
    pub fn relocate(&self) -> Option<usize> {
        self.usable
            .iter()
            .min_by_key(|&lane| self.meters[lane].backlog_time())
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

    #[inline]
    pub fn on_queued(&mut self, lane: usize, length: u32, now: Nanos) {
        self.meters[lane].on_queued(length, now);
        self.load.on_queued(length, now);
    }

    /// `prompt` says that the host was waiting for the piece, so `now` is about when it arrived.
    /// `posted` is when it left, if its placement was timed.
    #[inline(always)]
    pub fn on_delivered(
        &mut self,
        lane: usize,
        length: u32,
        prompt: bool,
        posted: Option<Nanos>,
        now: Nanos,
    ) {
        self.meters[lane].on_delivered(length, prompt, now);
        self.load.on_delivered(length, now);
        if let (true, Some(posted), Rule::Cast(cast)) = (prompt, posted, &mut self.rule) {
            cast.sample(lane, now.saturating_sub(posted), length, now);
        }
    }

    /// How long this many bytes are likely to occupy the lane.
    pub fn expected_time(&self, lane: usize, length: u32) -> Nanos {
        self.meters[lane].time_for(length.into())
    }

    pub fn totals(&self, lane: usize) -> meter::Totals {
        self.meters[lane].totals
    }

    pub fn rtt(&self, lane: usize) -> Nanos {
        match &self.rule {
            Rule::Adaptive(_) => self.meters[lane].latency,
            Rule::Cast(cast) => cast.rtt(lane),
            Rule::Even { .. } => 0,
        }
    }

    pub fn cast(&mut self) -> Option<&mut Cast> {
        match &mut self.rule {
            Rule::Cast(cast) => Some(cast),
            Rule::Adaptive(_) | Rule::Even { .. } => None,
        }
    }

    #[inline]
    pub fn has_log_record(&self) -> bool {
        matches!(&self.rule, Rule::Cast(cast) if cast.has_log_record())
    }
}

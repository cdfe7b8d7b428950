//! Policies: which lanes a message's pieces take. They see only sizes, samples and the time that
//! is passed in.

mod adaptive;
mod cast;
mod coast;
mod cut;
mod forecast;
mod meter;
mod placement;
mod rate;
mod rehash;
#[cfg(test)]
mod tests;
mod tokens;
mod trial;
mod usable;
mod widen;

use adaptive::Adaptive;
pub use cast::{Cast, CastParameters, CastState};
pub use cut::Cut;
use meter::{Load, Meter};
use placement::Rotation;
pub use placement::{Placement, Route, Timing};
use rehash::Rehash;
use widen::Widening;

use crate::clock::Nanos;
use crate::lane_set::LaneSet;
use crate::limits::CUT_ALIGNMENT;
use crate::settings::{Policy, Settings};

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
    /// The lanes that are up, as `set_lanes` last said.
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

    /// Time has passed, so even sparse small messages are timed.
    pub fn on_tick(&mut self) {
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
    #[inline]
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
    #[inline]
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
    #[inline]
    pub fn consider_coasting(&mut self, size: u32) {
        if let Rule::Adaptive(adaptive) = &mut self.rule {
            let is_calm = || self.rehash.as_ref().is_none_or(Rehash::is_calm);
            adaptive.consider_coasting(size, &self.meters, &self.load, is_calm);
        }
    }

    /// If so, it must be told of every queued piece, and then `end_coast`, before `place_timed`.
    #[inline]
    pub fn is_coasting(&self) -> bool {
        matches!(&self.rule, Rule::Adaptive(adaptive) if adaptive.coast.is_on())
    }

    pub fn end_coast(&mut self, now: Nanos) {
        if let Rule::Adaptive(adaptive) = &mut self.rule {
            adaptive.end_coast(&self.load, now);
        }
    }

    /// For a message that `place_untimed` has turned down. Some lane must be usable.
    /// `receive` gives its route and group.
    #[inline]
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

    #[inline]
    pub fn on_queued(&mut self, lane: usize, length: u32, now: Nanos) {
        self.meters[lane].on_queued(length, now);
        self.load.on_queued(length, now);
    }

    /// `prompt` says that the host was waiting for the piece, so `now` is about when it arrived.
    /// `posted` is when it left, if its placement was timed.
    #[inline]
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

//! Policies: which lanes a message's pieces take. They see only sizes, samples and the time that
//! is passed in.

mod cast;
mod cut;
mod meter;
#[cfg(test)]
mod tests;
mod tokens;

pub use cast::{Cast, CastParameters, CastState};
pub use cut::Cut;
use meter::Meter;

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

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Placement {
    /// `None` if the message is cut; [`Scheduler::cuts`] then says how.
    pub whole_on: Option<usize>,
    /// Whether the policy wants its pieces' times.
    pub timed: bool,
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

enum Rule {
    Cast(Box<Cast>),
    Even { split: bool, rotation: Rotation },
}

pub struct Scheduler {
    rule: Rule,
    usable: LaneSet,
    meters: Box<[Meter]>,
    cuts: Vec<Cut>,
}

impl Scheduler {
    /// `megabits` has the nominal speed of each lane's link. No lane is usable at first.
    pub fn new(settings: &Settings, megabits: &[u32]) -> Self {
        let rule = match settings.policy() {
            Policy::Cast => Rule::Cast(Box::new(Cast::new(settings, megabits))),
            Policy::Even => Rule::Even {
                split: settings.split_data,
                rotation: Rotation::default(),
            },
        };
        Self {
            rule,
            usable: LaneSet::EMPTY,
            meters: vec![Meter::default(); megabits.len()].into(),
            cuts: Vec::with_capacity(megabits.len()),
        }
    }

    #[inline]
    pub fn usable(&self) -> LaneSet {
        self.usable
    }

    /// A fresh lane, of which nothing is known, takes this place.
    pub fn admit(&mut self, lane: usize) {
        self.usable.insert(lane);
        self.meters[lane] = Meter::default();
        if let Rule::Cast(cast) = &mut self.rule {
            cast.forget(lane);
        }
    }

    pub fn exclude(&mut self, lane: usize) {
        self.usable.remove(lane);
    }

    /// Whether a message of its own receive would be cut. It changes nothing.
    pub fn would_cut(&self, size: u32) -> bool {
        let splits = match &self.rule {
            Rule::Cast(cast) => cast.splits(size, 1),
            Rule::Even { split, .. } => *split,
        };
        splits && size > CUT_ALIGNMENT
    }

    /// Places one of the `group` messages of a receive. Some lane must be usable.
    #[inline(always)]
    pub fn place(&mut self, route: &mut Route, size: u32, group: usize, now: Nanos) -> Placement {
        let usable = self.usable;
        let decided = match *route {
            Route::Undecided => false,
            Route::Lane(lane) => usable.contains(lane.into()),
            Route::Equal { .. } | Route::Weighted => true,
        };
        if !decided {
            *route = match &mut self.rule {
                Rule::Cast(cast) => cast.route(size, group, usable),
                Rule::Even {
                    split: true,
                    rotation,
                } => Route::Equal {
                    first: rotation.next(usable),
                },
                Rule::Even {
                    split: false,
                    rotation,
                } => Route::Lane(rotation.next(usable)),
            };
        }
        let whole_on = match *route {
            Route::Lane(lane) => Some(lane.into()),
            route => self.cut(route, size),
        };
        let timed = match &mut self.rule {
            Rule::Cast(cast) => cast.after_post(*route, usable, now),
            Rule::Even { .. } => false,
        };
        Placement { whole_on, timed }
    }

    /// Returns the lane if there turns out to be only one piece.
    fn cut(&mut self, route: Route, size: u32) -> Option<usize> {
        self.cuts.clear();
        match (route, &self.rule) {
            (Route::Weighted, Rule::Cast(cast)) => {
                cut::weighted(size, self.usable, |lane| cast.weight(lane), &mut self.cuts);
            }
            (Route::Equal { first }, _) => {
                cut::equal(size, self.usable, first.into(), &mut self.cuts)
            }
            _ => cut::equal(size, self.usable, 0, &mut self.cuts),
        }
        (self.cuts.len() == 1).then(|| self.cuts[0].lane)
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
    }

    /// `posted` is when the piece was posted, if it is to be a sample for the policy.
    #[inline]
    pub fn on_delivered(&mut self, lane: usize, length: u32, posted: Option<Nanos>, now: Nanos) {
        self.meters[lane].on_delivered(length, now);
        if let (Some(posted), Rule::Cast(cast)) = (posted, &mut self.rule) {
            cast.sample(lane, now.saturating_sub(posted), length, now);
        }
    }

    /// How long this many bytes are likely to occupy the lane.
    pub fn expected_time(&self, lane: usize, length: u32) -> Nanos {
        self.meters[lane].time_for(length.into())
    }

    pub fn rtt(&self, lane: usize) -> Nanos {
        match &self.rule {
            Rule::Cast(cast) => cast.rtt(lane),
            Rule::Even { .. } => 0,
        }
    }

    pub fn cast(&mut self) -> Option<&mut Cast> {
        match &mut self.rule {
            Rule::Cast(cast) => Some(cast),
            Rule::Even { .. } => None,
        }
    }

    #[inline]
    pub fn has_log_record(&self) -> bool {
        matches!(&self.rule, Rule::Cast(cast) if cast.has_log_record())
    }
}

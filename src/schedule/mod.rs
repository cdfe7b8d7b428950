//! Policies: which lanes a message's pieces take. They see only sizes, samples and the time that
//! is passed in.

mod adaptive;
mod cast;
mod cut;
mod cutter;
mod facts;
mod forecast;
mod meter;
mod payoff;
mod placement;
mod rate;
mod rehash;
mod round;
mod small;
#[cfg(test)]
mod tests;
mod tokens;
mod usable;
mod widen;

use adaptive::Adaptive;
pub use adaptive::Rest;
pub use cast::{Cast, CastParameters, CastState};
pub use cut::Cut;
pub use facts::LaneFacts;
use forecast::Forecast;
pub use meter::Evidence;
use meter::{Load, Meter, RATE_SAMPLE_BYTES};
use placement::Rotation;
pub use placement::{Route, Timing};
use rate::UNKNOWN_RATE;
use rehash::Rehash;
use small::SmallMessages;
use widen::Widening;
pub use widen::Widths;

use crate::clock::{Nanos, SECOND};
use crate::lane_set::LaneSet;
use crate::limits::{CUT_ALIGNMENT, MAX_SLOWDOWN};
use crate::settings::{Policy, Settings};

/// Room for the pieces that fill eight empty lanes, of which little is ever touched.
const CUTS: usize = 1024;

// The default policy is not boxed: it is on the path of every message.
#[allow(clippy::large_enum_variant)]
enum Rule {
    Adaptive(Adaptive, SmallMessages),
    Cast(Box<Cast>),
    Even { split: bool, rotation: Rotation },
}

pub struct Scheduler {
    rule: Rule,
    /// The lanes that are up, as `set_lanes` last said.
    admitted: LaneSet,
    /// Those of them that are neither resting nor spare.
    usable: LaneSet,
    /// The places after the connection's own. A lane there is used whatever the width.
    standbys: LaneSet,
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
            Policy::Adaptive => {
                Rule::Adaptive(Adaptive::new(facts), SmallMessages::new(facts.piece_cost))
            }
            Policy::Cast => Rule::Cast(Box::new(Cast::new(settings, &facts.megabits))),
            Policy::Even => Rule::Even {
                split: settings.split_data,
                rotation: Rotation::default(),
            },
        };
        // Replacing a lane takes a fence.
        let rehashes = matches!(rule, Rule::Adaptive(..))
            && facts.hashes_lanes
            && settings.rehash
            && settings.failover;
        Self {
            rule,
            admitted: LaneSet::EMPTY,
            usable: LaneSet::EMPTY,
            standbys: LaneSet::EMPTY,
            meters: vec![Meter::default(); lanes].into(),
            load: Load::default(),
            cuts: Vec::with_capacity(CUTS),
            rehash: rehashes.then(|| Rehash::new(lanes)),
            widening: Widening::new(Widths::fixed(lanes)),
        }
    }

    /// The lanes have just been polled. Time has passed, so even sparse small messages are timed.
    pub fn on_tick(&mut self, now: Nanos, host_pace: Nanos) {
        self.load.polled_at = now;
        if let Rule::Adaptive(adaptive, small) = &mut self.rule {
            adaptive.follow(host_pace);
            small.time_next_round();
        }
    }

    /// Whether a message of its own receive might be cut. It changes nothing.
    pub fn would_cut(&self, size: u32) -> bool {
        let splits = match &self.rule {
            Rule::Adaptive(adaptive, _) => adaptive.may_cut(size),
            Rule::Cast(cast) => cast.splits(size, 1),
            Rule::Even { split, .. } => *split,
        };
        splits && size > CUT_ALIGNMENT
    }

    /// The lane for a whole message, if it takes no forecast to say. `favourite` is the transport's.
    /// Only that one is for a message that is `behind` others which wait for room.
    #[inline]
    pub fn place_whole(
        &mut self,
        size: u32,
        favourite: Option<usize>,
        is_behind: bool,
    ) -> Option<(usize, Timing)> {
        let Rule::Adaptive(adaptive, small) = &mut self.rule else {
            return None;
        };
        let favourite = favourite.filter(|&lane| self.usable.contains(lane));
        if size < RATE_SAMPLE_BYTES {
            let lane = favourite.or_else(|| small.place_untimed());
            return lane.map(|lane| (lane, Timing::None));
        }
        let lane = favourite.filter(|&lane| adaptive.may_favour(&self.meters[lane], size));
        match lane {
            Some(lane) => Some((lane, Timing::Metered)),
            None if is_behind => None,
            None => adaptive.place_whole(size, &self.meters, &self.load),
        }
    }

    /// Fills [`Self::cuts`] with a message's next pieces. Some lane must be usable. `adaptive` may
    /// leave part of it for when a lane has delivered. The others place all, by the route that it
    /// shares with the `group` of messages in its receive.
    pub fn place(&mut self, rest: Rest, (route, group): (&mut Route, usize), now: Nanos) -> Timing {
        let Self {
            rule,
            meters,
            load,
            cuts,
            ..
        } = self;
        let (usable, size) = (self.usable, rest.size);
        let is_undecided = match *route {
            Route::Undecided => true,
            Route::Lane(lane) => !usable.contains(lane.into()),
            Route::Equal { .. } | Route::Weighted => false,
        };
        cuts.clear();
        match rule {
            Rule::Adaptive(_, small) if size < RATE_SAMPLE_BYTES => cuts.push(Cut {
                lane: small.place_timed(meters, load, usable, now),
                length: size,
            }),
            Rule::Adaptive(adaptive, _) => adaptive.place(rest, meters, load, now, cuts),
            Rule::Cast(cast) => {
                if is_undecided {
                    *route = cast.route(size, group, usable);
                }
                route.apply(size, usable, |lane| cast.weight(lane), cuts);
                if cast.after_post(*route, usable, now) {
                    return Timing::RoundTrip;
                }
            }
            Rule::Even { split, rotation } => {
                if is_undecided {
                    let first = rotation.next(usable);
                    *route = if *split {
                        Route::Equal { first }
                    } else {
                        Route::Lane(first)
                    };
                }
                route.apply(size, usable, |_| 1.0, cuts);
            }
        }
        Timing::Metered
    }

    /// The consecutive pieces that were last placed.
    #[inline]
    pub fn cuts(&self) -> &[Cut] {
        &self.cuts
    }

    /// A lane for a piece whose own was fenced.
    pub fn relocate(&self, length: u32, now: Nanos) -> Option<usize> {
        let forecast = |lane| Forecast::of(lane, &self.meters[lane], UNKNOWN_RATE, &self.load, now);
        let finish = |lane| forecast(lane).finish(length) as Nanos;
        self.usable.iter().min_by_key(|&lane| finish(lane))
    }

    #[inline]
    pub fn on_queued(&mut self, lane: usize, length: u32, now: Nanos) {
        self.meters[lane].on_queued(length, now);
        self.load.on_queued(length, now);
    }

    #[inline]
    pub fn count_in(&mut self, lane: usize, length: u32) {
        self.meters[lane].count_in(length);
        self.load.queued_bytes += u64::from(length);
    }

    /// For a piece that was counted in. `false` if it is its lane's last, and has to be timed.
    #[inline]
    pub fn count_out(&mut self, lane: usize, length: u32) -> bool {
        let meter = &mut self.meters[lane];
        let has_successor = meter.queued_pieces > 1;
        if has_successor {
            meter.count_out(length);
            self.load.count_out(length);
        }
        has_successor
    }

    #[inline]
    pub fn on_delivered(
        &mut self,
        lane: usize,
        length: u32,
        evidence: Evidence,
        (timing, queued_at): (Timing, Nanos),
        now: Nanos,
    ) {
        self.load.on_delivered(length, now);
        self.meters[lane].on_delivered(length, evidence, queued_at, &mut self.load, now);
        match (&mut self.rule, evidence, timing) {
            (Rule::Adaptive(adaptive, _), ..) if self.load.queued_bytes == 0 => {
                adaptive.on_idle(&self.load, evidence)
            }
            (Rule::Cast(cast), Evidence::Prompt, Timing::RoundTrip) => {
                cast.sample(lane, now.saturating_sub(queued_at), length, now)
            }
            _ => {}
        }
    }

    /// The longest that this many bytes may occupy a lane that is not dead. Pieces that take long
    /// anyway, as a policy other than `adaptive` may cut them, get less of a margin.
    pub fn longest_time(&self, lane: usize, length: u32) -> Nanos {
        let meter = &self.meters[lane];
        let rate = meter.rate.get().map(|rate| meter.certainty() * rate);
        let time = (f64::from(length) / rate.unwrap_or(UNKNOWN_RATE)) as Nanos;
        let if_slow = rate.map_or(0, |_| time.saturating_mul(MAX_SLOWDOWN));
        if_slow.min(SECOND / 2).max(time.saturating_mul(4))
    }

    pub fn totals(&self, lane: usize) -> meter::Totals {
        self.meters[lane].totals
    }

    pub fn rtt(&self, lane: usize) -> Nanos {
        match &self.rule {
            Rule::Adaptive(..) => self.meters[lane].latency,
            Rule::Cast(cast) => cast.rtt(lane),
            Rule::Even { .. } => 0,
        }
    }

    pub fn cast(&mut self) -> Option<&mut Cast> {
        match &mut self.rule {
            Rule::Cast(cast) => Some(cast),
            Rule::Adaptive(..) | Rule::Even { .. } => None,
        }
    }

    #[inline]
    pub fn has_log_record(&self) -> bool {
        matches!(&self.rule, Rule::Cast(cast) if cast.has_log_record())
    }
}

//! Where `adaptive` sends small messages: whole, on the quick lanes in turn, and mostly untimed.

use super::forecast::{Forecast, float};
use super::meter::{Load, Meter};
use super::round::Round;
use crate::clock::{MICROSECOND, MILLISECOND, Nanos};
use crate::lane_set::LaneSet;

/// Between reviews of which lanes are quick, for every `ROUND` of them.
const REVIEW_PACE: Nanos = MILLISECOND;

/// The most lanes that are timed in a row.
const ROUND: u32 = 8;

/// Beyond twice the best lane's latency, no more than this is put down to the hosts.
const JITTER_LIMIT: Nanos = 150 * MICROSECOND;

/// Messages between two that are timed. Timing one costs about as much as placing it.
const UNTIMED: u32 = 120;

/// A lane that has had nothing for this long gets a message, in case it has recovered.
const RESAMPLE_AFTER: Nanos = 20 * MILLISECOND;

pub struct SmallMessages {
    /// Until the next review.
    quick: Round,
    next_review: Nanos,
    jitter: f64,
    /// Messages before the next that is timed.
    untimed: i32,
    /// Messages to time in a row first.
    timed: u32,
}

impl SmallMessages {
    pub fn new(piece_cost: Nanos) -> Self {
        Self {
            quick: Round::EMPTY,
            next_review: 0,
            jitter: float((40 * piece_cost).min(JITTER_LIMIT)),
            untimed: 0,
            timed: 0,
        }
    }

    pub fn on_lanes_changed(&mut self) {
        (self.next_review, self.untimed) = (0, 0);
    }

    pub fn time_next_round(&mut self) {
        (self.untimed, self.timed) = (0, self.quick.count.min(ROUND));
    }

    /// `None` if this one is to be timed.
    #[inline]
    pub fn place_untimed(&mut self) -> Option<usize> {
        self.untimed -= 1;
        (self.untimed >= 0).then(|| self.quick.next())
    }

    pub fn place_timed(
        &mut self,
        meters: &[Meter],
        load: &Load,
        usable: LaneSet,
        now: Nanos,
    ) -> usize {
        self.untimed = 0;
        if now >= self.next_review {
            self.review(meters, load, usable, now);
            let is_due = |meter: &Meter| {
                meter.queued_pieces == 0 && now >= meter.serving_since + RESAMPLE_AFTER
            };
            let mut slow = usable.without(self.quick.lanes).iter();
            if let Some(lane) = slow.find(|&lane| is_due(&meters[lane])) {
                return lane;
            }
        }
        self.timed = self.timed.saturating_sub(1);
        if self.timed == 0 {
            // Whole rounds, so that the next to be timed is on the next lane.
            self.untimed = UNTIMED.next_multiple_of(self.quick.count) as i32;
        }
        self.quick.next()
    }

    fn review(&mut self, meters: &[Meter], load: &Load, usable: LaneSet, now: Nanos) {
        // Where only small messages go no rate is ever measured, and none matters.
        let ready = |lane: usize| Forecast::of(lane, &meters[lane], 1.0, load, now).ready;
        let limit = 2.0 * usable.iter().map(ready).fold(f64::INFINITY, f64::min) + self.jitter;
        self.quick
            .set(usable.iter().filter(|&lane| ready(lane) <= limit).collect());
        self.next_review = now + REVIEW_PACE * u64::from(self.quick.count.div_ceil(ROUND));
    }
}

//! Gets each credit to the sender exactly once, on a quick lane.

use std::collections::{BTreeMap, VecDeque};

use crate::clock::{MICROSECOND, MILLISECOND, Nanos};
use crate::lane_set::LaneSet;
use crate::proto::message::{CREDIT_SPAN, FIRST_CREDIT};
use crate::proto::note::CreditSet;
use crate::proto::transport::{Occasion, ReceiveLanes};

const NO_LANE: u8 = u8::MAX;

/// Between comparisons of the credits' lane with another.
const REVIEW_PACE: Nanos = 100 * MILLISECOND;

/// A smaller gain is noise.
const WORTHWHILE_GAIN: Nanos = 20 * MICROSECOND;

pub struct Credits {
    /// Credits keep to one lane: the sender uses them in order, so the slowest would set the pace.
    lane: u8,
    /// The lane that each recent credit was posted on.
    carriers: [u8; CREDIT_SPAN],
    unposted: VecDeque<u32>,
    /// For each lane that is being stopped, the credits that the sender had when it fenced it.
    fenced: BTreeMap<usize, CreditSet>,
    rival: usize,
    /// When the lane was last reviewed, and the next credit then.
    reviewed: (Nanos, u32),
}

impl Credits {
    pub fn new() -> Self {
        Self {
            lane: 0,
            carriers: [NO_LANE; CREDIT_SPAN],
            unposted: VecDeque::with_capacity(CREDIT_SPAN),
            fenced: BTreeMap::new(),
            rival: 0,
            reviewed: (0, FIRST_CREDIT),
        }
    }

    /// Posts the newest credit. `false` if it has to be deferred.
    #[inline]
    pub fn post(&mut self, lanes: &mut impl ReceiveLanes, up: LaneSet, number: u32) -> bool {
        let lane = usize::from(self.lane);
        let is_posted =
            self.unposted.is_empty() && up.contains(lane) && lanes.post_credit(lane, number);
        if is_posted {
            self.carriers[number as usize % CREDIT_SPAN] = lane as u8;
        }
        is_posted
    }

    /// Leaves the newest credit to `flush`.
    pub fn defer(&mut self, number: u32) {
        self.carriers[number as usize % CREDIT_SPAN] = NO_LANE;
        self.unposted.push_back(number);
    }

    /// Posts waiting credits on any lane that takes them, and lets replies that are due leave.
    #[inline]
    pub fn flush(&mut self, lanes: &mut impl ReceiveLanes, up: LaneSet, occasion: Occasion) {
        if !self.unposted.is_empty() {
            self.post_waiting(lanes, up);
        }
        lanes.reply(occasion, || up.next_from(self.lane.into()));
    }

    fn post_waiting(&mut self, lanes: &mut impl ReceiveLanes, up: LaneSet) {
        self.lane = up
            .next_from(self.lane.into())
            .map_or(self.lane, |lane| lane as u8);
        for lane in up.iter_from(self.lane.into()) {
            while let Some(&number) = self.unposted.front() {
                if !lanes.post_credit(lane, number) {
                    break;
                }
                self.carriers[number as usize % CREDIT_SPAN] = lane as u8;
                self.unposted.pop_front();
            }
        }
    }

    pub fn on_fence(&mut self, lane: usize, held: CreditSet) {
        self.fenced.insert(lane, held);
    }

    /// Takes back the credits that a stopped lane lost. Only those: a duplicate that came late could
    /// overwrite a newer credit in the sender's ring.
    pub fn recover(&mut self, lane: usize, next_credit: u32) {
        let arrived = self.fenced.remove(&lane).expect("the lane was fenced");
        for number in (1..=CREDIT_SPAN as u32).map(|back| next_credit.wrapping_sub(back)) {
            let carrier = &mut self.carriers[number as usize % CREDIT_SPAN];
            if usize::from(*carrier) == lane {
                *carrier = NO_LANE;
                if !arrived.contains(number) {
                    self.unposted.push_front(number);
                }
            }
        }
    }

    /// While credits flow, races their lane against each other one in turn, and moves them if they
    /// would arrive much sooner.
    pub fn review(
        &mut self,
        lanes: &mut impl ReceiveLanes,
        up: LaneSet,
        next_credit: u32,
        now: Nanos,
    ) {
        if now < self.reviewed.0 + REVIEW_PACE
            || next_credit == self.reviewed.1
            || !up.contains(self.lane.into())
        {
            return;
        }
        self.reviewed = (now, next_credit);
        let [own, rival] = [self.lane.into(), self.rival].map(|lane| lanes.pulse(lane).round_trip);
        if up.contains(self.rival) && rival > 0 && 2 * rival + WORTHWHILE_GAIN < own {
            self.lane = self.rival as u8;
        }
        if let Some(rival) = up
            .iter_from(self.rival + 1)
            .find(|&lane| lane != usize::from(self.lane))
        {
            self.rival = rival;
            [self.lane.into(), rival]
                .into_iter()
                .for_each(|lane| lanes.probe(lane, false));
        }
    }
}

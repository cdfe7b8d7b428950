//! Some lanes in turn, without a search.

use crate::lane_set::LaneSet;

pub struct Round {
    pub lanes: LaneSet,
    pub count: u32,
    successors: [u8; 256],
    turn: u8,
}

impl Round {
    pub const EMPTY: Self = Self {
        lanes: LaneSet::EMPTY,
        count: 0,
        successors: [0; 256],
        turn: 0,
    };

    pub fn set(&mut self, lanes: LaneSet) {
        if std::mem::replace(&mut self.lanes, lanes) != lanes {
            let from = |lane: usize| lanes.next_from(lane).unwrap_or(0) as u8;
            lanes
                .iter()
                .for_each(|lane| self.successors[lane] = from(lane + 1));
            (self.turn, self.count) = (from(self.turn.into()), lanes.len() as u32);
        }
    }

    /// The lane whose turn it is.
    #[inline]
    pub fn turn(&self) -> usize {
        self.turn.into()
    }

    #[inline]
    pub fn next(&mut self) -> usize {
        let lane = self.turn();
        self.turn = self.successors[lane];
        lane
    }

    /// Every lane once, beginning with that one.
    #[inline]
    pub fn iter(&self) -> impl Iterator<Item = usize> {
        let successor = |&lane: &u8| Some(self.successors[usize::from(lane)]);
        let lanes = std::iter::successors(Some(self.turn), successor);
        lanes.take(self.count as usize).map(usize::from)
    }
}

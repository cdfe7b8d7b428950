//! The weighted round robin of the `cast` policy.

use crate::lane_set::LaneSet;

#[derive(Clone, Debug)]
pub struct Tokens {
    /// Each lane's messages in a round.
    pub initial: Box<[u32]>,
    /// What is left of this round.
    pub active: Box<[u32]>,
    pub cursor: usize,
    /// Lanes whose active count is not zero.
    holding: LaneSet,
}

impl Tokens {
    pub fn new(lanes: usize) -> Self {
        Self {
            initial: vec![0; lanes].into(),
            active: vec![0; lanes].into(),
            cursor: 0,
            holding: LaneSet::EMPTY,
        }
    }

    /// Starts a round with these counts.
    pub fn set(&mut self, counts: &[u32]) {
        self.initial[..counts.len()].copy_from_slice(counts);
        self.cursor = 0;
        self.refill();
    }

    /// Changes a lane's count without starting a round. `count` is at least 1.
    pub fn adjust(&mut self, lane: usize, count: u32) {
        self.initial[lane] = count;
        self.active[lane] = self.active[lane].min(count);
    }

    fn refill(&mut self) {
        self.active.copy_from_slice(&self.initial);
        self.holding = (0..self.active.len())
            .filter(|&lane| self.active[lane] > 0)
            .collect();
    }

    /// `None` if no usable lane has any tokens.
    #[inline]
    pub fn pick(&mut self, usable: LaneSet) -> Option<usize> {
        if self.holding.shared_with(usable).is_empty() {
            self.refill();
        }
        let lane = self.holding.shared_with(usable).next_from(self.cursor)?;
        self.active[lane] -= 1;
        if self.active[lane] == 0 {
            self.holding.remove(lane);
        }
        self.cursor = if lane + 1 == self.active.len() {
            0
        } else {
            lane + 1
        };
        Some(lane)
    }
}

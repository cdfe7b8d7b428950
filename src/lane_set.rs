//! A set of a connection's lanes.

use crate::limits::MAX_LANES;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct LaneSet(u128);

impl LaneSet {
    pub const EMPTY: Self = Self(0);

    /// Lanes 0 to `count - 1`.
    pub fn all(count: usize) -> Self {
        Self(
            u128::MAX
                .checked_shr((MAX_LANES - count) as u32)
                .unwrap_or(0),
        )
    }

    #[inline]
    fn word(self, lane: usize) -> u64 {
        if lane < 64 {
            self.0 as u64
        } else {
            (self.0 >> 64) as u64
        }
    }

    #[inline]
    pub fn contains(self, lane: usize) -> bool {
        self.word(lane) >> (lane % 64) & 1 != 0
    }

    #[inline]
    pub fn insert(&mut self, lane: usize) {
        self.0 |= 1 << lane;
    }

    #[inline]
    pub fn remove(&mut self, lane: usize) {
        self.0 &= !(1 << lane);
    }

    #[inline]
    pub fn shared_with(self, others: Self) -> Self {
        Self(self.0 & others.0)
    }

    pub fn without(self, others: Self) -> Self {
        Self(self.0 & !others.0)
    }

    pub fn lowest(self, count: usize) -> Self {
        self.iter().take(count).collect()
    }

    #[inline]
    pub fn is_empty(self) -> bool {
        self.0 == 0
    }

    #[inline]
    pub fn len(self) -> usize {
        self.0.count_ones() as usize
    }

    /// The first lane at or after `start`, going round.
    #[inline]
    pub fn next_from(self, start: usize) -> Option<usize> {
        let start = start % MAX_LANES;
        // Shifts of 128 bits are slow, and most connections have few lanes.
        if let Ok(low @ 1..) = u64::try_from(self.0)
            && start < 64
        {
            return Some((start + low.rotate_right(start as u32).trailing_zeros() as usize) % 64);
        }
        let ahead = self.0.rotate_right(start as u32).trailing_zeros() as usize;
        (!self.is_empty()).then_some((start + ahead) % MAX_LANES)
    }

    /// In order from `start`, going round.
    #[inline]
    pub fn iter_from(mut self, start: usize) -> impl Iterator<Item = usize> {
        std::iter::from_fn(move || self.next_from(start).inspect(|&lane| self.remove(lane)))
    }

    #[inline]
    pub fn iter(self) -> impl Iterator<Item = usize> {
        self.iter_from(0)
    }
}

impl FromIterator<usize> for LaneSet {
    fn from_iter<I: IntoIterator<Item = usize>>(lanes: I) -> Self {
        Self(lanes.into_iter().fold(0, |set, lane| set | 1 << lane))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn goes_round_from_any_start() {
        let set = LaneSet::from_iter([1, 5, 127]);
        assert_eq!(set.iter_from(5).collect::<Vec<_>>(), [5, 127, 1]);
        assert_eq!(set.next_from(128), Some(1));
        assert_eq!(
            [5, 6, 64].map(|start| LaneSet::from_iter([1, 5]).next_from(start)),
            [5, 1, 1].map(Some)
        );
        assert_eq!(LaneSet::EMPTY.next_from(3), None);
        assert_eq!(
            [0, 1, 128].map(|count| LaneSet::all(count).len()),
            [0, 1, 128]
        );
    }
}

//! Who sends what to whom in each step of a collective: pure functions of a member's place.
//!
//! Members are numbered from 0 in the order of their ranks, and ranges count elements.

use std::ops::Range;

/// Up to this, a vector travels whole in each of few steps. Beyond it, bandwidth matters more.
const SMALL_BYTES: usize = 8 << 10;
/// A ring has two steps for each member, which pay only if each carries this much.
const RING_SHARE_BYTES: usize = 32 << 10;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Algorithm {
    /// The barrier: in step k, each member signals the one 2^k places on.
    Dissemination,
    /// Partners 2^k places apart exchange and combine whole vectors.
    Doubling,
    /// The same pairs, but each keeps half of what it had, and the results are passed back.
    Halving,
    /// Each share goes round once to be combined, and once more to be copied. It is optimal for any
    /// number of members, but starts each share at a different one.
    Ring,
}

impl Algorithm {
    pub fn for_allreduce(members: usize, bytes: usize, commutes: bool) -> Self {
        if bytes <= SMALL_BYTES {
            Self::Doubling
        } else if commutes && !members.is_power_of_two() && bytes / members >= RING_SHARE_BYTES {
            Self::Ring
        } else {
            Self::Halving
        }
    }
}

/// What becomes of the elements that a step receives.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Merge {
    Replace,
    /// They are the left operand: they stand for lower ranks.
    Before,
    After,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Part {
    pub member: usize,
    pub range: Range<usize>,
}

/// The send and the receive run together, and both end before the merge.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Step {
    pub send: Option<Part>,
    pub receive: Option<(Part, Merge)>,
}

#[derive(Clone, Copy, Debug)]
pub struct Schedule {
    pub algorithm: Algorithm,
    pub members: usize,
    pub me: usize,
    pub elements: usize,
}

impl Schedule {
    /// `None` after the last.
    pub fn step(&self, index: usize) -> Option<Step> {
        match self.algorithm {
            Algorithm::Dissemination => self.dissemination(index),
            Algorithm::Doubling | Algorithm::Halving => self.butterfly(index),
            Algorithm::Ring => self.ring(index),
        }
    }

    pub fn steps(self) -> impl Iterator<Item = Step> {
        (0..).map_while(move |index| self.step(index))
    }

    /// The member `distance` places on, or back if that is negative.
    fn along(&self, distance: isize) -> usize {
        (self.me as isize + distance).rem_euclid(self.members as isize) as usize
    }

    fn dissemination(&self, index: usize) -> Option<Step> {
        let distance = 1 << index;
        (distance < self.members as isize).then(|| Step {
            send: Some(part(self.along(distance), 0..0)),
            receive: Some((part(self.along(-distance), 0..0), Merge::Replace)),
        })
    }

    fn ring(&self, index: usize) -> Option<Step> {
        let share = |back: usize| {
            let owner = self.along(-(back as isize));
            self.elements * owner / self.members..self.elements * (owner + 1) / self.members
        };
        let merge = match index / (self.members - 1).max(1) {
            0 if self.members > 1 => Merge::After,
            1 => Merge::Replace,
            _ => return None,
        };
        Some(Step {
            send: Some(part(self.along(1), share(index))),
            receive: Some((part(self.along(-1), share(index + 1)), merge)),
        })
    }

    /// A power of two of the members take part. To make it so, the first few pair up with their
    /// neighbours, which keeps operands in the order of the ranks.
    fn butterfly(&self, index: usize) -> Option<Step> {
        let levels = self.members.ilog2() as usize;
        let pairs = self.members - (1 << levels);
        let rounds = match self.algorithm {
            Algorithm::Halving => 2 * levels,
            _ => levels,
        };
        if self.me >= 2 * pairs {
            return (index < rounds).then(|| self.round(index, self.me - pairs, levels, pairs));
        }
        let whole = part(self.me ^ 1, 0..self.elements);
        let (send, receive) = match (self.me % 2, index) {
            (1, 0) => (Some(whole), None),
            (1, 1) => (None, Some((whole, Merge::Replace))),
            (0, 0) => (None, Some((whole, Merge::After))),
            (0, _) if index <= rounds => {
                return Some(self.round(index - 1, self.me / 2, levels, pairs));
            }
            (0, _) if index == rounds + 1 => (Some(whole), None),
            _ => return None,
        };
        Some(Step { send, receive })
    }

    /// `position` numbers this member among those that take part.
    fn round(&self, round: usize, position: usize, levels: usize, pairs: usize) -> Step {
        let level = round.min(2 * levels - 1 - round);
        let other = position ^ (1 << level);
        let partner = other + other.min(pairs);
        let (ours, theirs) = match self.algorithm {
            Algorithm::Halving => (self.kept(position, level), self.kept(other, level)),
            _ => (0..self.elements, 0..self.elements),
        };
        let (sent, received, merge) = match (round < levels, other < position) {
            (true, true) => (theirs, ours, Merge::Before),
            (true, false) => (theirs, ours, Merge::After),
            (false, _) => (ours, theirs, Merge::Replace),
        };
        Step {
            send: Some(part(partner, sent)),
            receive: Some((part(partner, received), merge)),
        }
    }

    /// What `position` is left with after halving at every level up to `last`.
    fn kept(&self, position: usize, last: usize) -> Range<usize> {
        (0..=last).fold(0..self.elements, |range, level| {
            let middle = range.start + range.len() / 2;
            match position >> level & 1 {
                0 => range.start..middle,
                _ => middle..range.end,
            }
        })
    }
}

fn part(member: usize, range: Range<usize>) -> Part {
    Part { member, range }
}

/// Every member that may ever wait for `me`. The ring's pairs are among the barrier's, and
/// halving's are doubling's.
pub fn neighbours(members: usize, me: usize) -> Vec<usize> {
    let schedules = [Algorithm::Dissemination, Algorithm::Doubling].map(|algorithm| Schedule {
        algorithm,
        members,
        me,
        elements: 0,
    });
    let steps = schedules.into_iter().flat_map(Schedule::steps);
    let parts = steps.flat_map(|step| [step.send, step.receive.map(|(part, _)| part)]);
    let mut neighbours: Vec<_> = parts.flatten().map(|part| part.member).collect();
    neighbours.sort_unstable();
    neighbours.dedup();
    neighbours
}

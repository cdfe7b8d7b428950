//! What a policy decides about a message.

use super::cut::{self, Cut};
use crate::lane_set::LaneSet;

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
    #[inline]
    pub(super) fn apply(
        self,
        size: u32,
        usable: LaneSet,
        weight: impl Fn(usize) -> f64,
        cuts: &mut Vec<Cut>,
    ) {
        match self {
            Self::Lane(lane) => cuts.push(Cut {
                lane: lane.into(),
                length: size,
            }),
            Self::Equal { first } => cut::equal(size, usable, first.into(), cuts),
            Self::Weighted | Self::Undecided => cut::weighted(size, usable, weight, cuts),
        }
    }
}

/// What the scheduler is to be told of a piece.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Timing {
    #[default]
    None,
    /// Only its bytes, since a later piece's time will cover it.
    Counted,
    /// When it is queued and when it is delivered.
    Metered,
    /// The same, and the time between them is a sample for `cast`.
    RoundTrip,
}

/// Takes the usable lanes in turn.
#[derive(Clone, Copy, Debug, Default)]
pub struct Rotation(pub usize);

impl Rotation {
    #[inline]
    pub fn next(&mut self, usable: LaneSet) -> u8 {
        let lane = usable.next_from(self.0).unwrap_or(0);
        self.0 = lane + 1;
        lane as u8
    }
}

//! Cuts a message into consecutive pieces. None is empty unless the message is.

use crate::lane_set::LaneSet;
use crate::limits::CUT_ALIGNMENT;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Cut {
    pub lane: usize,
    pub length: u32,
}

pub fn equal(size: u32, lanes: LaneSet, first: usize, into: &mut Vec<Cut>) {
    let share = size
        .div_ceil(lanes.len() as u32)
        .next_multiple_of(CUT_ALIGNMENT);
    let mut left = size;
    for lane in lanes.iter_from(first) {
        let length = share.min(left);
        into.push(Cut { lane, length });
        left -= length;
        if left == 0 {
            break;
        }
    }
}

/// The last lane that has any weight takes what rounding leaves.
pub fn weighted(size: u32, lanes: LaneSet, weight: impl Fn(usize) -> f64, into: &mut Vec<Cut>) {
    let weighty: LaneSet = lanes.iter().filter(|&lane| weight(lane) > 0.0).collect();
    if weighty.is_empty() {
        return equal(size, lanes, 0, into);
    }
    let total: f64 = weighty.iter().map(&weight).sum();
    let mut left = size;
    for (lane, later) in weighty.iter().zip((0..weighty.len() as u32).rev()) {
        let share = (f64::from(size) * weight(lane) / total) as u32;
        // Each lane gets a line at least: without a piece it would give no sample, and could
        // never win its weight back.
        let spare = left.saturating_sub(later * CUT_ALIGNMENT);
        let share = (share.min(spare) / CUT_ALIGNMENT).max(1) * CUT_ALIGNMENT;
        let length = if later == 0 { left } else { share.min(left) };
        into.push(Cut { lane, length });
        left -= length;
        if left == 0 {
            break;
        }
    }
}

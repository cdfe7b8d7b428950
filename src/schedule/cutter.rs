//! How `adaptive` shares a message out among lanes, and cuts each share into pieces.

use super::cut::Cut;
use super::forecast::{Forecast, float};
use super::meter::{Load, Meter};
use crate::clock::{MICROSECOND, Nanos};
use crate::limits::CUT_ALIGNMENT;

/// The longest that a piece should take. Each is a sign of life, and even a lane that slows to a
/// fortieth gives one before it is suspected.
pub const PIECE_TIME: Nanos = 500 * MICROSECOND;

/// On a long path pieces are longer, so that no more than this many fill a round trip.
const PIECES_PER_TURNAROUND: Nanos = 32;

/// The share of a connection's time that may go on trying slow lanes again, and as much on
/// sending messages whole.
pub const OVERHEAD: f64 = 1.0 / 32.0;

pub struct Cutter<'a> {
    pub cuts: &'a mut Vec<Cut>,
    /// The bytes after the last piece.
    pub left: u32,
    /// The smallest piece that is worth cutting.
    pub least: u32,
    pub horizon: Nanos,
    /// Otherwise it goes whole, whatever the lanes hold.
    pub may_wait: bool,
    /// One piece goes even to a full lane. On TCP what fills it may be acknowledged only when that
    /// piece asks.
    pub must_start: bool,
}

impl Cutter<'_> {
    /// Gives each lane what it would finish by the time that the others do.
    pub fn share_out(&mut self, lanes: &mut [Forecast], meters: &mut [Meter], load: &Load) {
        let (left, least, best) = (self.left, self.least, earliest(lanes, self.left));
        // A message that is not to be cut may have been copied, and must stay whole.
        let least_share = if self.may_wait { least } else { u32::MAX };
        let (level, sharing) = level(lanes, best.lane, left, least_share);
        let (sharers, left_out) = lanes.split_at(sharing);

        let has_expired = |lane: &&Forecast| {
            let meter = &meters[lane.lane];
            let unused = float(load.busy - meter.used_at);
            meter.queued_pieces == 0
                && OVERHEAD * unused * lane.rate > f64::from(least) * left_out.len() as f64
        };
        if let Some(lane) = left_out.iter().find(has_expired) {
            meters[lane.lane].rate.expire();
            let share = if left / 2 < least { left } else { least };
            self.give(lane, &meters[lane.lane], share);
        }

        let mut unshared = self.left;
        for lane in sharers.iter().filter(|lane| lane.lane != best.lane) {
            let share = (lane.capacity(level) as u32 / CUT_ALIGNMENT * CUT_ALIGNMENT).min(unshared);
            self.give(lane, &meters[lane.lane], share);
            unshared -= share;
        }
        self.give(&best, &meters[best.lane], unshared);
    }

    /// What the lane has no room for stays `left`.
    #[inline]
    pub fn give(&mut self, lane: &Forecast, meter: &Meter, mut share: u32) {
        let least = f64::from(self.least);
        let piece_time = PIECE_TIME.max(meter.turnaround / PIECES_PER_TURNAROUND);
        // A lane is given little until it has shown its rate.
        let (longest, window) = match meter.rate.get() {
            Some(_) => (
                least.max(meter.certainty() * lane.rate * float(piece_time)),
                lane.rate * float(self.horizon + 2 * meter.turnaround),
            ),
            None => (least, 2.0 * least),
        };
        let each = match f64::from(share) > longest {
            true => share
                .div_ceil(share.div_ceil(longest as u32).min(share / self.least))
                .next_multiple_of(CUT_ALIGNMENT),
            false => share,
        };
        let mut held = meter.queued_bytes;
        while share > 0 && (!self.may_wait || self.must_start || held == 0 || float(held) < window)
        {
            let mut length = each.min(share);
            if length < self.left {
                length -= length % CUT_ALIGNMENT;
            }
            if length == 0 {
                return;
            }
            self.cuts.push(Cut {
                lane: lane.lane,
                length,
            });
            (share, self.left) = (share - length, self.left - length);
            (held, self.must_start) = (held + u64::from(length), false);
        }
    }
}

/// The lane that would finish these bytes first.
#[inline]
fn earliest(lanes: &[Forecast], bytes: u32) -> Forecast {
    let timed = lanes.iter().map(|lane| (lane.finish(bytes), lane));
    let earliest = timed.reduce(|a, b| if b.0 < a.0 { b } else { a });
    *earliest.expect("some lane is usable").1
}

/// When the lanes would finish `bytes` together, and how many take part. Those whose share would be
/// under `least` are moved to the end, but never `best`.
fn level(lanes: &mut [Forecast], best: usize, bytes: u32, least: u32) -> (f64, usize) {
    let sums = lanes.iter().map(|lane| (lane.ready * lane.rate, lane.rate));
    let (mut work, mut rate) = sums.fold((f64::from(bytes), 0.0), |a, b| (a.0 + b.0, a.1 + b.1));
    let mut sharing = lanes.len();
    loop {
        let level = work / rate;
        let others = lanes[..sharing]
            .iter()
            .enumerate()
            .filter(|(_, lane)| lane.lane != best);
        let shares = others.map(|(index, lane)| (index, lane.capacity(level)));
        let smallest = shares.reduce(|a, b| if b.1 < a.1 { b } else { a });
        let Some((index, _)) = smallest.filter(|&(_, share)| share < f64::from(least)) else {
            return (level, sharing);
        };
        work -= lanes[index].ready * lanes[index].rate;
        rate -= lanes[index].rate;
        sharing -= 1;
        lanes.swap(index, sharing);
    }
}

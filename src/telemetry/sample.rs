//! A copy of a half's counters, as it leaves them for the telemetry thread.

use std::sync::Mutex;
use std::sync::atomic::AtomicBool;

use arrayvec::ArrayString;

use super::live::{Awaited, Direction, Ends};
use super::{LaneStats, RoundTrips};
use crate::clock::Nanos;
use crate::error::Error;

/// The pieces that have been samples of a lane's speed, since it was last replaced.
#[derive(Clone, Copy, Debug, Default)]
pub struct Work {
    pub pieces: u64,
    pub bytes: u64,
    pub busy: Nanos,
}

/// What only a sender knows of a lane.
#[derive(Clone, Debug, Default)]
pub struct SenderSample {
    pub round_trips: RoundTrips,
    pub work: Work,
    pub flow: ArrayString<256>,
    /// Why it last failed.
    pub evidence: ArrayString<192>,
}

#[derive(Clone, Debug, Default)]
pub struct LaneSample {
    pub stats: LaneStats,
    /// When it last came up or went down.
    pub changed_at: Nanos,
    pub fenced_at: Nanos,
    pub sender: Option<Box<SenderSample>>,
}

#[derive(Clone, Debug)]
pub struct Sample {
    /// 0 before the first copy.
    pub at: Nanos,
    pub lanes: Vec<LaneSample>,
    pub ended: bool,
    pub failure: Option<Error>,
    /// With its age.
    pub wait: Option<(Awaited, Nanos)>,
}

/// What a gauge shares with the telemetry thread.
pub struct Readout {
    pub ends: Ends,
    pub peer_rank: Option<u32>,
    /// Each lane's port or interface.
    pub ports: Vec<String>,
    pub first_lanes: usize,
    pub since: Nanos,
    pub sample: Mutex<Sample>,
    /// The half is gone, so the sample is the last.
    pub dropped: AtomicBool,
}

impl Readout {
    /// The lanes after `built` are spare.
    pub fn new(ends: Ends, ports: Vec<String>, built: usize, now: Nanos) -> Self {
        let lane = LaneSample::new(ends.direction == Direction::Send, now);
        Self {
            sample: Mutex::new(Sample {
                at: 0,
                lanes: vec![lane; built],
                ended: false,
                failure: None,
                wait: None,
            }),
            first_lanes: built,
            ends,
            peer_rank: None,
            ports,
            since: now,
            dropped: AtomicBool::new(false),
        }
    }
}

impl Sample {
    /// Makes room for spare lanes that are being built, which is the one time that it allocates.
    pub fn grow(&mut self, lanes: usize, now: Nanos) {
        let sends = self.lanes[0].sender.is_some();
        self.lanes
            .resize_with(lanes, || LaneSample::new(sends, now));
    }
}

impl LaneSample {
    fn new(sends: bool, now: Nanos) -> Self {
        Self {
            changed_at: now,
            sender: sends.then(Box::default),
            ..Self::default()
        }
    }

    /// Returns whether the lane has been fenced since the last time.
    pub fn set_stats(&mut self, stats: LaneStats, now: Nanos) -> bool {
        let before = std::mem::replace(&mut self.stats, stats);
        if (before.up, before.spare, before.mute) != (stats.up, stats.spare, stats.mute) {
            self.changed_at = now;
        }
        if before.fences != stats.fences {
            self.fenced_at = now;
        }
        before.fences != stats.fences
    }
}

/// Copies as much as fits.
pub fn set_text<const N: usize>(to: &mut ArrayString<N>, text: &str) {
    to.clear();
    to.push_str(&text[..text.floor_char_boundary(N)]);
}

//! Where a half leaves a copy of its counters for the telemetry thread.
//!
//! Filling it allocates nothing and waits for nothing, because it may be done in a host's call.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, Mutex};

use arrayvec::ArrayString;

use super::live::{Direction, Ends};
use super::publisher::Publisher;
use super::{LaneStats, RoundTrips};
use crate::clock::{MILLISECOND, Nanos};
use crate::error::Error;
use crate::settings::Settings;

/// Between copies while nothing happens to the lanes.
const PACE: Nanos = 250 * MILLISECOND;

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
}

/// What a gauge shares with the telemetry thread.
pub struct Readout {
    pub ends: Ends,
    /// Each lane's port or interface.
    pub ports: Vec<String>,
    pub first_lanes: usize,
    pub since: Nanos,
    pub sample: Mutex<Sample>,
    /// The half is gone, so the sample is the last.
    pub dropped: AtomicBool,
}

pub struct Gauge {
    readout: Arc<Readout>,
    publisher: Arc<Publisher>,
    due: AtomicU64,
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
            }),
            first_lanes: built,
            ends,
            ports,
            since: now,
            dropped: AtomicBool::new(false),
        }
    }
}

impl Gauge {
    /// `None` if telemetry is off, or cannot take another connection.
    pub fn new(settings: &Settings, ends: Ends, ports: Vec<String>, built: usize) -> Option<Self> {
        let publisher = Publisher::of(settings)?;
        let readout = Arc::new(Readout::new(ends, ports, built, crate::clock::now()));
        publisher.admit(readout.clone()).then(|| Self {
            readout,
            publisher,
            due: AtomicU64::new(0),
        })
    }

    #[inline]
    pub fn is_due(&self, now: Nanos) -> bool {
        now >= self.due.load(Ordering::Relaxed)
    }

    /// `fill` returns whether there is a fault to tell of. If the telemetry thread is reading,
    /// the copy is left to the next upkeep.
    pub fn update(&self, now: Nanos, fill: impl FnOnce(&mut Sample) -> bool) {
        let Ok(mut sample) = self.readout.sample.try_lock() else {
            return self.due.store(0, Ordering::Relaxed);
        };
        sample.at = now;
        let has_news = fill(&mut sample);
        drop(sample);
        self.due.store(now + PACE, Ordering::Relaxed);
        if has_news {
            self.publisher.hurry();
        }
    }
}

impl Drop for Gauge {
    fn drop(&mut self) {
        self.readout.dropped.store(true, Ordering::Release);
        self.publisher.on_dropped();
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
        if before.up != stats.up {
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

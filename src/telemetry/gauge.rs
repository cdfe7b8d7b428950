//! Where a half leaves a copy of its counters for the telemetry thread.
//!
//! Filling it allocates nothing and waits for nothing, because it may be done in a host's call.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use super::live::Ends;
use super::publisher::Publisher;
use super::sample::{Readout, Sample};
use crate::clock::{MILLISECOND, Nanos};
use crate::settings::Settings;

/// Between copies while nothing happens to the lanes.
const PACE: Nanos = 250 * MILLISECOND;

pub struct Gauge {
    readout: Arc<Readout>,
    publisher: Arc<Publisher>,
    due: AtomicU64,
}

impl Gauge {
    /// `None` if telemetry is off, or cannot take another connection.
    pub fn new(
        settings: &Settings,
        (ends, peer_rank): (Ends, Option<u32>),
        ports: Vec<String>,
        built: usize,
    ) -> Option<Self> {
        let publisher = Publisher::of(settings)?;
        let readout = Arc::new(Readout {
            peer_rank,
            ..Readout::new(ends, ports, built, crate::clock::now())
        });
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
    /// the copy is left to the next tick.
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

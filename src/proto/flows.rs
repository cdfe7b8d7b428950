//! What all connections between two NICs have learned of the paths there. These are hints: they
//! expire, and each lane still passes its own probe. So they need no lock and no ordering.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};

use super::crowd::Crowd;
use crate::clock::{MICROSECOND, Nanos, SECOND};
use crate::limits::LONGEST_PAUSE;

/// The flow labels that are remembered.
const LABELS: usize = 64;
const LABEL_BITS: u32 = 20;

/// The scouts that may be out at once with a fresh label. What one finds serves all.
const BLIND_SCOUTS: usize = 16;

/// How long fresh lanes keep to small packets after a full one was last lost.
const NARROW: Nanos = 600 * SECOND;

#[derive(Debug)]
pub struct Flows {
    pub crowd: Crowd,
    /// Whether a lane can take another's path by taking its label.
    has_labels: bool,
    /// Each scout with a fresh label holds it.
    blind: Arc<()>,
    /// Each has a label, and above it the microsecond after which that last got through.
    heard: [AtomicU64; LABELS],
    turn: AtomicUsize,
    /// When a lane was last fenced for a fault.
    fault_at: AtomicU64,
    /// When the first and the last full-sized probe were lost on flows that took small ones, since
    /// one last arrived. 0 if none was.
    full_lost: [AtomicU64; 2],
    has_told_of_mtu: AtomicBool,
}

impl Flows {
    pub fn new(has_labels: bool) -> Arc<Self> {
        Arc::new(Self {
            crowd: Crowd::default(),
            has_labels,
            blind: Arc::default(),
            heard: [const { AtomicU64::new(0) }; LABELS],
            turn: AtomicUsize::new(0),
            fault_at: AtomicU64::new(0),
            full_lost: Default::default(),
            has_told_of_mtu: AtomicBool::new(false),
        })
    }

    /// What a scout with a fresh label holds while it is out. `None` if it had better wait for others.
    pub fn blind_pass(&self) -> Option<Arc<()>> {
        let has_room = !self.has_labels || Arc::strong_count(&self.blind) <= BLIND_SCOUTS;
        has_room.then(|| self.blind.clone())
    }

    fn slot(&self, label: u32) -> &AtomicU64 {
        &self.heard[label as usize % LABELS]
    }

    /// Something with this label was acknowledged after `time`. 0 is no label.
    pub fn on_heard(&self, label: u32, time: Nanos) {
        if label != 0 {
            (self.slot(label)).store(stamp(time) | u64::from(label), Relaxed);
        }
    }

    pub fn on_fault(&self, label: u32, now: Nanos) {
        let forget = |entry| (label_of(entry) == label).then_some(0);
        let _ = self.slot(label).fetch_update(Relaxed, Relaxed, forget);
        self.fault_at.fetch_max(now, Relaxed);
    }

    pub fn fault_at(&self) -> Nanos {
        self.fault_at.load(Relaxed)
    }

    /// A label that has got through since then. They take turns, since one label is one path.
    pub fn working_since(&self, time: Nanos) -> Option<u32> {
        let is_recent = |&entry: &u64| entry != 0 && entry.wrapping_sub(stamp(time)) as i64 >= 0;
        let entries = self.heard.iter().map(|entry| entry.load(Relaxed));
        let recent = entries.filter(is_recent);
        let turn = self.turn.fetch_add(1, Relaxed);
        let nth = turn.checked_rem(recent.clone().count())?;
        recent.clone().nth(nth).map(label_of)
    }

    pub fn on_full_probe_lost(&self, now: Nanos) {
        let [first, last] = &self.full_lost;
        if now >= last.swap(now, Relaxed) + NARROW || first.load(Relaxed) == 0 {
            first.store(now, Relaxed);
        }
    }

    pub fn on_full_probe_passed(&self) {
        self.full_lost[0].store(0, Relaxed);
    }

    /// Whether only small packets get through, and have for longer than a pause explains.
    pub fn is_narrow(&self, now: Nanos) -> bool {
        let [first, last] = self.full_lost.each_ref().map(|time| time.load(Relaxed));
        first != 0 && last > first + LONGEST_PAUSE && now < last + NARROW
    }

    /// `true` once.
    pub fn should_tell_of_mtu(&self) -> bool {
        !self.has_told_of_mtu.swap(true, Relaxed)
    }
}

/// It wraps every 203 days.
fn stamp(time: Nanos) -> u64 {
    (time / MICROSECOND) << LABEL_BITS
}

fn label_of(entry: u64) -> u32 {
    (entry % (1 << LABEL_BITS)) as u32
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn labels_that_have_worked_since_take_turns_until_they_die() {
        // Across the wrap of the stamps.
        let (flows, start) = (Flows::new(true), (MICROSECOND << 44) - SECOND);
        for (label, seconds) in [(7, 0), (8, 1), (9, 2), (0, 2)] {
            flows.on_heard(label, start + seconds * SECOND);
        }
        let picks = || [(); 4].map(|()| flows.working_since(start + SECOND / 2).unwrap_or(0));
        assert_eq!(picks(), [8, 9, 8, 9]);
        flows.on_fault(8, 1);
        flows.on_fault(9 + LABELS as u32, 2);
        assert_eq!(picks(), [9; 4]);
        assert_eq!(flows.working_since(start + 3 * SECOND), None);
    }

    #[test]
    fn packets_shrink_only_after_losses_that_outlast_a_pause_and_not_for_ever() {
        let flows = Flows::new(true);
        let after_loss = |time| {
            flows.on_full_probe_lost(time);
            flows.is_narrow(time)
        };
        let times = [SECOND, SECOND + LONGEST_PAUSE, 2 * SECOND];
        assert_eq!(times.map(after_loss), [false, false, true]);
        assert!(!after_loss(2 * SECOND + NARROW) && after_loss(3 * SECOND + NARROW));
        flows.on_full_probe_passed();
        assert!(!after_loss(4 * SECOND + NARROW));
    }
}

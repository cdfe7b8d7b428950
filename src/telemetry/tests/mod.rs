//! Telemetry, from made-up samples to the files that a reader finds.

mod counting;
mod files;
mod manual;

use std::sync::Arc;
use std::sync::atomic::Ordering;

use super::ledger::Ledger;
use super::live::{Direction, Ends, Origin, Snapshot};
use super::sample::{Readout, Sample};
use crate::clock::SECOND;

fn ledger() -> Ledger {
    Ledger::new(Origin {
        job: "4711".into(),
        rank: Some(3),
        host: crate::machine::host_name(),
        ..Origin::default()
    })
}

fn ends(peer: &str) -> Ends {
    Ends::new(Direction::Send, "mlx5_0", peer, "mlx5_1")
}

/// A send half whose clock and counters the test moves.
struct Half(Arc<Readout>);

impl Half {
    fn open(ledger: &mut Ledger, peer: &str, lanes: usize) -> Self {
        let half = Self(Arc::new(Readout::new(
            ends(peer),
            vec!["mlx5_0".into(); lanes],
            lanes,
            0,
        )));
        half.change(|sample| {
            sample
                .lanes
                .iter_mut()
                .for_each(|lane| lane.stats.up = true)
        });
        ledger.admit(half.0.clone());
        half
    }

    fn change(&self, change: impl FnOnce(&mut Sample)) {
        let sample = &mut self.0.sample.lock().unwrap();
        // No two samples are of one moment.
        sample.at += 1;
        change(sample);
    }

    /// A second in which each lane is busy with pieces of 1 MB, and delivers so many.
    fn carry(&self, megabytes: &[u64]) {
        self.change(|sample| {
            sample.at = (sample.at / SECOND + 1) * SECOND;
            let lanes = sample.lanes.iter_mut().zip(megabytes);
            for (lane, &pieces) in lanes.filter(|(_, pieces)| **pieces > 0) {
                let sender = lane.sender.as_mut().unwrap();
                (0..pieces).for_each(|_| sender.round_trips.record(SECOND / pieces));
                lane.stats.pieces += pieces;
                lane.stats.bytes += pieces * 1_000_000;
                (sender.work.pieces, sender.work.bytes) = (lane.stats.pieces, lane.stats.bytes);
                sender.work.busy += SECOND;
            }
        });
    }

    fn fence(&self, lane: usize) {
        self.change(|sample| {
            let lane = &mut sample.lanes[lane];
            let mut stats = lane.stats;
            stats.up = false;
            stats.fences += 1;
            stats.resent_bytes += 4096;
            lane.set_stats(stats, sample.at);
            super::set_text(&mut lane.sender.as_mut().unwrap().evidence, "silence");
        });
    }
}

impl Drop for Half {
    fn drop(&mut self) {
        self.0.dropped.store(true, Ordering::Release);
    }
}

fn kinds(snapshot: &Snapshot) -> Vec<&str> {
    snapshot.events.iter().map(|event| &*event.kind).collect()
}

#[test]
fn spare_lanes_are_shown_only_once_they_are_built() {
    let mut ledger = ledger();
    let half = Half(Arc::new(Readout::new(
        ends("node2"),
        vec!["eth0".into(); 16],
        4,
        0,
    )));
    ledger.admit(half.0.clone());
    for built in [4, 8] {
        half.change(|sample| sample.grow(built, sample.at));
        half.carry(&[10; 8]);
        let snapshot = ledger.update(false);
        assert_eq!(snapshot.connections[0].lanes.len(), built);
        let bytes = snapshot.links[0]
            .lanes
            .iter()
            .map(|lane| lane.counters.bytes);
        assert_eq!(bytes.filter(|&bytes| bytes > 0).count(), built);
        assert_eq!(snapshot.links[0].lanes.len(), built);
    }
}

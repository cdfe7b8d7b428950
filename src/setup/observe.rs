//! Shows telemetry what a half has carried.

use super::backstage::Facts;
use super::device::Device;
use super::wire::Introduction;
use crate::clock::{self, Nanos};
use crate::connection::{Half, Output};
use crate::telemetry::live::{Direction, Ends};
use crate::telemetry::{Gauge, Sample, Work, set_text};

impl Device {
    /// `lane_members` has each lane's member of this device. Those after `built` are spare.
    pub fn gauge(
        &self,
        direction: Direction,
        peer: &Introduction,
        lane_members: &[usize],
        built: usize,
    ) -> Option<Gauge> {
        let name = peer.name();
        let (peer, peer_device) = name.split_once('/').unwrap_or((&name, ""));
        let ends = Ends::new(direction, &self.properties.name, peer, peer_device);
        let ports = self.ports();
        let port = |&member: &usize| match ports.get(member) {
            Some(port) => port.properties.name.clone(),
            None => self.members[member].interface.name.clone(),
        };
        let ports = lane_members.iter().map(port).collect();
        Gauge::new(&self.process.settings, ends, ports, built)
    }
}

impl Facts {
    /// Ends each upkeep. It has the turn and may be on the host's thread, so it does no I/O.
    pub fn observe(&self, half: &mut impl Half) {
        let Some(gauge) = &self.gauge else {
            return;
        };
        let common = half.common();
        // Every step of a fence or a replacement has something to say or to build.
        let is_step = |output: &Output<_>| matches!(output, Output::Note(_) | Output::Build(_));
        let is_changing = common.outputs.iter().any(is_step) || common.check().is_err();
        let now = clock::now();
        if is_changing || gauge.is_due(now) {
            gauge.update(now, |sample| copy(half, sample, now));
        }
    }
}

/// Returns whether there is a fault to tell of.
#[cold]
fn copy(half: &mut impl Half, sample: &mut Sample, now: Nanos) -> bool {
    let mut has_news = false;
    sample.grow(half.common().lane_count(), now);
    for (lane, to) in sample.lanes.iter_mut().enumerate() {
        let stats = half.lane_stats(lane);
        let was_fenced = to.set_stats(stats, now);
        let (Some(to), Some(round_trips)) = (&mut to.sender, half.round_trips(lane)) else {
            continue;
        };
        has_news |= was_fenced;
        to.round_trips.clone_from(round_trips);
        let [flow, evidence] = half.lane_words(lane);
        set_text(&mut to.flow, flow);
        if !evidence.is_empty() {
            set_text(&mut to.evidence, evidence);
        }
        if let Some(totals) = half.scheduler().map(|scheduler| scheduler.totals(lane)) {
            to.work = Work {
                pieces: totals.pieces,
                bytes: totals.bytes,
                busy: totals.busy,
            };
        }
    }
    let common = half.common();
    has_news |= sample.failure.is_none() && common.failure().is_some();
    sample.ended = common.check().is_err();
    sample.failure = common.failure().cloned();
    has_news
}

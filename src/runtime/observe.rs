//! Shows telemetry what a half has carried.

use crate::clock::Nanos;
use crate::proto::{Half, Output};
use crate::telemetry::{Gauge, Sample, Work, set_text};

/// Ends each tick. It may be on the host's thread, so it waits for nothing.
pub fn observe(gauge: &Gauge, half: &mut impl Half, now: Nanos) {
    let common = half.common();
    // Every step of a fence or a replacement has an output.
    let is_step = |output: &Output<_>| !matches!(output, Output::Weights(_));
    if common.outputs.iter().any(is_step) || common.check().is_err() || gauge.is_due(now) {
        gauge.update(now, |sample| copy(half, sample, now));
    }
}

/// Returns whether there is a fault to tell of.
#[cold]
fn copy(half: &mut impl Half, sample: &mut Sample, now: Nanos) -> bool {
    let mut has_news = false;
    sample.grow(half.common().table.listed(), now);
    for (lane, to) in sample.lanes.iter_mut().enumerate() {
        let stats = half.lane_stats(lane);
        let was_fenced = to.set_stats(stats, now);
        let (Some(to), Some(round_trips)) = (&mut to.sender, half.round_trips(lane)) else {
            continue;
        };
        has_news |= was_fenced;
        to.round_trips.clone_from(round_trips);
        let state = &half.common().table[lane];
        set_text(&mut to.flow, &state.ends.words);
        if !state.evidence.is_empty() {
            set_text(&mut to.evidence, &state.evidence);
        }
        if let Some(totals) = half.scheduler().map(|scheduler| scheduler.totals(lane)) {
            to.work = Work {
                pieces: totals.pieces,
                bytes: totals.bytes,
                busy: totals.busy,
            };
        }
    }
    // What it waited for at the end is kept.
    if !sample.ended {
        sample.wait = half.posture().awaited();
    }
    let common = half.common();
    has_news |= sample.failure.is_none() && common.failure().is_some();
    sample.ended = common.check().is_err();
    sample.failure = common.failure().cloned();
    has_news
}

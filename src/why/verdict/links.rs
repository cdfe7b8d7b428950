//! Findings about links and NICs.

use std::collections::BTreeSet;

use super::{Cause, Finding, seconds};
use crate::why::WINDOW;
use crate::why::clues::{BusyLink, Clues, End, Fault, Harm, quantile};

/// A saturated link is slow if the job's good ones are this many times as fast.
const SLOW_LINK: f64 = 8.0;

/// From here on it is sure, and the link may mostly rest. Hosts that lack cores have explained eleven times.
const PLAINLY_SLOW: f64 = 32.0;

impl Finding {
    fn of_nic(cause: Cause, end: &End, news: &str) -> Self {
        Self {
            device: Some(end.device.clone()),
            ..Self::new(cause, &end.who, format!("{} {news}", name(end)))
        }
    }

    fn of_link(cause: Cause, [near, far]: &[End; 2], news: &str) -> Self {
        let summary = format!("The link from {} to {} {news}", name(near), name(far));
        Self {
            device: Some(near.device.clone()),
            peer: Some(far.who.clone()),
            ..Self::new(cause, &near.who, summary)
        }
    }
}

fn name(end: &End) -> String {
    format!("{} of {}", end.device, end.who)
}

/// The NIC that is in most of these links, if that is with several others.
fn common_end<'a>(links: &[&'a [End; 2]]) -> Option<&'a End> {
    let partners = |end: &End| {
        let with_it = links
            .iter()
            .filter(|it| it.iter().any(|it| it.nic() == end.nic()));
        BTreeSet::from_iter(with_it.flat_map(|it| it.iter().map(End::nic))).len() - 1
    };
    let best = links
        .iter()
        .copied()
        .flatten()
        .max_by_key(|it| partners(it));
    best.filter(|it| partners(it) >= 2)
}

pub fn about_faults(clues: &Clues, harm: Harm) -> Vec<Finding> {
    let mut faults = Vec::from_iter(clues.faults.iter().filter(|it| it.harm == harm));
    let mut findings = Vec::new();
    while let Some(&Fault {
        ends,
        is_pinned,
        lasted,
        ..
    }) = faults.first().as_ref()
    {
        let effect = match harm {
            Harm::Blocked => format!(
                "has passed nothing for {}, and the job is blocked",
                seconds(*lasted)
            ),
            Harm::OnStandby => "has failed, and standby NICs carry its traffic".into(),
            Harm::LacksLane => "has lost a lane, and the others carry its traffic".into(),
        };
        let links = Vec::from_iter(faults.iter().map(|it| &it.ends));
        let shared = common_end(&links).filter(|_| harm != Harm::LacksLane);
        match shared.or(is_pinned.then_some(&ends[0])) {
            Some(end) => {
                let news = format!("{effect}. Check its cable, transceiver and switch port.");
                // A port that suddenly slows has its peers try standbys too.
                let rival = (harm == Harm::OnStandby && !is_pinned)
                    .then_some("the same port, working but very slow");
                findings.push(Finding::of_nic(Cause::DeadNic, end, &news).unless(rival));
                faults.retain(|it| it.ends.iter().all(|it| it.nic() != end.nic()));
            }
            None => {
                let news = format!("{effect}. Check both ports, and the switches between.");
                // Standbys get round a dead link and a silent NIC alike.
                let rival =
                    (harm == Harm::OnStandby).then_some("either NIC, if it has no other peer");
                findings.push(Finding::of_link(Cause::DeadLink, ends, &news).unless(rival));
                faults.remove(0);
            }
        }
    }
    findings
}

pub fn about_slow_links(clues: &Clues) -> Vec<Finding> {
    let good = quantile(&clues.speeds, 0.9).map_or(0.0, |bucket| (f64::from(bucket) / 2.0).exp2());
    // Senders cannot see that they share their receiver's port.
    let limit = |factor: f64| good / factor.max(2.0 * f64::from(clues.funnel));
    let effect = |speed: f64| {
        format!(
            "carries {speed:.1} MB/s where others carry {:.0}, and is busy for much of the time",
            good / 1e6
        )
    };
    let is_under =
        |link: &BusyLink, factor| link.speed.is_some_and(|it| it as f64 <= limit(factor));
    let plain = slowest(clues, |it| is_under(it, PLAINLY_SLOW), effect);
    let likely = slowest(
        clues,
        |it| it.is_saturated && is_under(it, SLOW_LINK),
        effect,
    );
    Vec::from_iter(plain.or(likely.map(|it| it.unless(["a host that lacks cores"]))))
}

/// A link that suddenly slows is left with pieces that take seconds, though it answers probes.
pub fn about_stuck_links(clues: &Clues) -> Vec<Finding> {
    let time = seconds(WINDOW / 2);
    let effect = |_| format!("has delivered none of its data for {time} or more");
    let finding = slowest(clues, |it| it.speed.is_none(), effect);
    Vec::from_iter(finding.map(|it| it.unless(["a dead link"])))
}

/// Of the busy links that count: the NIC that they have in common, or else the slowest. `effect`
/// gets that one's MB/s.
pub fn slowest(
    clues: &Clues,
    counts: impl Fn(&BusyLink) -> bool,
    effect: impl Fn(f64) -> String,
) -> Option<Finding> {
    let links = Vec::from_iter(clues.busy_links.iter().filter(|it| counts(it)));
    let news = format!(
        "{}. Check the link's speed, its error and pause counters, and what else uses it.",
        effect(links.first()?.speed.unwrap_or(0) as f64 / 1e6)
    );
    let ends = Vec::from_iter(links.iter().map(|it| &it.ends));
    Some(match common_end(&ends) {
        Some(end) => Finding::of_nic(Cause::SlowLink, end, &news),
        None => Finding::of_link(Cause::SlowLink, ends[0], &news),
    })
}

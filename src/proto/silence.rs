//! Tells a dead lane from a slow one, long before its transport gives up on it.

use super::crowd::{Crowd, LONG, Member};
use super::transport::Lanes;
use crate::clock::Nanos;
use crate::lane_set::LaneSet;
use crate::limits::{LONGEST_PAUSE, MAX_SLOWDOWN};

/// Idle lanes probed to show that a stalled one is alone in its trouble.
const WITNESSES: usize = 3;

/// With no witness the whole port may be paused, so a lane gets this many times the patience, and
/// at least as long as flow control is expected to last.
const UNWITNESSED: Nanos = 8;

#[derive(Clone, Default)]
struct Stall {
    since: Nanos,
    probed: Option<Nanos>,
    /// When to probe the witnesses again.
    next_probe: Nanos,
    /// Since when, after the first probe, other lanes have been heard without a break.
    witnessed: Option<Nanos>,
    /// The longest silence that another lane has come out of meanwhile, if that was overdue too.
    outlasted: Nanos,
    /// Once it is long.
    member: Option<Member>,
}

#[derive(Clone, Default)]
struct Watch {
    heard: u64,
    stall: Option<Stall>,
    /// Its longest recent round trip, and when that was last its newest.
    slowest: (Nanos, Nanos),
    /// As its last pulse gave it.
    queueing: Nanos,
}

#[derive(Default)]
pub struct Findings {
    /// Lanes that have had something acknowledged since the last check.
    pub heard: LaneSet,
    /// Lanes with something in flight.
    pub waiting: LaneSet,
    /// Those of them that are later than a healthy lane is.
    pub silent: LaneSet,
    /// Lanes that have been silent for longer than they should.
    pub overdue: LaneSet,
    /// Those of them that stayed silent while another got through.
    pub dead: LaneSet,
    /// One of them, if all have been silent so long that a fresh lane is the only probe left.
    pub volunteer: Option<usize>,
}

pub struct Watchdog {
    lanes: Box<[Watch]>,
    checked_at: Nanos,
    last_heard: Nanos,
    /// The longest that a lane admitted since the last check had waited for its probe.
    admitted_after: Nanos,
    /// The mean of the lanes. A fresh one has yet to meet the queues on its path.
    queueing: Nanos,
}

impl Watchdog {
    pub fn new(lanes: usize) -> Self {
        Self {
            lanes: vec![Watch::default(); lanes].into(),
            checked_at: 0,
            last_heard: 0,
            admitted_after: 0,
            queueing: 0,
        }
    }

    /// A fresh lane has passed its probe.
    pub fn admit(&mut self, lane: usize, waited: Nanos, now: Nanos) {
        self.lanes[lane] = Watch::default();
        (self.last_heard, self.admitted_after) = (now, self.admitted_after.max(waited));
    }

    /// Its lanes leave the crowd.
    pub fn clear(&mut self) {
        self.lanes.fill(Watch::default());
    }

    pub fn silent_for(&self, lane: usize, now: Nanos) -> Nanos {
        (self.lanes[lane].stall.as_ref()).map_or(0, |stall| now.saturating_sub(stall.since))
    }

    /// How long queues could keep a lane silent, were its path to slow down.
    pub fn leeway(&self, lane: usize, patience: Nanos) -> Nanos {
        (MAX_SLOWDOWN * self.queueing.max(self.lanes[lane].queueing)).min(UNWITNESSED * patience)
    }

    /// `lanes` must have been polled since `now` was read. A lane is overdue after `patience`, or
    /// its own `leeway` for what it is carrying if that is longer.
    pub fn check(
        &mut self,
        lanes: &mut impl Lanes,
        (up, crowd): (LaneSet, &Crowd),
        now: Nanos,
        patience: Nanos,
        leeway: impl Fn(usize) -> Nanos,
    ) -> Findings {
        let (mut heard, mut stalled) = (LaneSet::EMPTY, LaneSet::EMPTY);
        // Another connection's lane may lie on another path, so its silence counts half.
        let elsewhere = crowd.outlasted(self.checked_at) / 2;
        let mut ended = std::mem::take(&mut self.admitted_after).max(elsewhere);
        self.queueing = 0;
        for (lane, watch) in self.lanes.iter_mut().enumerate() {
            // One that has been fenced stays in the crowd a while, or the last would lack its evidence.
            let is_stale =
                |it: &mut Stall| !up.contains(lane) && now > it.since + UNWITNESSED * patience;
            watch.stall.take_if(is_stale);
        }
        for lane in up.iter() {
            let (pulse, watch) = (lanes.pulse(lane), &mut self.lanes[lane]);
            if std::mem::replace(&mut watch.heard, pulse.heard) != pulse.heard {
                let stall = watch.stall.take();
                // It may have been heard at any time since the last check.
                let silence =
                    (stall.as_ref()).map_or(0, |it| self.checked_at.saturating_sub(it.since));
                if stall.is_some_and(|it| it.member.is_some()) {
                    crowd.on_revived(now, silence);
                }
                (ended, self.last_heard) = (ended.max(silence), now);
                heard.insert(lane);
            }
            watch.queueing = pulse.queueing;
            self.queueing += pulse.queueing / up.len() as u64;
            // One quick probe between two pauses does not show that the pauses are over.
            if pulse.round_trip >= watch.slowest.0 || now > watch.slowest.1 + 2 * patience {
                watch.slowest = (pulse.round_trip, now);
            }
            watch.stall = pulse.waiting.then(|| {
                watch.stall.take().unwrap_or(Stall {
                    since: now,
                    ..Stall::default()
                })
            });
            if pulse.waiting {
                stalled.insert(lane);
            }
        }

        self.checked_at = now;

        let mut findings = Findings {
            heard,
            waiting: stalled,
            ..Findings::default()
        };
        for lane in stalled.iter() {
            let for_queues = self.leeway(lane, patience);
            let Watch {
                stall: Some(stall),
                slowest,
                ..
            } = &mut self.lanes[lane]
            else {
                continue;
            };
            let age = now.saturating_sub(stall.since);
            if ended.min(age) > patience {
                stall.outlasted = stall.outlasted.max(ended.min(age));
            }
            if age >= patience / 4 && now >= stall.next_probe {
                let witnesses = up.without(stalled).iter_from(lane).take(WITNESSES);
                // The lane itself too: all that it waits for may be unsignalled.
                (witnesses.chain(stall.probed.is_none().then_some(lane)))
                    .for_each(|lane| lanes.probe(lane, false));
                stall.probed.get_or_insert(now);
                stall.next_probe = now + patience / 4;
            }
            let Some(probed) = stall.probed else { continue };
            // A lane that got through just before a pause is no witness to what follows.
            let is_witnessed = self.last_heard > probed && now < self.last_heard + patience;
            stall.witnessed = is_witnessed.then(|| stall.witnessed.unwrap_or(now));
            // Where the others are silent for long too, it may only be waiting for its turn.
            let for_turn = (4 * stall.outlasted).min(LONGEST_PAUSE);
            let (excuse, for_trips) = (
                leeway(lane).max(for_queues),
                4 * slowest.0.min(patience * 4),
            );
            let is_late = now >= probed + patience / 4;
            if is_late && age >= (patience / 2).max(excuse / LONG) {
                stall.member.get_or_insert_with(|| crowd.join());
                if age >= patience / 2 + for_trips {
                    findings.silent.insert(lane);
                }
            }
            let shorten = |leeway| crowd.shorten(leeway, stall.since);
            let limit =
                patience.max(shorten(excuse)).max(for_turn) + shorten(for_trips).max(for_trips / 3);
            if age < limit || now < probed + patience / 2 {
                continue;
            }
            findings.overdue.insert(lane);
            match stall.witnessed {
                Some(witnessed) if self.last_heard >= witnessed + patience / 2 => {
                    findings.dead.insert(lane)
                }
                None if age >= limit + LONGEST_PAUSE.max(UNWITNESSED * patience) => {
                    findings.volunteer = Some(lane)
                }
                _ => {}
            }
        }
        findings
    }
}

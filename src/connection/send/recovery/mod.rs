//! The life of each lane, which the sender leads.
//!
//! `Down → Building → Probing → Up → Fencing → Down`. A lane that fails its probe has
//! carried nothing, and goes straight back to `Down`. One that has been `Up` may have delivered
//! pieces whose acknowledgement was lost, so nothing on it is sent again until both ends have
//! stopped it and the receiver has counted what arrived.

mod fence;

use super::traffic::Traffic;
use crate::clock::{MILLISECOND, Nanos, SECOND};
use crate::connection::pacing::{Repeat, backoff};
use crate::connection::{Common, Input, Link, Output};
use crate::error::{Result, error};
use crate::transport::{CreditSet, LaneFailure, LaneId, Note, Parting, SendLanes};

/// A lane may be silent for this many times what its oldest piece should take.
const SLOWDOWN_ALLOWED: Nanos = 4;

/// The longest wait between attempts on a dead path.
const RETRY_LIMIT: Nanos = 500 * MILLISECOND;

/// The same, for a spare lane that is not in use. What it lacks may be descriptors.
const SPARE_RETRY: Nanos = 10 * SECOND;

/// A replacement that is fenced sooner than this is flapping.
const STABLE: Nanos = 10 * SECOND;

/// How long a new connection tries for a first lane.
const NEVER_WORKED: Nanos = 3 * SECOND;

#[derive(Clone, Copy, Debug)]
enum Phase {
    Down { since: Nanos, until: Nanos },
    Building,
    Probing { deadline: Nanos, ready: bool },
    Up { since: Nanos },
    Fencing(Repeat),
}

#[derive(Clone)]
struct Life {
    epoch: u32,
    phase: Phase,
    /// Attempts in a row that came to nothing.
    failures: u32,
    /// Replacements in a row that did not last.
    flaps: u32,
    /// It is healthy but slow, and is replaced as soon as it has nothing in flight.
    retiring: bool,
    /// The budget has already allowed its successor.
    is_paid: bool,
    /// Its predecessor was fenced for a fault.
    follows_fault: bool,
    /// Why it was last given up.
    evidence: String,
    /// Words for its two ends.
    ends: String,
    warned: Option<Nanos>,
    /// What the receiver had counted when it ended.
    last_count: Option<(u32, u64)>,
}

pub struct Recovery {
    /// Spare lanes have none.
    lanes: Vec<Life>,
    established: bool,
    /// When the first and the latest attempt failed, and the latest one's lane.
    failed: Option<(Nanos, Nanos, usize)>,
    closing: Option<Repeat>,
}

impl Life {
    const UNBORN: Self = Self {
        epoch: 0,
        phase: Phase::Down { since: 0, until: 0 },
        failures: 0,
        flaps: 0,
        retiring: false,
        is_paid: false,
        follows_fault: false,
        evidence: String::new(),
        ends: String::new(),
        warned: None,
        last_count: None,
    };
}

impl Recovery {
    pub fn new(lanes: usize) -> Self {
        Self {
            lanes: vec![Life::UNBORN; lanes],
            established: false,
            failed: None,
            closing: None,
        }
    }

    pub fn begin_closing(&mut self) {
        self.closing = Some(Repeat::default());
    }

    pub fn is_ready<L: SendLanes>(&mut self, common: &mut Common<L>) -> Result<bool> {
        common.check()?;
        let is_up = |life: &Life| matches!(life.phase, Phase::Up { .. });
        if !self
            .lanes
            .iter()
            .all(|life| is_up(life) || life.failures > 0)
        {
            return Ok(false);
        }
        let (name, count) = (&common.config.name, self.lanes.len());
        let down = self.lanes.iter().filter(|life| !is_up(life)).count();
        self.established = down < count;
        if let Some((first, last, lane)) = self.failed.filter(|_| down > 0) {
            let evidence = &self.lanes[lane].evidence;
            if self.established {
                log::warn!(
                    "{name}: starting without {down} of {count} lanes, which are still being tried: {evidence}"
                );
            } else if last - first >= NEVER_WORKED {
                return Err(common.break_down(error!(
                    Remote,
                    "{name}: set-up works, but no lane ever has: {evidence}; check the route between \
                     these addresses, the switches' MTU, and NCCL_IB_GID_INDEX or NCCL_SOCKET_IFNAME"
                )));
            }
        }
        Ok(self.established)
    }

    pub fn handle<L: SendLanes>(
        &mut self,
        input: Input<L::Lane>,
        common: &mut Common<L>,
        traffic: &mut Traffic,
    ) {
        let now = common.lanes.now();
        match input {
            Input::Link(link) => common.on_link(link),
            Input::Note(note) if note.subject().is_none_or(|id| id.lane < self.lanes.len()) => {
                self.on_note(note, common, traffic, now)
            }
            Input::Built(id, lane, ends) if common.ended.is_none() && self.is_building(id) => {
                common.lanes.install(id, lane);
                common.lanes.probe(id.lane, true);
                let life = &mut self.lanes[id.lane];
                let timeout = backoff(4 * L::PATIENCE, life.failures, SECOND.max(4 * L::PATIENCE));
                (life.phase, life.ends) = (
                    Phase::Probing {
                        deadline: now + timeout,
                        ready: false,
                    },
                    ends,
                );
            }
            Input::Built(_, lane, _) => common.outputs.push(Output::Discard(lane)),
            Input::BuildFailed(id, why) if self.is_building(id) => {
                self.abandon(id.lane, why.to_string(), common, now)
            }
            Input::Note(_) | Input::BuildFailed(..) => {}
        }
    }

    /// Whether the lane is being fenced for a fault.
    pub fn is_stranded(&self, lane: usize) -> bool {
        let life = &self.lanes[lane];
        matches!(life.phase, Phase::Fencing(_)) && !life.retiring
    }

    pub fn words(&self, lane: usize) -> [&str; 2] {
        [&self.lanes[lane].ends, &self.lanes[lane].evidence]
    }

    fn is_building(&self, id: LaneId) -> bool {
        self.lanes
            .get(id.lane)
            .is_some_and(|life| life.epoch == id.epoch && matches!(life.phase, Phase::Building))
    }

    /// The lanes have been polled since `now` was read.
    pub fn upkeep<L: SendLanes>(
        &mut self,
        common: &mut Common<L>,
        traffic: &mut Traffic,
        next_credit: u32,
        now: Nanos,
    ) {
        self.take_failures(common, traffic, now);
        if common.ended.is_none() {
            self.watch(common, traffic, now);
            self.take_failures(common, traffic, now);
        }
        if common.ended.is_none() {
            (0..self.lanes.len())
                .for_each(|lane| self.step(lane, common, traffic, next_credit, now));
            traffic.rehome_orphans(&mut common.lanes, now);
            match &mut self.closing {
                Some(_) if traffic.is_idle() => drop(common.end(common.closed(), Parting::Closed)),
                Some(repeat) => common.repeat(repeat, now, |_| Note::Nudge),
                None => {}
            }
        }
        match common.ended {
            Some(_) => common.take_leave(now, std::iter::empty()),
            None => self.start_builds(common, now),
        }
    }

    fn take_failures<L: SendLanes>(
        &mut self,
        common: &mut Common<L>,
        traffic: &mut Traffic,
        now: Nanos,
    ) {
        while common.ended.is_none()
            && let Some(LaneFailure {
                lane,
                evidence,
                fatal,
            }) = common.take_failure()
        {
            match common
                .unrecoverable(lane, &evidence, true)
                .filter(|_| fatal)
            {
                Some(error) => drop(common.break_down(error)),
                None => self.give_up(lane, evidence, common, traffic, now),
            }
        }
    }

    fn watch<L: SendLanes>(&mut self, common: &mut Common<L>, traffic: &mut Traffic, now: Nanos) {
        // A lane that keeps being fenced may only be slower than we think.
        let leeway = |lane: usize| {
            (SLOWDOWN_ALLOWED * traffic.oldest_piece_time(lane)) << self.lanes[lane].flaps.min(8)
        };
        let health = common.examine(now, leeway);
        for lane in health.suspects.iter() {
            self.give_up(
                lane,
                common.silence_evidence(lane, now),
                common,
                traffic,
                now,
            );
        }
        let permit = || common.link == Link::Up && common.config.rebuilds.try_spend_spare(now);
        if let Some(lane) = traffic.scheduler.retire_slow_lane(now, permit) {
            (self.lanes[lane].retiring, self.lanes[lane].is_paid) = (true, true);
        }
        let wanted = traffic.scheduler.widen(health.waiting, now, permit);
        if wanted > self.lanes.len() {
            let name = &common.config.name;
            log::info!("{name}: its lanes are full, so {wanted} are tried");
            self.lanes.resize(wanted, Life::UNBORN);
            traffic.add_lanes::<L>(wanted);
            common.lane_count = wanted;
        }
        for (lane, life) in self.lanes.iter_mut().enumerate() {
            if let Phase::Down { since, until } = &mut life.phase {
                if lane >= wanted && life.failures > 0 {
                    *until = *since + SPARE_RETRY;
                }
                if health.port_event && life.flaps == 0 {
                    *until = now;
                } else if health.outage {
                    // Even a flapping lane is better than none.
                    *until = (*since + RETRY_LIMIT).min(*until);
                }
            }
        }
        let recent = self.failed.filter(|&(_, last, _)| now < last + STABLE);
        let evidence = recent.map_or("", |(.., lane)| &self.lanes[lane].evidence);
        if let Some(error) = common.hopeless(now, recent.is_some(), evidence) {
            common.break_down(error);
        }
    }

    fn step<L: SendLanes>(
        &mut self,
        lane: usize,
        common: &mut Common<L>,
        traffic: &mut Traffic,
        next_credit: u32,
        now: Nanos,
    ) {
        let life = &mut self.lanes[lane];
        let id = LaneId {
            lane,
            epoch: life.epoch,
        };
        match &mut life.phase {
            &mut Phase::Probing { deadline, ready } => match common.lanes.pulse(lane).waiting {
                true if now >= deadline => {
                    self.give_up(lane, "a probe got no answer".into(), common, traffic, now)
                }
                true => common.wake_soon(now),
                false if ready => {
                    if self.established && life.epoch > 1 {
                        log::info!("{}: lane {lane} is back", common.config.name);
                    }
                    (life.phase, life.failures) = (Phase::Up { since: now }, 0);
                    traffic.stats_mut(lane).recoveries += u32::from(life.follows_fault);
                    common.say(Note::Open(id));
                    common.up.insert(lane);
                    common.watchdog.admit(lane, now);
                    traffic.scheduler.admit(lane);
                }
                false => {}
            },
            Phase::Up { .. } if life.retiring && traffic.pieces_on(lane) == 0 => {
                self.give_up(lane, String::new(), common, traffic, now);
                common.wake_by(now);
            }

            Phase::Fencing(repeat) => common.repeat(repeat, now, |common| {
                let mut credit = Default::default();
                Note::Fence(
                    id,
                    CreditSet::new(next_credit, |number| {
                        common.lanes.credit(number, &mut credit)
                    }),
                )
            }),
            Phase::Down { .. } | Phase::Building | Phase::Up { .. } => {}
        }
    }

    /// Longest overdue first, so that no lane keeps the budget from the others.
    fn start_builds<L: SendLanes>(&mut self, common: &mut Common<L>, now: Nanos) {
        loop {
            let down = self
                .lanes
                .iter()
                .enumerate()
                .filter_map(|(lane, life)| match life.phase {
                    Phase::Down { until, .. } => Some((until, lane)),
                    _ => None,
                });
            let Some((until, lane)) = down.min() else {
                return;
            };
            if until > now {
                return common.wake_by(until);
            }
            let trying = self
                .lanes
                .iter()
                .any(|life| matches!(life.phase, Phase::Building | Phase::Probing { .. }));
            // A connection that stands still may always try one lane.
            let is_paid = std::mem::take(&mut self.lanes[lane].is_paid);
            let free = is_paid || !self.established || common.is_in_outage() && !trying;
            if !free && !common.config.rebuilds.try_spend(now) {
                return;
            }
            let life = &mut self.lanes[lane];
            (life.epoch, life.phase) = (life.epoch + 1, Phase::Building);
            common.outputs.push(Output::Build(LaneId {
                lane,
                epoch: life.epoch,
            }));
        }
    }
}

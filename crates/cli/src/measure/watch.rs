//! A sender's lanes over the course of a flood, and the drill that kills one of them.

use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use braid_host::abi::inspect::LaneStats;
use braid_host::{Comm, Error};
use serde::{Deserialize, Serialize};

use super::timings::clock_mask;
use super::{Amount, Work};
use crate::results::Sample;

/// At this many, every other sample is dropped and the interval doubles.
const MAX_SAMPLES: usize = 120;
const MIN_INTERVAL: Duration = Duration::from_millis(1);
/// Shares of fewer messages would show only which lanes those few took.
const MIN_MESSAGES_PER_SAMPLE: usize = 4;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Watching {
    No,
    Lanes,
    /// Also kills the busiest lane, a third of the way through a run of a given time.
    Drill,
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Seen {
    pub samples: Vec<Sample>,
    /// When the last message was posted.
    pub draining: Option<Duration>,
    pub kill: Option<Kill>,
    /// The longest waits for a send to finish, before the kill and after it.
    pub stalls: [Duration; 2],
    pub resent_bytes: u64,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct Kill {
    pub lane: usize,
    pub at: Duration,
    pub restored: Option<Duration>,
    /// The lane's count just before.
    fences: u32,
}

pub(super) struct Watch<'a> {
    comm: &'a Comm,
    start: Instant,
    first: Vec<LaneStats>,
    seen: Seen,
    /// When the kill is due, in a drill.
    kill_after: Option<Duration>,
    interval: Duration,
    /// At least a window, since that many can be found finished at once.
    messages_per_sample: u64,
    clock_mask: u64,
    finished: u64,
    last_finish: Duration,
    /// The time and count from which the next sample is due.
    due: (Duration, u64),
    next_look: Duration,
}

impl<'a> Watch<'a> {
    /// `None` also if the plugin does not show its lanes.
    pub fn start(comm: &'a Comm, watching: Watching, work: &Work) -> Result<Option<Self>> {
        let length = match work.amount {
            Amount::Time(time) => time,
            Amount::Messages(_) => Duration::ZERO,
        };
        let drills = watching == Watching::Drill;
        let first = match (watching != Watching::No).then(|| comm.lane_stats()) {
            None | Some(Err(Error::Missing(_))) => return Ok(None),
            Some(stats) => stats?,
        };
        let mut watch = Self {
            comm,
            start: Instant::now(),
            first: first.clone(),
            seen: Seen {
                samples: Vec::new(),
                draining: None,
                kill: None,
                stalls: [Duration::ZERO; 2],
                resent_bytes: 0,
            },
            kill_after: drills.then_some(length / 3),
            interval: MIN_INTERVAL.max(length / 60),
            messages_per_sample: work.in_flight.max(MIN_MESSAGES_PER_SAMPLE) as u64,
            clock_mask: if drills { 0 } else { clock_mask(work.size) },
            finished: 0,
            last_finish: Duration::ZERO,
            due: (Duration::ZERO, 0),
            next_look: Duration::ZERO,
        };
        watch.record(Duration::ZERO, &first);
        Ok(Some(watch))
    }

    /// A drill gets its full time after the kill, however late that came.
    pub fn wants_more(&self) -> bool {
        self.kill_after.is_some_and(|third| {
            let over = |kill: Kill| self.start.elapsed() >= kill.at + 2 * third;
            !self.seen.kill.is_some_and(over)
        })
    }

    pub fn on_last_post(&mut self) {
        self.seen.draining = Some(self.start.elapsed());
    }

    pub fn on_finished_send(&mut self) -> Result<()> {
        self.finished += 1;
        if self.finished & self.clock_mask != 0 {
            return Ok(());
        }
        let now = self.start.elapsed();
        let stall = &mut self.seen.stalls[usize::from(self.seen.kill.is_some())];
        *stall = (*stall).max(now - self.last_finish);
        self.last_finish = now;

        match self.seen.kill {
            None if self.kill_after.is_some_and(|due| now >= due) => self.kill(now)?,
            Some(kill) if kill.restored.is_none() && now >= self.next_look => {
                self.look_for_replacement(kill, now)?;
            }
            _ => {}
        }
        if now >= self.due.0 && self.finished >= self.due.1 {
            self.record(now, &self.comm.lane_stats()?);
        }
        Ok(())
    }

    fn kill(&mut self, now: Duration) -> Result<()> {
        let lanes = self.comm.lane_stats()?;
        let working = (0..lanes.len()).filter(|&lane| lanes[lane].up != 0);
        let bytes = gains(&self.first, &lanes, |lane| lane.bytes);
        let busiest = working.max_by_key(|&lane| bytes[lane]);
        let lane = busiest.context("no lane was up when one was to be killed")?;
        self.record(now, &lanes);
        self.comm.kill_lane(lane.try_into()?)?;
        self.seen.kill = Some(Kill {
            lane,
            at: now,
            restored: None,
            fences: lanes[lane].fences,
        });
        Ok(())
    }

    fn look_for_replacement(&mut self, kill: Kill, now: Duration) -> Result<()> {
        self.next_look = now + MIN_INTERVAL;
        let lanes = self.comm.lane_stats()?;
        if lanes[kill.lane].up != 0 && lanes[kill.lane].fences > kill.fences {
            self.seen.kill = Some(Kill {
                restored: Some(now),
                ..kill
            });
            self.record(now, &lanes);
        }
        Ok(())
    }

    fn record(&mut self, now: Duration, lanes: &[LaneStats]) {
        let samples = &mut self.seen.samples;
        if samples.len() >= MAX_SAMPLES {
            *samples = samples.drain(..).step_by(2).collect();
            self.interval *= 2;
        }
        let seconds = now.as_secs_f64();
        if samples.last().is_none_or(|last| last.seconds < seconds) {
            samples.push(Sample {
                seconds,
                lane_bytes: gains(&self.first, lanes, |lane| lane.bytes),
            });
        }
        self.due = (
            now + self.interval,
            self.finished + self.messages_per_sample,
        );
    }

    pub fn finish(mut self) -> Result<Seen> {
        let lanes = self.comm.lane_stats()?;
        self.record(self.start.elapsed(), &lanes);
        let resent = gains(&self.first, &lanes, |lane| lane.resent_bytes);
        self.seen.resent_bytes = resent.iter().sum();
        // The samples of a timeline must all have the same lanes.
        for sample in &mut self.seen.samples {
            sample.lane_bytes.resize(lanes.len(), 0);
        }
        Ok(self.seen)
    }
}

/// What each lane has added to a counter. A spare lane that has opened since starts from zero.
pub(super) fn gains(
    earlier: &[LaneStats],
    later: &[LaneStats],
    counter: fn(&LaneStats) -> u64,
) -> Vec<u64> {
    let earlier = earlier.iter().map(counter).chain(std::iter::repeat(0));
    std::iter::zip(later, earlier)
        .map(|(lane, earlier)| counter(lane).saturating_sub(earlier))
        .collect()
}

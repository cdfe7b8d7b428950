//! Follows one half through its samples, and tells of what changes.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use super::events::Events;
use super::live::{Awaited, Connection, Counters, Lane, LaneState, Wait};
use super::sample::{LaneSample, Readout};
use super::window::Window;
use crate::clock::{MILLISECOND, Nanos, SECOND};
use crate::locks::lock;
use crate::text::printable;

/// A lane that is being built, or moved to another path, is not down unless that takes this long.
const GRACE: Nanos = SECOND;

pub struct Tracker {
    readout: Arc<Readout>,
    window: Window,
    sampled_at: Option<Nanos>,
    /// As of the last sample.
    pub connection: Connection,
    pub wait: Option<Wait>,
    pub has_ended: bool,
    pub is_dropped: bool,
}

impl Tracker {
    pub fn new(readout: Arc<Readout>, number: u64) -> Self {
        Self {
            window: Window::new(readout.first_lanes, readout.since),
            connection: Connection {
                number,
                ends: readout.ends.clone(),
                peer_rank: readout.peer_rank,
                failure: String::new(),
                lanes: Vec::new(),
            },
            sampled_at: None,
            wait: None,
            has_ended: false,
            is_dropped: false,
            readout,
        }
    }

    pub fn has_failed(&self) -> bool {
        !self.connection.failure.is_empty()
    }

    pub fn update(&mut self, events: &mut Events, was_held_up: bool) {
        self.is_dropped = self.readout.dropped.load(Ordering::Acquire);
        self.has_ended |= self.is_dropped;
        let sample = match &*lock(&self.readout.sample) {
            same if self.sampled_at == Some(same.at) => return,
            newer => newer.clone(),
        };
        self.sampled_at = Some(sample.at);
        self.window.advance(&sample);
        let was_on_standby = self.connection.is_on_standby();
        let title = self.connection.title();
        let Connection {
            number,
            ends,
            failure,
            lanes,
            peer_rank,
        } = &mut self.connection;
        let is_long = |&(awaited, time): &_| time >= SECOND || awaited == Awaited::Gone;
        let wait = sample.wait.filter(is_long).map(|(awaited, time)| Wait {
            awaited,
            milliseconds: time / MILLISECOND,
            device: ends.device.clone(),
            peer: ends.peer.clone(),
            peer_rank: *peer_rank,
        });
        // The ranks of a job that hangs are killed one by one, which must not hide why it hung.
        if !(was_held_up && wait.as_ref().is_some_and(|it| it.awaited == Awaited::Gone)) {
            self.wait = wait;
        }
        let new_ports = &self.readout.ports[lanes.len()..sample.lanes.len()];
        lanes.extend(new_ports.iter().map(|port| Lane {
            port: printable(port),
            ..Lane::default()
        }));
        let all = lanes.iter_mut().zip(&sample.lanes).zip(&self.window.lanes);
        for (index, ((lane, now), window)) in all.enumerate() {
            let (was, before) = (lane.state, lane.counters);
            fill(lane, now);
            let is_failing = now.sender.is_some()
                && (now.stats.stranded.is_some() || now.stats.fences > now.stats.recoveries);
            let is_down = now.stats.mute
                || !now.stats.up && (is_failing || sample.at >= now.changed_at + GRACE);
            lane.recent = if sample.ended {
                Default::default()
            } else {
                window.recent
            };
            lane.state = match () {
                _ if sample.failure.is_some() => LaneState::Failed,
                _ if sample.ended => was,
                _ if now.stats.spare && now.stats.stranded.is_none() => LaneState::Spare,
                _ if is_down => LaneState::Down,
                _ if window.is_slow() => LaneState::Slow,
                _ => LaneState::Up,
            };

            let mut tell = |at, kind, what: std::fmt::Arguments| {
                let flow = match &*lane.flow {
                    "" => String::new(),
                    flow => format!(" ({flow})"),
                };
                events.add(at, kind, format_args!("{title}: lane {index}{flow} {what}"));
            };
            let fences = lane.counters.failovers - before.failovers;
            if fences > 0 {
                let times = if fences > 1 {
                    format!(" {fences} times")
                } else {
                    String::new()
                };
                let resent = lane.counters.resent_bytes - before.resent_bytes;
                let evidence = &lane.evidence;
                tell(
                    now.fenced_at,
                    "fenced",
                    format_args!("was fenced{times}: {evidence}; {resent} bytes went again"),
                );
            }
            let was_down = was == LaneState::Down || fences > 0;
            match (was, lane.state) {
                (LaneState::Down, LaneState::Down) | (_, LaneState::Failed | LaneState::Spare) => {}
                (_, LaneState::Down) if fences > 0 => {}
                (_, LaneState::Down) => tell(now.changed_at, "down", format_args!("is down")),
                _ if sample.ended => {}
                _ if was_down => tell(now.changed_at, "up", format_args!("is back")),
                (LaneState::Up, LaneState::Slow) => {
                    let percent = 100.0 * lane.recent.share;
                    let what = format_args!("is slow, and carries {percent:.0}% of the bytes");
                    tell(sample.at, "slow", what)
                }
                (LaneState::Slow, LaneState::Up) => {
                    tell(sample.at, "up", format_args!("is no longer slow"))
                }
                _ => {}
            }
        }
        if let Some(why) = sample.failure.filter(|_| failure.is_empty()) {
            *failure = printable(&why.to_string());
            events.add(sample.at, "failed", format_args!("#{number}: {why}"));
        }
        self.has_ended = sample.ended || self.is_dropped;
        if !self.has_ended && was_on_standby != self.connection.is_on_standby() {
            self.tell_of_standby(sample.at, events);
        }
    }

    fn tell_of_standby(&self, at: Nanos, events: &mut Events) {
        let (title, lanes) = (self.connection.title(), &self.connection.lanes);
        let is_own = |lane: &Lane| !lane.standby && lane.state == LaneState::Up;
        if let Some(Lane { port, .. }) = lanes.iter().find(|lane| lane.is_standing_in()) {
            let text = format_args!("{title}: is on a standby, through {port} at this end");
            events.add(at, "standby", text);
        } else if lanes.iter().any(is_own) {
            events.add(at, "up", format_args!("{title}: is back on its own NICs"));
        }
    }
}

fn fill(lane: &mut Lane, now: &LaneSample) {
    lane.standby = now.stats.standby;
    lane.counters = Counters {
        bytes: now.stats.bytes,
        pieces: now.stats.pieces,
        ..Counters::default()
    };
    // A receiver cannot tell a failover from a healthy lane's move to another path.
    if let Some(sender) = &now.sender {
        lane.counters.failovers = now.stats.fences.into();
        lane.counters.resent_bytes = now.stats.resent_bytes;
        (lane.flow, lane.evidence) = (printable(&sender.flow), printable(&sender.evidence));
    }
}

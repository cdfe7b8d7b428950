//! Sums a process's connections into its snapshot. The sums outlive the connections.

use std::cmp::Reverse;
use std::collections::BTreeSet;
use std::sync::Arc;

use super::events::{Events, since_1970};
use super::live::snapshot::{FORMAT, MAX_LINK_LANES, MAX_LISTED_LANES, MAX_WAITS};
use super::live::{
    Awaited, Connection, Direction, Ends, Lane, LaneState, LinkLane, LinkTotals, Origin, Snapshot,
    Wait,
};
use super::sample::Readout;
use super::tracker::Tracker;
use super::window::share_out;
use crate::clock::{self, Nanos, SECOND};

/// Failed connections that stay listed after their host has closed them.
const KEPT_FAILURES: usize = 16;

/// Names the link that takes whatever has no room for its own.
const OTHER: &str = "other";

pub struct Ledger {
    pub origin: Origin,
    pub events: Events,
    /// Each with its link.
    trackers: Vec<(Tracker, usize)>,
    /// With only what the connections that are gone have carried.
    links: Vec<LinkTotals>,
    failures: Vec<Connection>,
    /// Those of connections that were closed while they waited, and when that was.
    given_up: Vec<(Wait, Nanos)>,
    opened: u64,
    is_closed: bool,
}

impl Ledger {
    pub fn new(origin: Origin) -> Self {
        Self {
            origin,
            events: Events::default(),
            trackers: Vec::new(),
            links: Vec::new(),
            failures: Vec::new(),
            given_up: Vec::new(),
            opened: 0,
            is_closed: true,
        }
    }

    pub fn admit(&mut self, readout: Arc<Readout>) {
        if std::mem::take(&mut self.is_closed) {
            self.given_up.clear();
            let Origin {
                program, version, ..
            } = &self.origin;
            let text = format_args!("{program} opened a connection with braid {version}");
            self.events.add(readout.since, "opened", text);
        }
        self.opened += 1;
        let link = self.link_for(&readout.ends, readout.first_lanes);
        self.trackers
            .push((Tracker::new(readout, self.opened), link));
    }

    fn link_for(&mut self, ends: &Ends, lanes: usize) -> usize {
        let find = |ends: &Ends| self.links.iter().position(|link| link.ends == *ends);
        let has = find(ends).map_or(0, |link| self.links[link].lanes.len());
        let (ends, lanes) = match lanes <= has || has_room(&self.links, lanes - has) {
            true => (ends.clone(), lanes.max(has)),
            false => (other(ends.direction), 1),
        };
        let link = find(&ends).unwrap_or_else(|| {
            self.links.push(LinkTotals {
                ends,
                ..LinkTotals::default()
            });
            self.links.len() - 1
        });
        self.links[link].lanes.resize(lanes, LinkLane::default());
        link
    }

    /// Takes each connection's latest sample. The snapshot is `closed` if none is left.
    pub fn update(&mut self, is_exiting: bool) -> Snapshot {
        let was_held_up = self.trackers.iter().any(|(it, _)| it.wait.is_some());
        for (tracker, link) in &mut self.trackers {
            tracker.update(&mut self.events, was_held_up);
            // Where there is no room for its new lanes, the link's last takes them.
            let (lanes, has) = (
                tracker.connection.lanes.len(),
                self.links[*link].lanes.len(),
            );
            let is_own = self.links[*link].ends == tracker.connection.ends;
            if is_own && lanes > has && has_room(&self.links, lanes - has) {
                self.links[*link].lanes.resize(lanes, LinkLane::default());
            }
        }
        for (tracker, link) in self.trackers.extract_if(.., |(each, _)| each.is_dropped) {
            add(&mut self.links[link], &tracker);
            (self.given_up).extend(tracker.wait.clone().map(|wait| (wait, clock::now())));
            if tracker.has_failed() && self.failures.len() < KEPT_FAILURES {
                self.failures.push(tracker.connection);
            }
        }
        if !self.is_closed && (is_exiting || self.trackers.is_empty()) {
            self.is_closed = true;
            let text = match is_exiting {
                true => "the process is exiting",
                false => "every connection is closed",
            };
            self.events.add(clock::now(), "closed", text);
        }
        self.events.settle();

        let mut links = self.links.clone();
        for (tracker, link) in &self.trackers {
            add(&mut links[*link], tracker);
        }
        for link in &mut links {
            share_out(&mut link.lanes, |lane| &mut lane.recent);
        }
        let (connections, omitted_connections) = self.worst_connections();
        // A process that goes on has left those failures behind.
        if self.is_closed {
            self.failures.clear();
        }
        Snapshot {
            format: FORMAT,
            origin: self.origin.clone(),
            written_ms: since_1970().as_millis() as u64,
            closed: self.is_closed,
            connections,
            omitted_connections,
            links,
            events: self.events.latest.clone(),
            waits: self.longest_waits(),
        }
    }

    fn longest_waits(&mut self) -> Vec<Wait> {
        // A process that goes on for so long has left them behind.
        (self.given_up).retain(|(_, at)| self.is_closed || clock::now() < at + 60 * SECOND);
        let open = self.trackers.iter().filter_map(|(it, _)| it.wait.as_ref());
        let mut waits = Vec::from_iter(open.chain(self.given_up.iter().map(|(it, _)| it)));
        waits.sort_by_key(|it| Reverse((it.awaited >= Awaited::Network, it.milliseconds)));
        let mut peers = BTreeSet::new();
        let each_once = waits
            .into_iter()
            .filter(|it| peers.insert((&it.peer, it.peer_rank)));
        each_once.take(MAX_WAITS).cloned().collect()
    }

    /// As many as fit, and the number of the rest.
    fn worst_connections(&self) -> (Vec<Connection>, u64) {
        let trackers = self.trackers.iter().map(|(tracker, _)| tracker);
        let listed = trackers.filter(|tracker| !tracker.has_ended || tracker.has_failed());
        let mut all: Vec<_> = listed
            .map(|tracker| &tracker.connection)
            .chain(&self.failures)
            .collect();
        all.sort_by_cached_key(|each| Reverse(each.lanes.iter().map(Lane::badness).max()));
        let mut lanes = 0;
        let fits = |each: &&&Connection| {
            lanes += each.lanes.len();
            lanes <= MAX_LISTED_LANES
        };
        let worst: Vec<_> = all
            .iter()
            .take_while(fits)
            .map(|&each| each.clone())
            .collect();
        let omitted = all.len() - worst.len();
        (worst, omitted as u64)
    }
}

fn has_room(links: &[LinkTotals], more_lanes: usize) -> bool {
    let used: usize = links.iter().map(|link| link.lanes.len()).sum();
    // Each direction's `OTHER` needs one.
    used + more_lanes <= MAX_LINK_LANES - 2
}

fn other(direction: Direction) -> Ends {
    Ends::new(direction, OTHER, OTHER, OTHER)
}

fn add(link: &mut LinkTotals, tracker: &Tracker) {
    link.open_connections += u64::from(!tracker.has_ended);
    link.failed_connections += u64::from(tracker.has_failed());
    link.on_standby += u64::from(!tracker.has_ended && tracker.connection.is_on_standby());
    let last = link.lanes.len() - 1;
    for (index, lane) in tracker.connection.lanes.iter().enumerate() {
        let sum = &mut link.lanes[index.min(last)];
        sum.counters.add(lane.counters);
        if tracker.has_ended {
            continue;
        }
        *match lane.state {
            LaneState::Spare => continue,
            LaneState::Up => &mut sum.up,
            LaneState::Slow => &mut sum.slow,
            LaneState::Down | LaneState::Failed => &mut sum.down,
        } += 1;
        let (sum, lane) = (&mut sum.recent, lane.recent);
        sum.bytes_per_second += lane.bytes_per_second;
        sum.speed = sum.speed.into_iter().chain(lane.speed).min();
        sum.rtt_p50_ns = sum.rtt_p50_ns.max(lane.rtt_p50_ns);
        sum.rtt_p99_ns = sum.rtt_p99_ns.max(lane.rtt_p99_ns);
    }
}

//! The troubled lanes of a reading, grouped by what they have in common, and what its ranks wait for.

use std::collections::{BTreeMap, BTreeSet, HashSet};

use braid::live::{Direction, Ends, LaneState, Process};

use super::view::{Line, Tone, line};
use crate::text::{counted, list};

/// Both ends report a lane. Where both are in the reading, the sender's word counts.
pub struct Senders<'a>(HashSet<[&'a str; 5]>);

impl<'a> Senders<'a> {
    pub fn of(processes: &'a [Process]) -> Self {
        let links = processes.iter().flat_map(|it| {
            let origin = &it.snapshot.origin;
            let sending = it
                .snapshot
                .links
                .iter()
                .map(|it| &it.ends)
                .filter(|it| it.direction == Direction::Send);
            sending.map(|it| {
                [
                    &*origin.job,
                    &origin.host,
                    &it.device,
                    &it.peer,
                    &it.peer_device,
                ]
            })
        });
        Self(links.collect())
    }

    pub fn counts(&self, process: &Process, ends: &Ends) -> bool {
        let origin = &process.snapshot.origin;
        let mirrored = [
            &*origin.job,
            &ends.peer,
            &ends.peer_device,
            &origin.host,
            &ends.device,
        ];
        ends.direction == Direction::Send || !self.0.contains(&mirrored)
    }
}

#[derive(Default)]
struct Group<'a> {
    lanes: usize,
    peers: BTreeSet<String>,
    evidence: &'a str,
}

/// A line for each state and NIC, worst first.
pub fn troubles(processes: &[Process], senders: &Senders) -> Vec<Line> {
    let mut groups = BTreeMap::<_, Group>::new();
    for process in processes.iter().filter(|it| !it.state.has_ended()) {
        let connections = process.snapshot.connections.iter();
        for connection in connections.filter(|it| senders.counts(process, &it.ends)) {
            let ends = &connection.ends;
            for lane in &connection.lanes {
                let (order, state) = match lane.state {
                    LaneState::Failed => (0, "failed"),
                    LaneState::Down => (1, "down"),
                    _ if lane.is_standing_in() => (2, "on standby"),
                    LaneState::Slow => (3, "slow"),
                    _ => continue,
                };
                let group = groups
                    .entry((order, state, &process.snapshot.origin.host, &ends.device))
                    .or_default();
                group.lanes += 1;
                group
                    .peers
                    .insert(format!("{}/{}", ends.peer, ends.peer_device));
                if group.evidence.is_empty() && order < 2 {
                    group.evidence = if order == 0 {
                        &connection.failure
                    } else {
                        &lane.evidence
                    };
                }
            }
        }
    }
    let tell = |((order, state, host, device), group): (_, Group)| {
        let colon = if group.evidence.is_empty() { "" } else { ": " };
        let (lanes, peers) = (counted(group.lanes, "lane"), list(group.peers));
        let text = format!(
            "{host}/{device} has {lanes} {state}, with {peers}{colon}{}",
            group.evidence
        );
        line(
            if order < 2 {
                Tone::Alarm
            } else {
                Tone::Warning
            },
            text,
        )
    };
    groups.into_iter().map(tell).collect()
}

/// Each process's longest.
pub fn waits(processes: &[Process]) -> Vec<Line> {
    let tell = |process: &Process| {
        let (wait, origin) = (process.snapshot.waits.first()?, &process.snapshot.origin);
        let verb = if process.state.has_ended() {
            "at the end had"
        } else {
            "has"
        };
        let text = format!(
            "{} {} {verb} waited {:.1} s for {}: {}",
            origin.job,
            super::view::who(origin),
            wait.milliseconds as f64 / 1e3,
            wait.who(),
            wait.awaited
        );
        Some(line(Tone::Warning, text))
    };
    processes.iter().filter_map(tell).collect()
}

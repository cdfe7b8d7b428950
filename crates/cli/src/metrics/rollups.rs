//! A few series for each NIC, summed over the running processes. All are gauges, since a sum of
//! counters would fall whenever a job ends.

use std::collections::{BTreeMap, BTreeSet};

use braid::live::{Direction, LinkLane, LinkTotals, Process, ProcessState};

use super::series::{Families, Labels, with};
use crate::top::view::sum;

pub fn add(processes: &[Process], all: &mut Families) {
    let (mut nics, mut waits) = (BTreeMap::<_, Vec<_>>::new(), BTreeMap::<_, u64>::new());
    for Process { snapshot, .. } in processes
        .iter()
        .filter(|it| it.state == ProcessState::Running)
    {
        let host = &*snapshot.origin.host;
        let longest = waits.entry(host).or_default();
        *longest = snapshot
            .waits
            .iter()
            .map(|it| it.milliseconds)
            .fold(*longest, u64::max);
        for link in snapshot.links.iter().filter(|it| it.open_connections > 0) {
            nics.entry((host, &*link.ends.device))
                .or_default()
                .push(link);
        }
    }
    for (host, wait) in waits {
        let help = "The longest that a process of this machine has now been waiting for a peer.";
        all.gauge(
            "longest_wait_seconds",
            help,
            &with(&Labels::new(), [("host", host)]),
            wait as f64 / 1e3,
        );
    }
    for ((host, device), links) in nics {
        add_nic(
            &with(&Labels::new(), [("host", host), ("device", device)]),
            &links,
            all,
        );
    }
}

fn add_nic(labels: &Labels, links: &[&LinkTotals], all: &mut Families) {
    let count = |link: &LinkTotals, of: fn(&LinkLane) -> u64| sum(link.lanes.iter().map(of));
    let total = |of| sum(links.iter().map(|it| count(it, of)));
    let peers = |is_meant: &dyn Fn(&LinkTotals) -> bool| {
        let ends = links.iter().filter(|it| is_meant(it)).map(|it| &it.ends);
        BTreeSet::from_iter(ends.map(|it| (&it.peer, &it.peer_device))).len() as u64
    };
    let is_faulty = |link: &LinkTotals| link.on_standby > 0 || count(link, |it| it.down) > 0;
    let is_blocked = |link: &LinkTotals| is_faulty(link) && count(link, |it| it.up | it.slow) == 0;
    let speeds = links
        .iter()
        .flat_map(|it| &it.lanes)
        .filter_map(|it| it.recent.speed);
    let gauges = [
        (
            "nic_peers",
            "The NICs with which it has connections.",
            peers(&|_| true),
        ),
        (
            "nic_faulty_peers",
            "Those with which a lane is down, or a standby carries traffic.",
            peers(&is_faulty),
        ),
        (
            "nic_blocked_peers",
            "Those with which a process has no working lane.",
            peers(&is_blocked),
        ),
        (
            "nic_lanes",
            "Its lanes, up or not.",
            total(|it| sum([it.up, it.slow, it.down].into_iter())),
        ),
        (
            "nic_lanes_down",
            "Those that are down.",
            total(|it| it.down),
        ),
        (
            "nic_lanes_slow",
            "Those that are far behind the best of their connection.",
            total(|it| it.slow),
        ),
        (
            "nic_failovers",
            "Times that a lane was fenced for a fault, in the jobs that now run.",
            total(|it| it.counters.failovers),
        ),
    ];
    let best = speeds.max().map(|it| {
        (
            "nic_speed_bytes_per_second",
            "The rate of its best lane while busy.",
            it,
        )
    });
    for (name, help, value) in gauges.into_iter().chain(best) {
        all.gauge(name, help, labels, value as f64);
    }
    for (direction, name) in [(Direction::Send, "send"), (Direction::Receive, "receive")] {
        let links = links.iter().filter(|it| it.ends.direction == direction);
        let rate = sum(links.map(|it| count(it, |lane| lane.recent.bytes_per_second)));
        let (labels, help) = (
            with(labels, [("direction", name)]),
            "Payload delivered in the last second.",
        );
        all.gauge("nic_rate_bytes_per_second", help, &labels, rate as f64);
    }
}

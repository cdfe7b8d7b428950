use super::super::live::LaneState::{self, Down, Failed, Slow, Up};
use super::super::live::snapshot::{MAX_LINK_LANES, MAX_LISTED_LANES};
use super::super::live::{Awaited, Snapshot, parse};
use super::{Half, kinds, ledger};
use crate::clock::SECOND;
use crate::error::error;

fn states(snapshot: &Snapshot) -> Vec<LaneState> {
    let lanes = snapshot.connections[0].lanes.iter();
    lanes.map(|lane| lane.state).collect()
}

#[test]
fn a_lane_is_slow_only_while_it_stays_far_behind() {
    let mut ledger = ledger();
    let half = Half::open(&mut ledger, "node2", 3);
    for (rates, expected) in [
        ([200, 100, 200], [Up, Up, Up]),
        ([200, 100, 50], [Up, Up, Up]),
        ([200, 100, 50], [Up, Up, Slow]),
        ([200, 100, 100], [Up, Up, Slow]),
        // A pause in the traffic proves nothing.
        ([0, 0, 0], [Up, Up, Slow]),
        ([200, 100, 190], [Up, Up, Up]),
    ] {
        half.carry(&rates);
        assert_eq!(states(&ledger.update(false)), expected, "{rates:?}");
    }
    assert_eq!(kinds(&ledger.update(false)), ["opened", "slow", "up"]);
}

#[test]
fn rates_shares_and_times_are_of_the_last_second() {
    let mut ledger = ledger();
    let half = Half::open(&mut ledger, "node2", 2);
    half.carry(&[10, 10]);
    ledger.update(false);
    half.carry(&[300, 100]);
    let lane = ledger.update(false).links[0].lanes[1];
    assert_eq!(lane.counters.bytes, 110_000_000);
    assert_eq!(
        (lane.recent.bytes_per_second, lane.recent.share),
        (100_000_000, 0.25)
    );
    for time in [lane.recent.rtt_p50_ns, lane.recent.rtt_p99_ns] {
        assert!((8_000_000..12_000_000).contains(&time.unwrap()), "{time:?}");
    }
    half.carry(&[0, 0]);
    assert_eq!(
        ledger.update(false).links[0].lanes[1]
            .recent
            .bytes_per_second,
        0
    );
}

#[test]
fn a_fence_a_return_and_a_failure_are_each_told_once() {
    let mut ledger = ledger();
    let half = Half::open(&mut ledger, "node2", 2);
    half.carry(&[10, 10]);
    half.fence(1);
    ledger.update(false);
    let snapshot = ledger.update(false);
    assert_eq!(states(&snapshot), [Up, Down]);
    assert_eq!(
        snapshot.events[1].text,
        "mlx5_0 -> node2/mlx5_1 #1: lane 1 was fenced: silence; 4096 bytes went again"
    );

    half.change(|sample| (sample.lanes[1].stats.up, sample.lanes[1].stats.recoveries) = (true, 1));
    assert_eq!(states(&ledger.update(false)), [Up, Up]);

    half.change(|sample| (sample.ended, sample.failure) = (true, Some(error!(Remote, "gone"))));
    ledger.update(false);
    drop(half);
    let last = ledger.update(false);
    assert_eq!(
        (states(&last), &*last.connections[0].failure),
        (vec![Failed; 2], "gone")
    );
    assert_eq!(kinds(&last), ["opened", "fenced", "up", "failed", "closed"]);
    assert_eq!((last.closed, last.links[0].failed_connections), (true, 1));
}

#[test]
fn sums_outlive_their_connections() {
    let mut ledger = ledger();
    for round in 1..=3 {
        let half = Half::open(&mut ledger, "node2", round);
        half.carry(&[7]);
        drop(half);
        let link = &ledger.update(false).links[0];
        assert_eq!((link.lanes.len(), link.open_connections), (round, 0));
        assert_eq!(link.lanes[0].counters.pieces, 7 * round as u64);
    }
}

#[test]
fn a_thousand_peers_fit_the_bounds_with_no_byte_lost_and_the_worst_first() {
    let mut ledger = ledger();
    let open = |peer| Half::open(&mut ledger, &format!("node{peer}"), 4);
    let halves: Vec<_> = (0..1000).map(open).collect();
    halves.iter().for_each(|half| half.carry(&[1; 4]));
    halves[900].fence(2);
    let snapshot = parse(&serde_json::to_vec(&ledger.update(false)).unwrap()).unwrap();

    let listed = snapshot.connections.len();
    assert_eq!(
        (listed, snapshot.omitted_connections),
        (MAX_LISTED_LANES / 4, 872)
    );
    assert_eq!(snapshot.connections[0].ends.peer, "node900");
    let lanes: Vec<_> = snapshot.links.iter().flat_map(|link| &link.lanes).collect();
    assert!(lanes.len() <= MAX_LINK_LANES);
    assert_eq!(
        lanes.iter().map(|lane| lane.counters.pieces).sum::<u64>(),
        4000
    );
    let other = snapshot.links.last().unwrap();
    assert_eq!((&*other.ends.peer, other.lanes[0].down), ("other", 1));
}

#[test]
fn a_peer_that_goes_is_to_blame_unless_the_job_already_hung() {
    let at_the_end = |before| {
        let mut ledger = ledger();
        let [late, killed] = ["late", "killed"].map(|peer| Half::open(&mut ledger, peer, 1));
        late.change(|sample| sample.wait = before);
        ledger.update(false);
        killed.change(|sample| sample.wait = Some((Awaited::Gone, 0)));
        ledger.update(true).waits.remove(0).peer
    };
    assert_eq!(at_the_end(None), "killed");
    assert_eq!(at_the_end(Some((Awaited::Data, 9 * SECOND))), "late");
}

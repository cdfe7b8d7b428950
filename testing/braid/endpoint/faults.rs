//! Lanes and paths that fail amid traffic cost no byte, and repeat no atomic.

use braid::endpoint::{Access, Atomic, Context, Counter, PeerContext};
use braid_soft_fabric::{Fabric, Fault, Rate};
use rstest::rstest;

use crate::ground::{Ground, on};
use crate::pair::*;

const PUTS: usize = 8;
const PUT_BYTES: usize = 256 << 10;
const ADDS: u64 = 50;

/// In each round `disturb` is called with puts, a get and atomics in flight, and `mend` once they
/// have been checked. Returns the fences.
fn stream_through(
    rounds: usize,
    disturb: impl Fn(usize, &mut Context, PeerContext),
    mend: impl Fn(&mut Context, PeerContext),
) -> u32 {
    let pair = Pair::new(1);
    let (mut near, to) = (pair.near.context(0).unwrap(), pair.to_far.context(0));
    let [source, target, copy] = [(); 3].map(|()| blank(PUTS * PUT_BYTES));
    let (fixed, counter) = (holding(&pattern(99, copy.len())), blank(8));
    let [writable, readable, countable] = [&target, &fixed, &counter]
        .map(|region| pair.far.expose(region, Access::ReadWrite).unwrap());
    let mut begun = 0;
    // The first round makes the connections.
    for round in 0..=rounds {
        source.write(0, &pattern(round, source.len())).unwrap();
        copy.write(0, &vec![0; copy.len()]).unwrap();
        for start in (0..source.len()).step_by(PUT_BYTES) {
            let from = [source.slice(start..start + PUT_BYTES)];
            let put = near.put(to, writable.key().at(start), &from, None).unwrap();
            near.detach(put).unwrap();
        }
        let get = near.get(to, readable.key().at(0), &[copy.all()]).unwrap();
        near.detach(get).unwrap();
        for add in 0..ADDS {
            near.inject_atomic(to, countable.key().at(0), Atomic::Sum, &[1u64])
                .unwrap();
            if round > 0 && add == ADDS / 2 {
                counted(&mut near, Counter::Transmit, begun + ADDS / 2 + 2);
                disturb(round - 1, &mut near, to);
            }
        }
        begun += PUTS as u64 + 1 + ADDS;
        assert_eq!(counted(&mut near, Counter::Transmit, begun), (begun, 0));
        assert!(contents(&target) == contents(&source), "round {round}");
        assert!(contents(&copy) == contents(&fixed), "round {round}");
        assert_eq!(counter.load::<u64>(0).unwrap(), (round as u64 + 1) * ADDS);
        mend(&mut near, to);
    }
    let statuses = near.status(to);
    let lanes = statuses.iter().flat_map(|status| &status.lanes);
    lanes.map(|(lane, _)| lane.fences).sum()
}

#[rstest]
fn killed_lanes(#[values(Ground::Tcp, Ground::SoftFabric)] ground: Ground) {
    on(ground, || {
        if let Ok(fabric) = Fabric::attach() {
            (0..4).for_each(|path| fabric.set_rate(path, Rate::megabytes_per_second(100.0)));
        }
        let kill = |round: usize, near: &mut Context, to| {
            until("the lane is up", || near.kill_lane(to, round % 4).is_ok());
        };
        let fences = stream_through(8, kill, |_, _| {});
        assert!(fences >= 8, "{fences}");
    });
}

#[rstest]
fn failing_paths(#[values(Fault::Silent, Fault::LoseAcks)] fault: Fault) {
    on(Ground::SoftFabric, || {
        let fabric = Fabric::attach().unwrap();
        (0..4).for_each(|path| fabric.set_rate(path, Rate::megabytes_per_second(100.0)));
        // The fabric puts new lanes on its emptiest path, which is the failed one. So a lane that
        // was still down when the next path failed would never come back.
        let mend = |near: &mut Context, to| {
            (0..4).for_each(|path| fabric.set_fault(path, Fault::None));
            until("all lanes are up", || {
                let statuses = near.status(to);
                let mut lanes = statuses.iter().flat_map(|status| &status.lanes);
                lanes.all(|(lane, _)| lane.up || lane.spare)
            });
        };
        let fences = stream_through(4, |path, _, _| fabric.set_fault(path, fault), mend);
        assert!(fences > 0);
    });
}

#[test]
fn a_source_is_not_reusable_while_slow_paths_still_read_it() {
    on(Ground::SoftFabric, || {
        const SIZE: usize = 2 << 20;
        let fabric = Fabric::attach().unwrap();
        (0..4).for_each(|path| fabric.set_rate(path, Rate::megabytes_per_second(5.0)));
        let pair = Pair::new(1);
        let (mut near, to) = (pair.near.context(0).unwrap(), pair.to_far.context(0));
        let (source, target) = (holding(&pattern(1, SIZE)), blank(SIZE));
        let exposed = pair.far.expose(&target, Access::Write).unwrap();
        let put = near.put(to, exposed.key().at(0), &[source.all()], None);
        let put = put.unwrap();
        assert!(near.wait_reusable(put, PATIENCE).unwrap());
        source.write(0, &vec![0; SIZE]).unwrap();
        done(&mut near, put);
        assert!(contents(&target) == pattern(1, SIZE));
    });
}

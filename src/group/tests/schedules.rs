//! Runs the schedules of all members together, with no network.

use std::collections::{BTreeSet, HashMap, VecDeque};

use rstest::rstest;

use crate::group::schedule::Algorithm::{self, *};
use crate::group::schedule::{Merge, Schedule, neighbours};

fn sizes() -> impl Iterator<Item = usize> {
    (1..=40).chain([63, 64, 65, 100])
}

/// Each element lists the members that went into it, from left to right.
type Vector = Vec<Vec<usize>>;

struct Member {
    schedule: Schedule,
    index: usize,
    has_sent: bool,
    vector: Vector,
    /// Those that it knows to have begun.
    heard: BTreeSet<usize>,
    sent_elements: usize,
}

/// A send ends only when it is received, as a large one does, so a deadlock would show.
fn play(algorithm: Algorithm, members: usize, elements: usize) -> Vec<Member> {
    let member = |me| Member {
        schedule: Schedule {
            algorithm,
            members,
            me,
            elements,
        },
        index: 0,
        has_sent: false,
        vector: vec![vec![me]; elements],
        heard: [me].into(),
        sent_elements: 0,
    };
    let mut all: Vec<_> = (0..members).map(member).collect();
    let mut wires = HashMap::<_, VecDeque<(_, Vector, BTreeSet<usize>)>>::new();
    let mut taken = vec![None; members];
    let known: Vec<_> = (0..members).map(|me| neighbours(members, me)).collect();
    let mut has_moved = true;
    while std::mem::take(&mut has_moved) {
        for (me, member) in all.iter_mut().enumerate() {
            let Some(step) = member.schedule.step(member.index) else {
                continue;
            };
            if let Some(part) = step.send.clone().filter(|_| !member.has_sent) {
                assert!(known[me].contains(&part.member) && known[part.member].contains(&me));
                let elements = member.vector[part.range.clone()].to_vec();
                member.sent_elements += elements.len();
                let wire = wires.entry((me, part.member)).or_default();
                wire.push_back((part.range, elements, member.heard.clone()));
                (member.has_sent, has_moved) = (true, true);
            }
            if let Some((part, _)) = step.receive.as_ref().filter(|_| taken[me].is_none()) {
                taken[me] = wires.entry((part.member, me)).or_default().pop_front();
                if taken[me].is_none() {
                    continue;
                }
                has_moved = true;
            }
            if (step.send).is_some_and(|part| !wires[&(me, part.member)].is_empty()) {
                continue;
            }
            if let Some(((part, merge), message)) = step.receive.zip(taken[me].take()) {
                let (range, elements, heard) = message;
                assert_eq!(range, part.range);
                member.heard.extend(heard);
                for (own, theirs) in member.vector[range].iter_mut().zip(elements) {
                    *own = match merge {
                        Merge::Replace => theirs,
                        Merge::Before => [theirs, own.clone()].concat(),
                        Merge::After => [own.clone(), theirs].concat(),
                    };
                }
            }
            member.index += 1;
            (member.has_sent, has_moved) = (false, true);
        }
    }
    for member in &all {
        assert_eq!(member.schedule.step(member.index), None, "a deadlock");
        assert_eq!(member.heard.len(), members, "it ended too early");
    }
    assert!(wires.values().all(VecDeque::is_empty));
    all
}

#[test]
fn a_barrier_hears_from_everyone_in_the_fewest_steps() {
    for members in sizes().chain([257]) {
        for member in play(Dissemination, members, 0) {
            assert_eq!(1 << member.index, members.next_power_of_two());
        }
    }
}

#[rstest]
fn operands_keep_the_order_of_the_ranks(#[values(Doubling, Halving)] algorithm: Algorithm) {
    for (members, elements) in sizes().flat_map(|size| [0, 1, 5, 37].map(|count| (size, count))) {
        let expected = vec![Vec::from_iter(0..members); elements];
        for member in play(algorithm, members, elements) {
            assert_eq!(member.vector, expected, "{members} members");
        }
    }
}

#[test]
fn a_ring_gives_everyone_each_operand_once_in_the_same_order() {
    for (members, elements) in (1..=20).flat_map(|size| [1, 5, 37].map(|count| (size, count))) {
        let all = play(Ring, members, elements);
        assert!(all.iter().all(|member| member.vector == all[0].vector));
        for mut operands in all[0].vector.clone() {
            operands.sort_unstable();
            assert_eq!(operands, Vec::from_iter(0..members));
        }
    }
}

#[test]
fn large_vectors_send_no_more_than_they_must() {
    for members in 2..=17 {
        let algorithm = Algorithm::for_allreduce(members, 1 << 20, true);
        for member in play(algorithm, members, 4 * members) {
            assert_eq!(member.sent_elements, 2 * 4 * (members - 1));
        }
        assert_ne!(Algorithm::for_allreduce(members, 1 << 20, false), Ring);
    }
}

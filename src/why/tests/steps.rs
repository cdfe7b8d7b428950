//! Jobs that go on from step to step.

use std::thread;
use std::time::Duration;

use super::{Half, who};
use crate::clock::{MILLISECOND, Nanos, Stamp};
use crate::proto::Posture;
use crate::telemetry::live::Awaited;
use crate::why::clues::Clues;
use crate::why::verdict::judge;
use crate::why::{WINDOW, Watch};
use Role::*;

#[derive(Clone, Copy, PartialEq)]
enum Role {
    Moving,
    /// It has sent its part, and waits for its peer.
    Ready,
    /// It has posted and not sent, as inside a tree or with a late GPU.
    Mute,
    Idle,
}

/// Four ranks on machines of `each`. `roles` gives theirs in each millisecond, and `peer` stopped first.
fn watch(each: usize, peer: usize, roles: impl Fn(Nanos) -> [Role; 4]) -> [Watch; 4] {
    let first = Stamp::now();
    thread::sleep(Duration::from_millis(50));
    let (sent_at, late) = (Stamp::now(), Stamp::now());
    let mut ranks = [0, 1, 2, 3].map(|rank| {
        let link = |sends| Half::new(who(rank, each), who(peer, each), sends, None).link;
        let acted_at = if rank == peer { first } else { sent_at };
        let sender = Posture {
            acted_at,
            ..Posture::default()
        };
        let postures = [sender, Posture::default()];
        (
            Watch::new([true, false].map(link).into_iter().zip(postures)),
            postures,
        )
    });
    for time in 1..=WINDOW / MILLISECOND {
        for ((watch, postures), role) in ranks.iter_mut().zip(roles(time)) {
            postures
                .iter_mut()
                .for_each(|it| it.pieces += u64::from(role == Moving));
            postures[1].wait = match role {
                Ready => Some((Awaited::Data, first)),
                Mute => Some((Awaited::Data, late)),
                Moving | Idle => None,
            };
            watch.sample(*postures, time * MILLISECOND);
        }
    }
    ranks.map(|it| it.0)
}

fn named(peer: usize, roles: impl Fn(Nanos) -> [Role; 4]) -> Option<(u32, bool)> {
    verdict(1, watch(1, peer, roles))
}

/// The rank that is named, and whether that is sure.
fn verdict(each: usize, watches: [Watch; 4]) -> Option<(u32, bool)> {
    let mut clues = Clues::default();
    for (rank, watch) in watches.iter().enumerate() {
        let own = watch.finish(&who(rank, each), each > 1, WINDOW, Stamp::age);
        clues.add(own, 0, 0);
    }
    let first = judge(&clues).findings.into_iter().next()?;
    Some((first.rank?, first.sure))
}

/// Steps of 110 ms that each end with a stall.
fn steps(stall: Nanos, roles: [Role; 4]) -> impl Fn(Nanos) -> [Role; 4] {
    move |time| match time % 110 >= 110 - stall {
        true => roles,
        false => [Moving; 4],
    }
}

#[test]
fn a_rank_that_is_a_little_late_in_every_step_is_named() {
    for role in [Mute, Idle] {
        assert_eq!(
            named(2, steps(35, [Ready, Ready, role, Ready])),
            Some((2, true))
        );
    }
}

#[test]
fn a_rank_that_is_late_once_is_not_surely_late_in_every_step() {
    let pause = |length: Nanos| {
        named(2, |time| match (500..500 + length).contains(&time) {
            true => [Ready, Ready, Idle, Ready],
            false => [Moving; 4],
        })
    };
    assert_eq!([pause(300), pause(600)], [None, Some((2, false))]);
}

#[test]
fn ranks_that_all_compute_between_steps_are_not() {
    for role in [Mute, Idle] {
        assert_eq!(named(2, steps(90, [role; 4])), None);
    }
}

#[test]
fn inside_a_tree_it_takes_longer_stalls() {
    let tree = [Mute, Ready, Mute, Ready];
    assert_eq!(named(2, steps(35, tree)), None);
    for late in [0, 2] {
        assert_eq!(named(late, steps(70, tree)), Some((late as u32, false)));
    }
}

#[test]
fn a_rank_that_explains_little_of_the_waiting_is_not_named() {
    let roles = |time| match time % 110 {
        ..35 => [Ready, Ready, Mute, Ready],
        35..90 => [Ready, Ready, Moving, Moving],
        _ => [Moving; 4],
    };
    assert_eq!(named(2, roles), None);
}

#[test]
fn a_rest_after_training_is_no_stall() {
    let roles = |time| match time {
        ..1000 => steps(40, [Mute, Ready, Mute, Ready])(time),
        _ => [Idle; 4],
    };
    assert_eq!(named(2, roles), None);
}

#[test]
fn of_two_idle_ranks_on_a_machine_it_is_the_one_that_is_awaited() {
    let mut watches = watch(2, 0, steps(70, [Idle, Idle, Ready, Ready]));
    assert_eq!(
        watches.each_mut().map(Watch::take_awaited),
        [vec![], vec![], vec![1], vec![1]]
    );
    watches[1].on_awaited(0);
    assert_eq!(verdict(2, watches), Some((1, false)));
}

//! Jobs that go on from step to step.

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

/// The rank that is named among four, on machines of `each`. All wait for `peer`, if they wait, and `roles`
/// gives theirs in each millisecond.
fn named(each: usize, peer: usize, roles: impl Fn(Nanos) -> [Role; 4]) -> Option<u32> {
    let (early, late) = (Stamp::default(), Stamp::now());
    let mut is_awaited = false;
    let mut watches = [0, 1, 2, 3].map(|rank| {
        let link = |sends| Half::new(who(rank, each), who(peer, each), sends, None).link;
        let mut watch = Watch::new([true, false].map(|it| (link(it), Posture::default())));
        let (mut postures, mut pieces) = ([Posture::default(); 2], 0);
        for time in 1..=WINDOW / MILLISECOND {
            let role = roles(time)[rank];
            pieces += u64::from(role == Moving);
            let [sender, receiver] = &mut postures;
            (sender.pieces, receiver.pieces) = (pieces, pieces);
            receiver.wait = match role {
                Ready => Some((Awaited::Data, early)),
                Mute => Some((Awaited::Data, late)),
                Moving | Idle => None,
            };
            watch.sample(postures, time * MILLISECOND);
            is_awaited |= !watch.take_awaited().is_empty();
        }
        watch
    });
    if is_awaited {
        watches[peer].on_awaited(0);
    }
    let mut clues = Clues::default();
    for (rank, watch) in watches.iter().enumerate() {
        let own = watch.finish(&who(rank, each), each > 1, WINDOW, Stamp::age);
        clues.add(own, 0, 0);
    }
    judge(&clues).findings.first()?.rank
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
        assert_eq!(named(1, 2, steps(35, [Ready, Ready, role, Ready])), Some(2));
    }
}

#[test]
fn a_rank_that_is_late_once_is_not() {
    let roles = |time| match time {
        500..800 => [Ready, Ready, Idle, Ready],
        _ => [Moving; 4],
    };
    assert_eq!(named(1, 2, roles), None);
}

#[test]
fn ranks_that_all_compute_between_steps_are_not() {
    for role in [Mute, Idle] {
        assert_eq!(named(1, 2, steps(90, [role; 4])), None);
    }
}

#[test]
fn inside_a_tree_it_takes_longer_stalls() {
    let tree = [Mute, Ready, Mute, Ready];
    assert_eq!(named(1, 2, steps(35, tree)), None);
    assert_eq!(named(1, 2, steps(70, tree)), Some(2));
}

#[test]
fn a_rest_after_training_is_no_stall() {
    let roles = |time| match time {
        ..1000 => steps(35, [Mute, Ready, Mute, Ready])(time),
        _ => [Idle; 4],
    };
    assert_eq!(named(1, 2, roles), None);
}

#[test]
fn of_two_idle_ranks_on_a_machine_it_is_the_one_that_is_awaited() {
    for late in [0, 1] {
        let roles = steps(70, [Idle, Idle, Ready, Ready]);
        assert_eq!(named(2, late, roles), Some(late as u32));
    }
}

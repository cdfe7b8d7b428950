//! What the simulator's faithful lanes never bring about.

mod lanes;

use lanes::{Posts, Scripted};
use rstest::rstest;

use super::*;
use crate::clock::{MICROSECOND, MILLISECOND, SECOND};
use crate::error::error;
use crate::memory::{Arena, Buffer};
use crate::schedule::LaneFacts;
use crate::settings::Settings;

fn config(spare_lanes: usize) -> Config {
    Config {
        name: "scripted".into(),
        failover: true,
        spare_lanes,
        outage_timeout: 300 * SECOND,
        rebuilds: Arc::default(),
    }
}

/// The lanes that an upkeep asks for.
fn builds(sender: &mut Sender<Scripted>) -> Vec<LaneId> {
    sender.upkeep();
    let outputs = sender.common().outputs.drain(..);
    let build = |output| match output {
        Output::Build(id) => Some(id),
        _ => None,
    };
    outputs.filter_map(build).collect()
}

fn sender(lanes: usize, spare: usize) -> Sender<Scripted> {
    let facts = LaneFacts {
        megabits: vec![100_000; lanes + spare],
        piece_cost: MICROSECOND,
        smallest_piece: 0,
        hashes_lanes: false,
    };
    let scheduler = Scheduler::new(&Settings::with(&[]).0, &facts);
    let mut sender = Sender::new(Scripted::new(lanes + spare), scheduler, config(spare)).unwrap();
    for id in builds(&mut sender) {
        sender.handle(Input::Built(id, (), String::new()));
        sender.handle(Input::Note(Note::Ready(id)));
    }
    sender.upkeep();
    assert!(sender.is_ready().unwrap());
    sender
}

fn buffer_in(memory: &Arena) -> Buffer {
    Buffer {
        span: memory.span(),
        ..Buffer::default()
    }
}

#[test]
#[should_panic = "a lane delivers only what was posted"]
fn a_piece_that_waits_for_room_is_never_taken_as_delivered() {
    let mut sender = sender(1, 0);
    sender.common().lanes.posts = Posts::FindNoRoom;
    let request = sender.send(Buffer::default(), 0).unwrap().unwrap();
    sender.common().lanes.deliveries.push(0);
    let _ = sender.test(request, |_, _| {});
}

/// A small message is posted in line, and a large one is timed first.
#[rstest]
fn a_piece_that_is_not_taken_ends_the_usual_sends(
    #[values(64, 4096)] size: usize,
    #[values(Posts::Taken, Posts::Refused, Posts::FindNoRoom)] posts: Posts,
) {
    let (mut sender, memory) = (sender(1, 0), Arena::new(size).unwrap());
    let first = sender.send(buffer_in(&memory), 0).unwrap().unwrap();
    sender.common().lanes.deliver_one_each();
    assert!(sender.test(first, |_, _| {}).unwrap());

    sender.common().lanes.posts = posts;
    let second = sender.send_usual(buffer_in(&memory), 0);
    assert!(matches!(second, Glance::Only(_)));
    let is_allowed = sender.common().allowance.allows_posts();
    assert_eq!(is_allowed, posts == Posts::Taken);
}

#[rstest]
fn a_credit_that_is_not_taken_ends_the_usual_receives(
    #[values(Posts::Taken, Posts::Refused, Posts::FindNoRoom)] posts: Posts,
) {
    let mut receiver = Receiver::new(Scripted::new(1), config(0)).unwrap();
    let id = LaneId { lane: 0, epoch: 1 };
    receiver.handle(Input::Built(id, (), String::new()));
    receiver.handle(Input::Note(Note::Open(id)));
    let first = receiver.receive(&[(Buffer::default(), 0)]).unwrap();
    assert!(receiver.test(first.unwrap(), |_, _| {}).unwrap());

    receiver.common().lanes.posts = posts;
    assert!(receiver.receive_usual(Buffer::default(), 0).is_some());
    let is_allowed = receiver.common().allowance.allows_posts();
    assert_eq!(is_allowed, posts == Posts::Taken);
}

#[test]
fn spare_lanes_that_never_come_up_hold_nothing_up_and_are_seldom_tried() {
    const STEP: Nanos = 10 * MILLISECOND;
    let (mut sender, memory) = (sender(2, 2), Arena::new(4096).unwrap());
    let (mut requests, mut attempts) = (Vec::new(), Vec::new());
    for step in 1..3000 {
        while requests.len() < 8 {
            requests.push(sender.send(buffer_in(&memory), 0).unwrap().unwrap());
        }
        sender.common().lanes.now = step * STEP;
        sender.common().lanes.deliver_one_each();
        requests.retain(|&request| !sender.test(request, |_, _| {}).unwrap());
        assert!(requests.len() < 8, "nothing finished in step {step}");
        for id in builds(&mut sender) {
            sender.handle(Input::BuildFailed(id, error!(System, "no descriptor")));
            attempts.push((step * STEP, id.lane));
        }
    }
    // The trial is given up within five seconds, and then each is tried every ten.
    attempts.retain(|&(time, _)| time > 5 * SECOND);
    let mut lanes: Vec<_> = attempts.iter().map(|&(_, lane)| lane).collect();
    lanes.sort_unstable();
    assert_eq!(lanes, [2, 2, 3, 3], "{attempts:?}");
}

//! A half over a NIC that does what a test tells it to, also what no NIC should.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::rc::Rc;

use super::lane::Role;
use super::model::{Context, ModelLanes, ModelNic};
use super::nic::Shape;
use crate::clock::{MILLISECOND, Nanos, SECOND, VIRTUAL_TIME, now};
use crate::error::error;
use crate::memory::{Buffer, Span};
use crate::proto::{
    Config, FIRST_CREDIT, Half, Input, LaneId, Note, Output, Receiver, Request, Sender, Target,
};
use crate::schedule::{LaneFacts, Scheduler, Widths};
use crate::settings::Settings;

/// With the ids of its signalled requests that have not been acknowledged.
type Wire = (Rc<Context>, Rc<RefCell<VecDeque<u64>>>);

struct Rig {
    sender: Sender<ModelLanes>,
    nic: Rc<ModelNic>,
    wires: Vec<Wire>,
    credit: u32,
}

impl Rig {
    fn new(lanes: usize, spare_lanes: usize) -> Self {
        VIRTUAL_TIME.set(Some(0));
        let facts = LaneFacts::of_queue_pairs(vec![100_000; lanes + spare_lanes], false);
        let scheduler = Scheduler::new(&Settings::with(&[]).0, &facts).on_demand(Widths {
            most: lanes + spare_lanes,
            places: lanes + spare_lanes,
            ..Widths::fixed(lanes)
        });
        let nic = ModelNic::new(Shape::ideal(lanes + spare_lanes));
        let mut rig = Self {
            sender: Sender::new(
                nic.lanes(),
                scheduler,
                Config::alone("scripted", lanes, lanes + spare_lanes),
            )
            .unwrap(),
            nic,
            wires: Vec::new(),
            credit: FIRST_CREDIT,
        };
        for id in rig.builds() {
            let wire: Wire = (Context::new(&rig.nic), Rc::default());
            let signals = wire.1.clone();
            let transmit = move |work: super::model::Work| signals.borrow_mut().extend(work.signal);
            let lane = wire.0.lane(id, Role::Sender, u32::MAX, transmit);
            rig.sender
                .handle(Input::Built(id, lane, Default::default()), 0);
            rig.sender.handle(Input::Note(Note::Ready(id)), 0);
            rig.wires.push(wire);
        }
        // A first probe has two parts.
        (0..2).for_each(|_| rig.acknowledge_one_each());
        rig.tick();
        assert!(rig.sender.is_ready().unwrap());
        rig
    }

    fn tick(&mut self) -> Vec<Output<<ModelLanes as crate::proto::Lanes>::Lane>> {
        self.sender.tick(now());
        std::mem::take(&mut self.sender.common_mut().outputs)
    }

    fn builds(&mut self) -> Vec<LaneId> {
        let build = |output| match output {
            Output::Build(order) => Some(order.id),
            _ => None,
        };
        self.tick().into_iter().filter_map(build).collect()
    }

    fn acknowledge_one_each(&self) {
        for (context, signals) in &self.wires {
            (signals.borrow_mut().pop_front()).inspect(|&id| context.on_acknowledged(id));
        }
    }

    fn send(&mut self) -> Request {
        let target = Target {
            size: u32::MAX,
            ..Target::default()
        };
        self.nic
            .control
            .store_credit(self.credit, [target].into_iter());
        self.credit = self.credit.wrapping_add(1);
        let buffer = Buffer {
            // SAFETY: no wire here reads it.
            span: unsafe { Span::new(1 << 20, 4096) },
            ..Buffer::default()
        };
        self.sender.send(buffer, 0).unwrap().unwrap()
    }

    fn test(&mut self, request: Request) -> crate::Result<bool> {
        self.sender.test(request, |_, _| {})
    }
}

#[test]
#[should_panic = "a lane delivers only what was posted"]
fn a_piece_that_waits_for_room_is_never_taken_as_delivered() {
    // Its grants run out, and the last piece waits.
    let mut rig = Rig::new(1, 0);
    for _ in 1..rig.nic.shape.depth {
        let request = rig.send();
        rig.acknowledge_one_each();
        assert!(rig.test(request).unwrap());
    }
    let waiting = rig.send();
    rig.wires[0].0.on_acknowledged(1 << 16);
    let _ = rig.test(waiting);
}

#[test]
fn a_fence_is_said_only_once_the_lane_has_stopped() {
    let mut rig = Rig::new(1, 0);
    let request = rig.send();
    rig.wires[0].0.fail();
    assert!(!rig.test(request).unwrap());
    assert!(rig.sender.needs_tick());
    let [Output::Stop(id, _)] = rig.tick()[..] else {
        panic!("the lane is not stopped, or something is said first");
    };
    VIRTUAL_TIME.set(Some(SECOND));
    assert!(rig.tick().is_empty());
    rig.sender.handle(Input::Stopped(id, Ok(())), now());
    assert!(matches!(rig.tick()[..], [Output::Note(Note::Fence(fenced, _))] if fenced == id));
}

#[test]
fn an_error_gives_a_buffer_back_only_once_every_lane_has_stopped() {
    let mut rig = Rig::new(2, 0);
    let request = rig.send();
    rig.sender
        .common_mut()
        .break_down(error!(Remote, "on purpose"));
    for output in rig.tick() {
        if let Output::Stop(id, _) = output {
            assert!(!rig.test(request).unwrap());
            rig.sender.handle(Input::Stopped(id, Ok(())), now());
        }
    }
    assert_eq!(rig.test(request).unwrap_err().to_string(), "on purpose");
}

#[test]
fn spare_lanes_that_never_come_up_hold_nothing_up_and_are_soon_given_up() {
    const STEP: Nanos = 10 * MILLISECOND;
    let mut rig = Rig::new(2, 2);
    let (mut requests, mut attempts) = (Vec::new(), Vec::new());
    for step in 1..3000 {
        (0..2).for_each(|lane| _ = rig.nic.control.store_grant(lane, 1, 1 << 20));
        while requests.len() < 8 {
            requests.push(rig.send());
        }
        VIRTUAL_TIME.set(Some(step * STEP));
        // Probes are answered in passing.
        for (context, signals) in &rig.wires {
            while let Some(id) = signals.borrow_mut().pop_front() {
                context.on_acknowledged(id);
                if super::lane::RequestId(id).is_for(super::lane::Purpose::Piece) {
                    break;
                }
            }
        }
        requests.retain(|&request| !rig.test(request).unwrap());
        assert!(requests.len() < 8, "nothing finished in step {step}");
        // The receiver has room for whatever is asked.
        (1..4).for_each(|serial| {
            rig.sender
                .handle(Input::Note(Note::Allow(serial, 4)), now())
        });
        for id in rig.builds() {
            let failed = Input::BuildFailed(id, error!(System, "no descriptor"));
            rig.sender.handle(failed, now());
            attempts.push((step * STEP, id.lane));
        }
    }
    let last = attempts.last().map(|&(time, _)| time);
    assert!(last.is_some_and(|time| time < 5 * SECOND), "{attempts:?}");
}

#[test]
fn credits_wait_only_for_a_host_that_tests_between_posts_and_is_not_waiting() {
    let (nic, id) = (ModelNic::new(Shape::ideal(1)), LaneId { lane: 0, epoch: 1 });
    let (mut receiver, context) = (
        Receiver::new(nic.lanes(), Config::alone("scripted", 1, 1)),
        Context::new(&nic),
    );
    let writes = Rc::new(RefCell::new(Vec::new()));
    let seen = writes.clone();
    let transmit = move |work: super::model::Work| seen.borrow_mut().push(work.length.div_ceil(64));
    let lane = context.lane(id, Role::Receiver, u32::MAX, transmit);
    receiver.handle(Input::Built(id, lane, Default::default()), 0);
    receiver.handle(Input::Note(Note::Open(id)), 0);
    let post = |receiver: &mut Receiver<_>| {
        let request = receiver.receive([Ok((Buffer::default(), 0))].into_iter());
        request.unwrap().unwrap()
    };

    let mut open = VecDeque::from_iter((0..8).map(|_| post(&mut receiver)));
    assert_eq!(writes.take(), [1; 8]);
    for credit in FIRST_CREDIT..FIRST_CREDIT + 11 {
        context.on_immediate(super::immediate::encode(credit, 0, 1), 0);
        assert!(receiver.test(open.pop_front().unwrap(), |_, _| {}).unwrap());
        open.push_back(post(&mut receiver));
    }
    assert_eq!(writes.take(), [4, 4]);
    assert!(!receiver.test(open[0], |_, _| {}).unwrap());
    assert_eq!(writes.take(), [3]);
}

#[test]
fn a_grant_never_leaves_before_the_last_has_arrived() {
    let (nic, id) = (ModelNic::new(Shape::ideal(1)), LaneId { lane: 0, epoch: 1 });
    let mut receiver = Receiver::new(nic.lanes(), Config::alone("scripted", 1, 1));
    let (context, signals) = (Context::new(&nic), Rc::new(RefCell::new(Vec::new())));
    let seen = signals.clone();
    let transmit = move |work: super::model::Work| {
        let grants = [work.signal].into_iter().filter(|_| work.length == 8);
        seen.borrow_mut().extend(grants);
    };
    let lane = context.lane(id, Role::Receiver, u32::MAX, transmit);
    receiver.handle(Input::Built(id, lane, Default::default()), 0);
    receiver.handle(Input::Note(Note::Open(id)), 0);
    let mut credits = (0..).map(|nth| FIRST_CREDIT.wrapping_add(nth));
    let mut exchange = |count| {
        for credit in credits.by_ref().take(count) {
            let request = receiver.receive([Ok((Buffer::default(), 0))].into_iter());
            assert!(context.on_immediate(super::immediate::encode(credit, 0, 1), 0));
            assert!(receiver.test(request.unwrap().unwrap(), |_, _| {}).unwrap());
        }
    };
    exchange(nic.shape.depth);
    let [Some(first)] = signals.take()[..] else {
        panic!("two grants are in flight, or one that will never be known to have arrived");
    };
    context.on_acknowledged(first);
    exchange(1);
    assert_eq!(signals.take().len(), 1);
}

#[test]
fn a_lane_gets_its_turn_while_another_was_silent_for_long_too() {
    let fenced_after = |others_silence: Nanos| {
        let mut rig = Rig::new(2, 0);
        (0..2).for_each(|_| _ = rig.send());
        assert!(rig.wires.iter().all(|wire| wire.1.borrow().len() == 1));
        (0..1000).find(|millis| {
            VIRTUAL_TIME.set(Some(millis * MILLISECOND));
            let (context, signals) = &rig.wires[1];
            if *millis >= others_silence {
                (signals.take().into_iter()).for_each(|id| context.on_acknowledged(id));
            }
            (rig.tick().iter()).any(|output| matches!(output, Output::Stop(..)))
        })
    };
    assert!(matches!(fenced_after(1), Some(32..=40)));
    assert!(matches!(fenced_after(100), Some(396..=410)));
}

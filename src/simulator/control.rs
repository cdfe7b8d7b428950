//! A half's control plane: it speaks on the socket, and builds and stops lanes.

use std::collections::BTreeMap;

use super::firmware::{DESTROY, JOIN, MAKE};
use super::model::Model;
use super::network::Lane;
use super::socket::Frame;
use super::world::{Place, RECEIVER, Shared, Thread, World};
use crate::clock::Nanos;
use crate::error::error;
use crate::proto::{Ends, Input, LaneId, Order, Output, SocketState};
use crate::runtime::{ControlPlane, Wake};

pub struct Threads(pub Shared, pub Place);

impl Wake for Threads {
    fn wake_monitor(&self) {
        self.0.borrow_mut().stir_monitor(self.1);
    }

    fn wake_host(&self) {
        self.0.borrow_mut().stir_host(self.1);
    }
}

/// What ends at a later time. A number is a wire.
enum Task<Lane> {
    Dial(usize),
    Make(Order, usize),
    Answer(LaneId, usize),
    Join(usize),
    /// The lane goes on working until then.
    Stop(LaneId, Lane),
}

pub struct Control<M: Model> {
    world: Shared,
    place: Place,
    socket: SocketState,
    /// For each lane, the sender's unanswered offer, or the last that the receiver answered.
    offers: BTreeMap<usize, (LaneId, usize)>,
    tasks: Vec<(Nanos, Task<M::Lane>)>,
    timer: Nanos,
}

impl<M: Model> Drop for Control<M> {
    fn drop(&mut self) {
        if !std::thread::panicking() {
            self.world.borrow_mut().leave(self.place);
        }
    }
}

impl<M: Model> Control<M> {
    pub fn new(world: Shared, place: Place) -> Self {
        Self {
            world,
            place,
            socket: SocketState::Up,
            offers: BTreeMap::new(),
            tasks: Vec::new(),
            timer: 0,
        }
    }

    fn built(&self, world: &World, wire: usize) -> Input<M::Lane> {
        let end = Lane {
            world: self.world.clone(),
            wire,
            side: self.place.side,
        };
        let wire = &world.wires[wire];
        let ends = Ends {
            words: format!("path {}", wire.path),
            label: wire.label,
        };
        Input::Built(wire.id, M::lane(world, end), ends)
    }

    fn after_commands(&mut self, world: &mut World, commands: u64, task: Task<M::Lane>) {
        let done = world.run_commands(self.place.side, commands);
        self.tasks.push((done, task));
    }

    fn begin(&mut self, world: &mut World, order: Order, inputs: &mut Vec<Input<M::Lane>>) {
        let odds = world.fabric.failing_builds;
        if odds > 0 && world.dice.one_in(odds) {
            return inputs.push(Input::BuildFailed(order.id, error!(System, "no resources")));
        }
        let wire = world.add_wire(self.place.connection, &order, M::IS_STREAM);
        if M::IS_STREAM {
            let connected = world.now + 2 * world.path_of(wire).delay;
            self.tasks.push((connected, Task::Dial(wire)));
            inputs.push(self.built(world, wire));
        } else {
            self.after_commands(world, MAKE, Task::Make(order, wire));
        }
    }

    fn on_frame(&mut self, world: &mut World, frame: Frame, inputs: &mut Vec<Input<M::Lane>>) {
        match frame {
            Frame::Note(note) => inputs.push(Input::Note(note)),
            Frame::Offer(id, wire) => {
                let latest = self.offers.get(&id.lane).map_or(0, |(id, _)| id.epoch);
                let is_answering =
                    |(_, task): &(_, _)| matches!(task, Task::Answer(it, _) if *it == id);
                if id.epoch > latest {
                    self.offers.insert(id.lane, (id, wire));
                    self.after_commands(world, MAKE + JOIN, Task::Answer(id, wire));
                } else if id.epoch == latest && !self.tasks.iter().any(is_answering) {
                    world.say(self.place, Frame::Answer(id, wire));
                }
            }
            Frame::Answer(id, wire) if self.offers.get(&id.lane) == Some(&(id, wire)) => {
                self.offers.remove(&id.lane);
                self.after_commands(world, JOIN, Task::Join(wire));
            }
            Frame::Answer(..) => {}
        }
    }

    fn finish(&mut self, task: Task<M::Lane>, inputs: &mut Vec<Input<M::Lane>>) {
        if let Task::Stop(id, lane) = task {
            drop(lane);
            return inputs.push(Input::Stopped(id, Ok(())));
        }
        let shared = self.world.clone();
        let (world, connection) = (&mut *shared.borrow_mut(), self.place.connection);
        match task {
            Task::Dial(wire) => {
                let is_sound = world.is_sound(wire);
                let has_arrived = is_sound || !world.end(wire, RECEIVER).unread.is_empty();
                if has_arrived && !world.sockets[connection].gone[RECEIVER] {
                    world.sockets[connection].callers.push(wire);
                    world.stir_monitor(self.place.peer());
                } else {
                    world.reset(wire, RECEIVER);
                }
            }
            Task::Make(order, wire) if order.is_wanted() => {
                self.offers.insert(order.id.lane, (order.id, wire));
                world.say(self.place, Frame::Offer(order.id, wire));
            }
            Task::Answer(id, wire) => {
                inputs.push(self.built(world, wire));
                world.say(self.place, Frame::Answer(id, wire));
            }
            Task::Join(wire) => inputs.push(self.built(world, wire)),
            Task::Make(..) | Task::Stop(..) => {}
        }
    }
}

impl<M: Model> ControlPlane<Input<M::Lane>, Output<M::Lane>> for Control<M> {
    fn timer(&self) -> Nanos {
        self.timer
    }

    fn exchange(&mut self, outputs: Vec<Output<M::Lane>>) -> Vec<Input<M::Lane>> {
        let (side, shared) = (["sender", "receiver"][self.place.side], self.world.clone());
        let (mut inputs, now) = (Vec::new(), shared.borrow().now);
        for output in outputs {
            let world = &mut *shared.borrow_mut();
            match output {
                Output::Note(note) => {
                    log::debug!("the {side} says {note:?}");
                    world.say(self.place, Frame::Note(note));
                }
                Output::Build(order) => self.begin(world, order, &mut inputs),
                Output::Stop(id, lane) => self.after_commands(world, DESTROY, Task::Stop(id, lane)),
                Output::Alarm | Output::Weights(_) => {}
            }
        }
        let due: Vec<_> = self.tasks.extract_if(.., |task| task.0 <= now).collect();
        (due.into_iter()).for_each(|(_, task)| self.finish(task, &mut inputs));

        let world = &mut *shared.borrow_mut();
        let news = world.listen(self.place);
        if self.place.side == RECEIVER {
            let callers = std::mem::take(&mut world.sockets[self.place.connection].callers);
            inputs.extend(callers.into_iter().map(|wire| self.built(world, wire)));
        } else if news.renewed {
            for &(id, wire) in self.offers.values() {
                world.say(self.place, Frame::Offer(id, wire));
            }
        }
        for frame in news.frames {
            self.on_frame(world, frame, &mut inputs);
        }
        if std::mem::replace(&mut self.socket, news.link) != news.link {
            log::debug!("the {side}'s socket is {:?}", news.link);
            inputs.push(Input::Socket(news.link));
        }
        let timer = self.tasks.iter().map(|task| task.0).chain(news.timer).min();
        // These stand for events on descriptors, which are not rounded as the monitor's timers are.
        timer.inspect(|&timer| world.wake(self.place, Thread::Monitor, timer));
        self.timer = timer.unwrap_or(Nanos::MAX);
        inputs
    }
}

//! A half's control plane: it speaks on the socket, and builds and stops lanes.

use std::collections::BTreeMap;

use super::model::Model;
use super::network::{Fault, Lane};
use super::socket::Frame;
use super::world::{Place, RECEIVER, Shared, Thread, World};
use crate::clock::{MILLISECOND, Nanos};
use crate::error::error;
use crate::proto::{Input, LaneId, Output, SocketState};
use crate::runtime::{ControlPlane, Wake};

const DIAL_TIME: Nanos = 900 * MILLISECOND;

pub struct Threads(pub Shared, pub Place);

impl Wake for Threads {
    fn wake_monitor(&self) {
        self.0.borrow_mut().stir_monitor(self.1);
    }

    fn wake_host(&self) {
        self.0.borrow_mut().stir_host(self.1);
    }
}

pub struct Control<M: Model> {
    world: Shared,
    place: Place,
    socket: SocketState,
    /// For each lane, the sender's unanswered offer, or the last that the receiver answered.
    offers: BTreeMap<usize, (LaneId, usize)>,
    /// When each dial ends, its wire, and whether it got through.
    dials: Vec<(Nanos, usize, bool)>,
    /// Lanes that go on working until then.
    stops: Vec<(Nanos, LaneId, M::Lane)>,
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
            dials: Vec::new(),
            stops: Vec::new(),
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
        Input::Built(wire.id, M::lane(world, end), format!("path {}", wire.path))
    }

    fn begin(&mut self, world: &mut World, id: LaneId, inputs: &mut Vec<Input<M::Lane>>) {
        let odds = world.fabric.failing_builds;
        if odds > 0 && world.dice.one_in(odds) {
            return inputs.push(Input::BuildFailed(id, error!(System, "no resources")));
        }
        let wire = world.add_wire(self.place.connection, id, M::IS_STREAM);
        if M::IS_STREAM {
            let path = world.path_of(wire);
            let connects = path.fault == Fault::None && 2 * path.delay < DIAL_TIME;
            let time = if connects { 2 * path.delay } else { DIAL_TIME };
            self.dials.push((world.now + time, wire, connects));
        } else {
            self.offers.insert(id.lane, (id, wire));
            world.say(self.place, Frame::Offer(id, wire));
        }
    }

    fn on_frame(&mut self, world: &mut World, frame: Frame, inputs: &mut Vec<Input<M::Lane>>) {
        match frame {
            Frame::Note(note) => inputs.push(Input::Note(note)),
            Frame::Offer(id, wire) => {
                let latest = self.offers.get(&id.lane).map_or(0, |(id, _)| id.epoch);
                if id.epoch > latest {
                    self.offers.insert(id.lane, (id, wire));
                    inputs.push(self.built(world, wire));
                }
                if id.epoch >= latest {
                    world.say(self.place, Frame::Answer(id, wire));
                }
            }
            Frame::Answer(id, wire) if self.offers.get(&id.lane) == Some(&(id, wire)) => {
                self.offers.remove(&id.lane);
                inputs.push(self.built(world, wire));
            }
            Frame::Answer(..) => {}
        }
    }

    fn finish_dials(&mut self, world: &mut World, inputs: &mut Vec<Input<M::Lane>>) {
        let now = world.now;
        let ended: Vec<_> = self.dials.extract_if(.., |dial| dial.0 <= now).collect();
        for (_, wire, connects) in ended {
            let socket = &mut world.sockets[self.place.connection];
            if connects && !socket.gone[RECEIVER] {
                socket.callers.push(wire);
                world.stir_monitor(self.place.peer());
                inputs.push(self.built(world, wire));
            } else {
                let id = world.wires[wire].id;
                inputs.push(Input::BuildFailed(id, error!(System, "cannot connect")));
            }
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
                Output::Build(id) => self.begin(world, id, &mut inputs),
                Output::Stop(id, lane) => self.stops.push((now + world.fabric.stop_time, id, lane)),
                Output::Weights(_) => {}
            }
        }
        let stopped = self.stops.extract_if(.., |stop| stop.0 <= now);
        inputs.extend(stopped.map(|(_, id, _)| Input::Stopped(id, Ok(()))));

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
        self.finish_dials(world, &mut inputs);
        if std::mem::replace(&mut self.socket, news.link) != news.link {
            log::debug!("the {side}'s socket is {:?}", news.link);
            inputs.push(Input::Socket(news.link));
        }
        let timers = self.dials.iter().map(|dial| dial.0).chain(news.timer);
        let timer = timers.chain(self.stops.iter().map(|stop| stop.0)).min();
        // These stand for events on descriptors, which are not rounded as the monitor's timers are.
        timer.inspect(|&timer| world.wake(self.place, Thread::Monitor, timer));
        self.timer = timer.unwrap_or(Nanos::MAX);
        inputs
    }
}

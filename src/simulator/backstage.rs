//! Carries out a half's outputs, as `setup` does: speaks on the socket and builds lanes.

use std::collections::BTreeMap;

use super::network::{Fault, Lane};
use super::socket::Frame;
use super::world::{Place, RECEIVER, Shared, World};
use crate::clock::{MILLISECOND, Nanos};
use crate::connection::{Input, Link, Output};
use crate::error::error;
use crate::transport::LaneId;

const DIAL_TIME: Nanos = 900 * MILLISECOND;

pub struct Backstage {
    world: Shared,
    place: Place,
    builds_streams: bool,
    link: Link,
    /// For each lane, the sender's unanswered offer, or the last that the receiver answered.
    offers: BTreeMap<usize, (LaneId, usize)>,
    /// When each dial ends, its wire, and whether it got through.
    dials: Vec<(Nanos, usize, bool)>,
    /// When `exchange` has work even if nothing happens.
    pub timer: Nanos,
}

impl Backstage {
    pub fn new(world: Shared, place: Place, builds_streams: bool) -> Self {
        Self {
            world,
            place,
            builds_streams,
            link: Link::Up,
            offers: BTreeMap::new(),
            dials: Vec::new(),
            timer: 0,
        }
    }

    fn built(&self, world: &World, wire: usize) -> Input<Lane> {
        let lane = Lane {
            world: self.world.clone(),
            wire,
            side: self.place.side,
        };
        let wire = &world.wires[wire];
        Input::Built(wire.id, lane, format!("path {}", wire.path))
    }

    fn begin(&mut self, world: &mut World, id: LaneId, inputs: &mut Vec<Input<Lane>>) {
        let odds = world.fabric.failing_builds;
        if odds > 0 && world.dice.one_in(odds) {
            return inputs.push(Input::BuildFailed(id, error!(System, "no resources")));
        }
        let wire = world.add_wire(self.place.connection, id, self.builds_streams);
        if self.builds_streams {
            let path = world.path_of(wire);
            let connects = path.fault == Fault::None && 2 * path.delay < DIAL_TIME;
            let time = if connects { 2 * path.delay } else { DIAL_TIME };
            self.dials.push((world.now + time, wire, connects));
        } else {
            self.offers.insert(id.lane, (id, wire));
            world.say(self.place, Frame::Offer(id, wire));
        }
    }

    fn on_frame(&mut self, world: &mut World, frame: Frame, inputs: &mut Vec<Input<Lane>>) {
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

    fn finish_dials(&mut self, world: &mut World, inputs: &mut Vec<Input<Lane>>) {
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

    pub fn exchange(&mut self, mut outputs: Vec<Output<Lane>>) -> Vec<Input<Lane>> {
        let side = ["sender", "receiver"][self.place.side];
        outputs.retain(|output| !matches!(output, Output::Discard(_)));
        let shared = self.world.clone();
        let (world, mut inputs) = (&mut *shared.borrow_mut(), Vec::new());
        for output in outputs {
            match output {
                Output::Note(note) => {
                    log::debug!("the {side} says {note:?}");
                    world.say(self.place, Frame::Note(note));
                }
                Output::Build(id) => self.begin(world, id, &mut inputs),
                Output::Discard(_) | Output::Weights(_) => {}
            }
        }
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
        if std::mem::replace(&mut self.link, news.link) != news.link {
            log::debug!("the {side}'s socket is {:?}", news.link);
            inputs.push(Input::Link(news.link));
        }
        let timers = self.dials.iter().map(|dial| dial.0).chain(news.timer);
        self.timer = timers.min().unwrap_or(Nanos::MAX);
        inputs
    }
}

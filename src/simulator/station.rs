//! A half with its host and its monitor, which call it when `setup::turns` would.

use std::cell::RefCell;
use std::rc::Rc;

use super::backstage::Backstage;
use super::network::Lane;
use super::world::{Place, RECEIVER, SENDER, Shared, Thread, World};
use crate::clock::{MILLISECOND, Nanos};
use crate::connection::{Config, Half, Input, Output, Receiver, Sender};
use crate::error::Error;
use crate::schedule::{LaneFacts, Scheduler};
use crate::settings::Settings;
use crate::telemetry::LaneStats;
use crate::transport::{Lanes, ReceiveLanes, SendLanes};

const STANDBY_PACE: Nanos = 25 * MILLISECOND;

pub trait Model: SendLanes<Lane = Lane> + ReceiveLanes {
    /// The cost of a piece, and the smallest message to cut.
    const CUTTING: (Nanos, u32);

    fn new(world: Shared, place: Place, lanes: usize) -> Self;
}

/// What a host does after it has made all the calls that get anywhere.
pub enum Activity {
    /// It goes on calling.
    Waiting,
    /// It makes no call until then.
    Away(Nanos),
    Closing,
}

pub trait Host<H> {
    fn run(&mut self, half: &mut H, world: &Shared) -> Result<Activity, Error>;

    /// The half has been closed, or its process killed.
    fn on_closed(&mut self, _world: &mut World) {}
}

pub struct Station<H, T> {
    /// `None` once it has finished or been killed. It goes before the host's buffers do.
    pub half: Option<H>,
    pub host: T,
    pub is_ready: bool,
    pub is_closed: bool,
    /// The error that the host got, and when.
    pub failure: Option<(Error, Nanos)>,
    pub is_stopped: bool,
    world: Shared,
    place: Place,
    backstage: Backstage,
    outputs: Vec<Output<Lane>>,
    due: Nanos,
    host_due: Nanos,
    /// Raised by each visit of the monitor, and lowered by an upkeep.
    attention: bool,
}

impl<H: Half<Lanes: Lanes<Lane = Lane>>, T: Host<H>> Station<H, T> {
    fn new(half: H, host: T, world: &Shared, place: Place) -> Self {
        world.borrow_mut().stir_monitor(place);
        Self {
            half: Some(half),
            host,
            is_ready: false,
            is_closed: false,
            failure: None,
            is_stopped: false,
            world: world.clone(),
            place,
            backstage: Backstage::new(world.clone(), place, H::Lanes::COPIES),
            outputs: Vec::new(),
            due: 0,
            host_due: 0,
            attention: false,
        }
    }

    pub fn lane_stats(&mut self) -> Vec<LaneStats> {
        let of_half = |half: &mut H| {
            let lanes = 0..half.common().lane_count();
            lanes.map(|lane| half.lane_stats(lane)).collect()
        };
        self.half.as_mut().map(of_half).unwrap_or_default()
    }

    fn wake(&self, thread: Thread, time: Nanos) {
        self.world.borrow_mut().wake(self.place, thread, time);
    }

    fn run(&mut self, thread: Thread) {
        let now = self.world.borrow().now;
        super::trace::set_time(now);
        match thread {
            _ if self.is_stopped => {}
            Thread::Host if !self.is_closed => self.run_host(now),
            Thread::Monitor if self.half.is_some() => self.run_monitor(now),
            _ => {}
        }
    }

    fn upkeep(&mut self, inputs: Vec<Input<Lane>>, now: Nanos) {
        if let Some(half) = &mut self.half {
            inputs.into_iter().for_each(|input| half.handle(input));
            (self.due, self.attention) = (half.upkeep(), false);
            self.host_due = self.due.min(now + H::Lanes::PATIENCE / 16).max(now + 1000);
            self.outputs.append(&mut half.common().outputs);
        }
    }

    fn run_host(&mut self, now: Nanos) {
        let Some(half) = &mut self.half else { return };
        let connection = self.place.connection;
        let outcome = match self.world.borrow().sockets[connection].established {
            false if self.place.side == RECEIVER => Some(Ok(false)),
            established => established.then_some(Ok(true)),
        };
        let outcome = outcome.unwrap_or_else(|| half.is_ready());
        if matches!(outcome, Ok(true)) && !std::mem::replace(&mut self.is_ready, true) {
            let mut world = self.world.borrow_mut();
            world.sockets[connection].established = true;
            world.stir_host(self.place.peer());
        }
        let outcome = outcome.and_then(|ready| match ready {
            true => self.host.run(half, &self.world),
            false => Ok(Activity::Waiting),
        });
        match outcome {
            Ok(Activity::Waiting) => {
                if self.attention || now >= self.host_due || half.needs_upkeep() {
                    self.upkeep(Vec::new(), now);
                    if !self.outputs.is_empty() {
                        self.world.borrow_mut().stir_monitor(self.place);
                    }
                    // The upkeep may have finished a request.
                    self.world.borrow_mut().stir_host(self.place);
                }
                self.wake(Thread::Host, self.host_due);
            }
            Ok(Activity::Away(until)) => self.wake(Thread::Host, until),
            Ok(Activity::Closing) => self.close(),
            Err(error) => {
                self.failure = Some((error, now));
                self.close();
            }
        }
    }

    fn run_monitor(&mut self, now: Nanos) {
        let signalled = std::mem::take(&mut self.world.borrow_mut().node(self.place).signalled);
        let is_quiet = !signalled && now < self.backstage.timer;
        if is_quiet && !std::mem::replace(&mut self.attention, true) {
            let next = self
                .backstage
                .timer
                .min(now + 2 * STANDBY_PACE - now % STANDBY_PACE);
            return self.wake(Thread::Monitor, next);
        }
        for round in 0.. {
            let inputs = self.backstage.exchange(std::mem::take(&mut self.outputs));
            if self.half.as_mut().is_some_and(|h| h.common().is_finished()) && self.is_closed {
                return self.kill();
            } else if round > 0 && inputs.is_empty() {
                break;
            }
            self.upkeep(inputs, now);
        }
        self.attention = true;
        let next = match self.due.saturating_sub(now) {
            far if far > STANDBY_PACE => self.due - self.due % STANDBY_PACE,
            near => now + near.max(1).next_multiple_of(MILLISECOND),
        };
        self.wake(Thread::Monitor, next.min(self.backstage.timer));
        self.world.borrow_mut().stir_host(self.place);
    }

    pub fn close(&mut self) {
        if let Some(half) = self.half.as_mut().filter(|_| !self.is_closed) {
            log::debug!("side {} closes after {:?}", self.place.side, self.failure);
            half.close();
            self.is_closed = true;
            let mut world = self.world.borrow_mut();
            self.host.on_closed(&mut world);
            world.stir_monitor(self.place);
        }
    }

    pub fn kill(&mut self) {
        (self.half, self.outputs) = (None, Vec::new());
        let mut world = self.world.borrow_mut();
        if !std::mem::replace(&mut self.is_closed, true) {
            self.host.on_closed(&mut world);
        }
        world.leave(self.place);
    }
}

/// Connections over one fabric. `S` and `R` are the hosts of their two halves.
pub struct Simulation<M: Model, S, R> {
    pub world: Shared,
    pub senders: Vec<Station<Sender<M>, S>>,
    pub receivers: Vec<Station<Receiver<M>, R>>,
}

impl<M: Model, S: Host<Sender<M>>, R: Host<Receiver<M>>> Simulation<M, S, R> {
    pub fn new(world: World) -> Self {
        Self {
            world: Rc::new(RefCell::new(world)),
            senders: Vec::new(),
            receivers: Vec::new(),
        }
    }

    pub fn now(&self) -> Nanos {
        self.world.borrow().now
    }

    /// `megabits` has each lane's nominal speed.
    pub fn connect(
        &mut self,
        settings: &Settings,
        megabits: &[u32],
        config: Config,
        hosts: (S, R),
    ) {
        let (piece_cost, smallest_piece) = M::CUTTING;
        let facts = LaneFacts {
            megabits: megabits.into(),
            piece_cost,
            smallest_piece,
            hashes_lanes: self.world.borrow().fabric.hashed,
        };
        let connection = self.world.borrow_mut().add_connection();
        let [near, far] = [SENDER, RECEIVER].map(|side| Place { connection, side });
        let lanes = |place| M::new(self.world.clone(), place, megabits.len());
        let scheduler = Scheduler::new(settings, &facts);
        let sender = Sender::new(lanes(near), scheduler, config.clone()).unwrap();
        let receiver = Receiver::new(lanes(far), config).unwrap();
        let world = &self.world;
        self.senders
            .push(Station::new(sender, hosts.0, world, near));
        self.receivers
            .push(Station::new(receiver, hosts.1, world, far));
    }

    /// Runs the next thread that is due by `limit`. If there is none, the time is then `limit`.
    pub fn step(&mut self, limit: Nanos) -> bool {
        let next = self.world.borrow_mut().next_thread(limit);
        match next {
            Some((place, thread)) if place.side == SENDER => {
                self.senders[place.connection].run(thread)
            }
            Some((place, thread)) => self.receivers[place.connection].run(thread),
            None => {}
        }
        next.is_some()
    }

    pub fn run_for(&mut self, duration: Nanos) {
        let limit = self.now() + duration;
        while self.step(limit) {}
    }
}

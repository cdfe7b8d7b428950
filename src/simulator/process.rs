//! A half under the runtime's driver, with a host and a monitor that the virtual clock wakes.

use std::cell::RefCell;
use std::rc::Rc;
use std::sync::Arc;

use super::calls::{Driver, Simulated};
use super::control::{Control, Threads};
use super::model::Model;
use super::world::{Place, RECEIVER, SENDER, Shared, Thread, World};
use crate::clock::{MICROSECOND, MILLISECOND, Nanos};
use crate::error::Error;
use crate::proto::{Config, Receiver, Sender};
use crate::runtime::State;
use crate::schedule::{Scheduler, Widths};
use crate::settings::Settings;
use crate::telemetry::LaneStats;

/// What a host does after it has made all the calls that get anywhere.
pub enum Activity {
    /// It goes on calling.
    Waiting,
    /// It makes no call until then.
    Away(Nanos),
    Closing,
}

pub trait Host<H: Simulated> {
    fn run(&mut self, half: &Driver<H>, world: &Shared) -> Result<Activity, Error>;

    /// Its `close` has returned, or its process has been killed.
    fn on_closed(&mut self, _world: &mut World) {}
}

pub struct Process<H: Simulated, T> {
    /// `None` once it is closed and has finished, or is killed. It goes before the host's buffers do.
    pub half: Option<Driver<H>>,
    pub host: T,
    pub is_ready: bool,
    pub is_closed: bool,
    /// The host is in `close`, until the lanes have stopped.
    is_closing: bool,
    /// The error that the host got, and when.
    pub failure: Option<(Error, Nanos)>,
    pub is_stopped: bool,
    world: Shared,
    place: Place,
}

impl<H: Simulated, T: Host<H>> Process<H, T> {
    fn new(half: H, host: T, world: &Shared, place: Place) -> Self {
        world.borrow_mut().stir_monitor(place);
        let control = Box::new(Control::new(world.clone(), place));
        let threads = Threads(world.clone(), place);
        Self {
            half: Some(Driver::new(State::new(half, None), control, threads)),
            host,
            is_ready: false,
            is_closed: false,
            is_closing: false,
            failure: None,
            is_stopped: false,
            world: world.clone(),
            place,
        }
    }

    pub fn lane_stats(&self) -> Vec<LaneStats> {
        let of_half = |half: &Driver<H>| {
            let half = &half.lock().half;
            let lanes = 0..half.common().table.listed();
            lanes.map(|lane| half.lane_stats(lane)).collect()
        };
        self.half.as_ref().map(of_half).unwrap_or_default()
    }

    fn wake(&self, thread: Thread, time: Nanos) {
        self.world.borrow_mut().wake(self.place, thread, time);
    }

    fn run(&mut self, thread: Thread) {
        let now = self.world.borrow().now;
        match thread {
            _ if self.is_stopped => {}
            Thread::Host if !self.is_closed => self.run_host(now),
            Thread::Host => {}
            Thread::Monitor => self.run_monitor(now),
        }
    }

    fn run_host(&mut self, now: Nanos) {
        let Some(half) = &self.half else { return };
        let connection = self.place.connection;
        let outcome = match self.world.borrow().sockets[connection].established {
            false if self.place.side == RECEIVER => Some(Ok(false)),
            established => established.then_some(Ok(true)),
        };
        let outcome = outcome.unwrap_or_else(|| half.lock().half.is_ready());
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
                // This stands for the calls that it makes in vain. A tick may finish a request.
                half.look_at_clock(&mut half.lock());
                if half.asks_for_tick() {
                    half.host_tick(&mut half.lock());
                    self.world.borrow_mut().stir_host(self.place);
                }
                self.wake(Thread::Host, half.lock().due.max(now + MICROSECOND));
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
        let Some(half) = &self.half else { return };
        let signalled = std::mem::take(&mut self.world.borrow_mut().node(self.place).signalled);
        match half.attend(signalled) {
            Some(next) => {
                let timeout = next
                    .saturating_sub(now)
                    .max(1)
                    .next_multiple_of(MILLISECOND);
                self.wake(Thread::Monitor, now + timeout);
                self.finish_closing();
            }
            None if self.is_closed => self.kill(),
            None => {}
        }
    }

    pub fn close(&mut self) {
        if let Some(half) = self.half.as_ref().filter(|_| !self.is_closed) {
            log::debug!("side {} closes after {:?}", self.place.side, self.failure);
            half.lock().half.close();
            (self.is_closed, self.is_closing) = (true, true);
            self.world.borrow_mut().stir_monitor(self.place);
            self.finish_closing();
        }
    }

    fn finish_closing(&mut self) {
        let has_stopped = |half: &&Driver<H>| !half.lock().half.holds(None);
        if let Some(half) = self.half.as_ref().filter(has_stopped)
            && std::mem::take(&mut self.is_closing)
        {
            self.host.on_closed(&mut self.world.borrow_mut());
            half.leave(Arc::new(()));
            self.world.borrow_mut().stir_monitor(self.place);
        }
    }

    pub fn kill(&mut self) {
        self.half = None;
        if std::mem::take(&mut self.is_closing) || !std::mem::replace(&mut self.is_closed, true) {
            self.host.on_closed(&mut self.world.borrow_mut());
        }
    }
}

/// Connections over one fabric. `S` and `R` are the hosts of their two halves.
pub struct Simulation<M: Model, S, R> {
    pub world: Shared,
    pub senders: Vec<Process<Sender<M>, S>>,
    pub receivers: Vec<Process<Receiver<M>, R>>,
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

    /// `megabits` is the lanes' nominal speed.
    pub fn connect(
        &mut self,
        settings: &Settings,
        (widths, megabits): (Widths, u32),
        [near_config, far_config]: [Config; 2],
        hosts: (S, R),
    ) {
        let places = near_config.wiring.places.len();
        let facts = M::facts(vec![megabits; places], self.world.borrow().fabric.hashed);
        let connection = self.world.borrow_mut().add_connection();
        let [near, far] = [SENDER, RECEIVER].map(|side| Place { connection, side });
        let lanes = |place| M::half(&self.world, place, Widths { places, ..widths });
        let scheduler = Scheduler::new(settings, &facts).on_demand(widths);
        let sender = Sender::new(lanes(near), scheduler, near_config).unwrap();
        let receiver = Receiver::new(lanes(far), far_config);
        let world = &self.world;
        self.senders
            .push(Process::new(sender, hosts.0, world, near));
        self.receivers
            .push(Process::new(receiver, hosts.1, world, far));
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

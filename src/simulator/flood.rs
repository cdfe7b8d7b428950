//! Connections that stream equal messages without end, for measuring a policy. Only sizes travel.

use std::collections::VecDeque;

use super::calls::{self, Driver, Simulated};
use super::dice::Dice;
use super::model::Model;
use super::network::{Fabric, Path};
use super::process::{Activity, Host, Process, Simulation};
use super::world::{Polling, Shared, World};
use crate::clock::{MICROSECOND, MILLISECOND, Nanos};
use crate::error::Result;
use crate::memory::{Buffer, Span};
use crate::proto::{Config, Flows, Receiver, Request, Sender};
use crate::schedule::Widths;
use crate::settings::{Settings, Transport};
use crate::tcp::COPY_LIMIT;

/// Calls as NCCL's proxy does: it posts before it tests, and tests only its oldest request.
pub struct Pump {
    buffer: Buffer,
    in_flight: usize,
    open: VecDeque<Request>,
    last_finish: Nanos,
    longest_stall: Nanos,
    rhythm: Rhythm,
    posted: usize,
    /// When the next burst may begin.
    resume: Nanos,
    dice: Dice,
}

/// How a stream of messages is broken up.
#[derive(Clone, Debug, Default)]
pub struct Rhythm {
    /// After so many the sender waits for all to finish, and then for up to `gap`. 0 is never.
    pub burst: usize,
    pub gap: Nanos,
    /// The sizes that it sends in turn, if they are not all the largest.
    pub sizes: Vec<u32>,
}

impl Pump {
    fn new(size: u32, in_flight: usize, rhythm: Rhythm, seed: u64) -> Self {
        Self {
            buffer: Buffer {
                // SAFETY: without loans no lane touches it, and `Load::start` sees that none is copied.
                span: unsafe { Span::new(1 << 20, size) },
                ..Buffer::default()
            },
            in_flight,
            open: VecDeque::new(),
            last_finish: Nanos::MAX,
            longest_stall: 0,
            rhythm,
            posted: 0,
            resume: 0,
            dice: Dice::new(seed),
        }
    }

    fn work<H: Simulated>(
        &mut self,
        half: &Driver<H>,
        now: Nanos,
        post: impl Fn(&Driver<H>, Buffer) -> Result<Option<Request>>,
    ) -> Result<Activity> {
        let mut fruitless = 0;
        while fruitless < 1 + usize::from(H::Lanes::IS_STREAM) {
            if now < self.resume {
                return Ok(Activity::Away(self.resume));
            }
            let Rhythm { burst, sizes, .. } = &self.rhythm;
            let is_between_bursts = *burst > 0 && self.posted.is_multiple_of(*burst);
            let size = self.posted.checked_rem(sizes.len()).map(|nth| sizes[nth]);
            let span = self.buffer.span.prefix(size.unwrap_or(u32::MAX));
            if self.open.len() < if is_between_bursts { 1 } else { self.in_flight }
                && let Some(request) = post(
                    half,
                    Buffer {
                        span,
                        ..self.buffer
                    },
                )?
            {
                self.open.push_back(request);
                self.posted += 1;
            } else if let Some(&oldest) = self.open.front()
                && calls::test(half, oldest)?.is_some()
            {
                self.open.pop_front();
                if is_between_bursts && self.open.is_empty() {
                    self.resume = now + self.dice.below(1 + self.rhythm.gap as usize) as Nanos;
                }
                let stall = now.saturating_sub(std::mem::replace(&mut self.last_finish, now));
                self.longest_stall = self.longest_stall.max(stall);
            } else {
                fruitless += 1;
            }
        }
        Ok(Activity::Waiting)
    }
}

impl<M: Model> Host<Sender<M>> for Pump {
    fn run(&mut self, half: &Driver<Sender<M>>, world: &Shared) -> Result<Activity> {
        let now = world.borrow().now;
        self.work(half, now, |half, buffer| calls::send(half, buffer, 0))
    }
}

impl<M: Model> Host<Receiver<M>> for Pump {
    fn run(&mut self, half: &Driver<Receiver<M>>, world: &Shared) -> Result<Activity> {
        let now = world.borrow().now;
        self.work(half, now, |half, buffer| {
            calls::receive(half, &[(buffer, 0)])
        })
    }
}

#[derive(Clone, Debug)]
pub struct Load {
    pub fabric: Fabric,
    pub polling: Polling,
    pub settings: &'static [(&'static str, &'static str)],
    pub connections: usize,
    pub lanes: usize,
    pub size: u32,
    pub in_flight: usize,
    pub rhythm: Rhythm,
    pub seed: u64,
}

impl Load {
    /// One connection with default settings, over paths with these MB/s and 5 µs of round trip.
    pub fn new(rates: &[f64], size: u32) -> Self {
        let path = |&rate: &f64| Path::new(rate, 5 * MICROSECOND / 2);
        Self {
            fabric: Fabric {
                paths: rates.iter().map(path).collect(),
                funnel: None,
                hashed: false,
                burst: 32 << 10,
                retry_time: 4295 * MILLISECOND,
                socket_buffer: 1 << 20,
                failing_builds: 0,
                command_time: 0,
                apart_above: u32::MAX,
                nics: Default::default(),
            },
            polling: Polling::STEADY,
            settings: &[],
            connections: 1,
            lanes: 4,
            size,
            in_flight: 8,
            rhythm: Rhythm::default(),
            seed: 1,
        }
    }

    pub fn with(&self, settings: &'static [(&'static str, &'static str)]) -> Self {
        Self {
            settings,
            ..self.clone()
        }
    }

    /// As `open`, but it also lets them take on their lanes, for which they have 100 ms.
    pub fn start<M: Model>(&self) -> Flood<M> {
        let mut flood = self.open::<M>();
        let is_wide =
            |it: &Process<_, _>| it.lane_stats().iter().filter(|it| it.up).count() >= self.lanes;
        for _ in 0..1000 {
            if flood.simulation.senders.iter().all(is_wide) {
                break;
            }
            flood.simulation.run_for(100 * MICROSECOND);
        }
        // Until the new lanes have been measured.
        flood.simulation.run_for(MILLISECOND);
        flood
    }

    /// The connections belong to one process. It returns when they are set up.
    pub fn open<M: Model>(&self) -> Flood<M> {
        assert!(!M::IS_STREAM || self.size > COPY_LIMIT);
        let mut world = World::new(Dice::new(self.seed), self.fabric.clone());
        world.polling = self.polling;
        let fastest = self.fabric.paths.iter().map(|path| path.rate);
        let megabits = (8.0 * fastest.fold(12_500.0, f64::max)) as u32;
        let settings = Settings::with(self.settings).0;
        let widths = match settings.has_lanes_on_demand(Transport::Verbs) {
            true => Widths::on_demand(1, self.lanes, self.lanes),
            false => Widths::fixed(self.lanes),
        };
        let configs = [(); 2].map(|()| Config {
            failover: settings.failover,
            flows: vec![Flows::new(self.fabric.hashed && !M::IS_STREAM)],
            ..Config::alone("simulated", widths.least, widths.places)
        });
        let mut simulation = Simulation::new(world);
        for connection in 0..self.connections {
            let pumps = (
                Pump::new(
                    self.size,
                    self.in_flight,
                    self.rhythm.clone(),
                    connection as u64,
                ),
                Pump::new(self.size, self.in_flight, Rhythm::default(), 0),
            );
            simulation.connect(&settings, (widths, megabits), configs.clone(), pumps);
        }
        while !simulation.senders.iter().all(|sender| sender.is_ready) {
            simulation.run_for(100 * MICROSECOND);
        }
        Flood { simulation }
    }
}

pub struct Flood<M: Model> {
    pub simulation: Simulation<M, Pump, Pump>,
}

impl<M: Model> Flood<M> {
    fn delivered(&mut self) -> Vec<Vec<u64>> {
        let receivers = self.simulation.receivers.iter_mut();
        let lanes = receivers.map(|receiver| {
            assert!(receiver.failure.is_none(), "{:?}", receiver.failure);
            receiver.lane_stats()
        });
        lanes
            .map(|lanes| lanes.iter().map(|lane| lane.bytes).collect())
            .collect()
    }

    /// Runs on, and returns the MB/s of each lane of each connection.
    pub fn lane_rates(&mut self, duration: Nanos) -> Vec<Vec<f64>> {
        let before = self.delivered();
        self.simulation.run_for(duration);
        let rate = |(after, before): (u64, u64)| (after - before) as f64 * 1e3 / duration as f64;
        let connections = self.delivered().into_iter().zip(before);
        let padded = |lanes: Vec<u64>| lanes.into_iter().chain(std::iter::repeat(0));
        connections
            .map(|(after, before)| after.into_iter().zip(padded(before)).map(rate).collect())
            .collect()
    }

    /// Runs on, and returns the MB/s of all connections together.
    pub fn rate(&mut self, duration: Nanos) -> f64 {
        self.lane_rates(duration).iter().flatten().sum()
    }

    /// Runs on until the connections have finished so many more messages each, and returns how long that
    /// took. It is measured in steps of `step`.
    pub fn time_for(&mut self, messages: usize, step: Nanos) -> Nanos {
        let finished = |simulation: &Simulation<M, Pump, Pump>| {
            let hosts = simulation.senders.iter().map(|sender| &sender.host);
            hosts
                .map(|pump| pump.posted - pump.open.len())
                .sum::<usize>()
        };
        let start = self.simulation.now();
        let goal = finished(&self.simulation) + messages * self.simulation.senders.len();
        while finished(&self.simulation) < goal {
            self.simulation.run_for(step);
            assert!(
                self.simulation
                    .senders
                    .iter()
                    .all(|it| it.failure.is_none())
            );
        }
        self.simulation.now() - start
    }

    /// Congestion control holds one lane of the first connection to this many MB/s.
    pub fn throttle(&mut self, lane: usize, rate: Option<f64>) {
        let wires = &mut self.simulation.world.borrow_mut().wires;
        let mut lives = wires
            .iter_mut()
            .filter(|it| (it.connection, it.id.lane) == (0, lane));
        lives.next_back().expect("it has been built").throttle = rate;
    }

    pub fn change_path(&mut self, path: usize, change: impl FnOnce(&mut Path)) {
        change(&mut self.simulation.world.borrow_mut().fabric.paths[path]);
    }

    pub fn forget_stalls(&mut self) {
        (self.simulation.receivers.iter_mut()).for_each(|it| it.host.longest_stall = 0);
    }

    /// The longest that any receiver has waited between two messages.
    pub fn longest_stall(&self) -> Nanos {
        let (now, receivers) = (self.simulation.now(), self.simulation.receivers.iter());
        let stall = |pump: &Pump| pump.longest_stall.max(now.saturating_sub(pump.last_finish));
        receivers
            .map(|receiver| stall(&receiver.host))
            .max()
            .unwrap_or(0)
    }

    /// Lanes that have been built after the first ones.
    pub fn rebuilds(&self) -> usize {
        let world = self.simulation.world.borrow();
        world.wires.iter().filter(|wire| wire.id.epoch > 1).count()
    }

    pub fn fences(&mut self) -> u32 {
        let senders = self.simulation.senders.iter_mut();
        senders
            .flat_map(|sender| sender.lane_stats())
            .map(|lane| lane.fences)
            .sum()
    }
}

//! A worker's process: threads that each drive many halves, as NCCL's proxies do.

use std::collections::BTreeMap;
use std::io;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::mpsc;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use braid_host::{Handle, Listener, Plugin, log};
use braid_process::Channel;

use super::arenas::ArenaPool;
use super::flow::{Flow, HANG};
use super::protocol::{Carried, Id, Instruction, Order, Outcome, Report, Spec};
use super::usage::Usage;
use crate::Failure;
use crate::stream::Half;

const THREADS: usize = 3;
const IDLE_NAP: Duration = Duration::from_millis(2);

struct Worker {
    plugin: Plugin,
    devices: Vec<i32>,
    arena_pool: ArenaPool,
    director: Channel,
    /// Lanes of open halves, as each thread counted them for the last measurement.
    lanes: [AtomicUsize; THREADS],
}

enum Stage {
    Listening(Listener),
    Connecting(Handle),
    Flowing(Box<Flow>),
}

struct Task {
    spec: Spec,
    stage: Stage,
    began: Instant,
    is_halted: bool,
}

/// Takes orders on standard input until the director has gone.
pub fn work(plugin: Plugin) -> Result<()> {
    log::echo(log::INFO);
    let mut devices = Vec::from_iter(0..plugin.devices()?);
    let director = Channel::to_parent()?;
    if devices.is_empty() {
        director.send(&Report::NoDevice)?;
        io::copy(&mut io::stdin(), &mut io::sink())?;
        return Ok(());
    }
    if devices.len() > 1 {
        devices.push(plugin.fuse(&devices)?);
    }
    let worker = &Worker {
        plugin,
        devices,
        arena_pool: ArenaPool::default(),
        director: director.clone(),
        lanes: Default::default(),
    };
    thread::scope(|scope| {
        let threads: [_; THREADS] = std::array::from_fn(|index| {
            let (orders, inbox) = mpsc::channel();
            scope.spawn(move || {
                if let Err(error) = worker.drive(index, &inbox) {
                    eprintln!("the worker gives up: {error:#}");
                    std::process::exit(1);
                }
            });
            orders
        });
        while let Some(order) = director.receive()? {
            // The logger keeps recent lines, which would pass for a leak.
            log::take();
            match order {
                Order::Listen(Spec { id, .. })
                | Order::Connect(Spec { id, .. }, _)
                | Order::Half(id, _) => threads[id as usize % THREADS].send(order)?,
                Order::CheckIdle => worker.arena_pool.check_idle()?,
                Order::Measure => {
                    let lanes = worker.lanes.iter().map(|n| n.load(Ordering::Relaxed)).sum();
                    worker.say(Report::Measured(Usage::own(
                        worker.arena_pool.bytes(),
                        lanes,
                    )?))?;
                    (threads.iter()).try_for_each(|thread| thread.send(Order::Measure))?;
                }
            }
        }
        Ok(())
    })
}

impl Worker {
    fn say(&self, report: Report) -> Result<()> {
        Ok(self.director.send(&report)?)
    }

    fn device(&self, spec: &Spec) -> i32 {
        self.devices[spec.device % self.devices.len()]
    }

    fn drive(&self, index: usize, inbox: &mpsc::Receiver<Order>) -> Result<()> {
        let (mut tasks, mut moved) = (BTreeMap::new(), false);
        loop {
            match inbox.recv_timeout(if moved { Duration::ZERO } else { IDLE_NAP }) {
                Ok(order) => self.obey(order, index, &mut tasks)?,
                Err(mpsc::RecvTimeoutError::Timeout) => {}
                Err(mpsc::RecvTimeoutError::Disconnected) => return Ok(()),
            }
            moved = false;
            let mut ended = Vec::new();
            for (&id, task) in &mut tasks {
                let step = self.step(task, &mut moved);
                let outcome =
                    step.unwrap_or_else(|error| Some(Outcome::Failed(Failure::of(error))));
                ended.extend(outcome.map(|outcome| (id, outcome)));
            }
            for (id, outcome) in ended {
                self.end(id, outcome, &mut tasks)?;
            }
        }
    }

    fn obey(&self, order: Order, index: usize, tasks: &mut BTreeMap<Id, Task>) -> Result<()> {
        let (spec, stage) = match order {
            Order::Listen(spec) => {
                let (listener, Handle(handle)) = self.plugin.listen(self.device(&spec))?;
                self.say(Report::Listening(spec.id, handle.into()))?;
                (spec, Stage::Listening(listener))
            }
            Order::Connect(spec, handle) => {
                (spec, Stage::Connecting(Handle(handle[..].try_into()?)))
            }
            Order::Half(id, instruction) => return self.instruct(id, instruction, tasks),
            Order::CheckIdle => return Ok(()),
            Order::Measure => {
                let lanes = tasks.values().filter_map(|task| match &task.stage {
                    Stage::Flowing(flow) => flow.comm().lane_count().ok(),
                    _ => None,
                });
                self.lanes[index].store(lanes.sum::<i32>() as usize, Ordering::Relaxed);
                return Ok(());
            }
        };
        let task = Task {
            spec,
            stage,
            began: Instant::now(),
            is_halted: false,
        };
        tasks.insert(spec.id, task);
        Ok(())
    }

    fn instruct(&self, id: Id, what: Instruction, tasks: &mut BTreeMap<Id, Task>) -> Result<()> {
        let Some(task) = tasks.get_mut(&id) else {
            return Ok(());
        };
        match (what, &mut task.stage) {
            (Instruction::StopListening, Stage::Listening(_)) => {
                let outcome = Outcome::NeverConnected("its sender never came".into());
                self.end(id, outcome, tasks)?;
            }
            (Instruction::Halt, Stage::Flowing(flow)) => {
                (flow.last_round, task.is_halted) = (flow.rounds, true);
                self.say(Report::Halted(id, flow.rounds))?;
            }
            (Instruction::EndAfter(rounds), Stage::Flowing(flow)) => {
                (flow.last_round, task.is_halted) = (rounds, false);
            }
            (Instruction::KillLane(lane), Stage::Flowing(flow)) => {
                let comm = flow.comm();
                // Both fail on a connection that has failed, which its next test reports.
                if let Ok(count) = comm.lane_count() {
                    let _ = comm.kill_lane((lane % count as u32) as i32);
                }
            }
            _ => {}
        }
        Ok(())
    }

    fn step(&self, task: &mut Task, moved: &mut bool) -> Result<Option<Outcome>> {
        let attempt = match &mut task.stage {
            Stage::Listening(listener) => listener.accept().map(|comm| comm.map(Half::Receive)),
            Stage::Connecting(handle) => {
                let comm = self.plugin.connect(self.device(&task.spec), handle);
                comm.map(|comm| comm.map(Half::Send))
            }
            Stage::Flowing(flow) => {
                *moved |= flow.advance()?;
                let closes_early = |(end, after)| end == flow.end() && flow.rounds > after;
                return Ok(if task.spec.closes_early.is_some_and(closes_early) {
                    Some(Outcome::ClosedEarly)
                } else {
                    let is_over = !task.is_halted && flow.is_idle_after(flow.last_round);
                    is_over.then_some(Outcome::Finished)
                });
            }
        };
        match attempt {
            Ok(Some(half)) => {
                task.stage = Stage::Flowing(Flow::new(half, &task.spec, &self.arena_pool)?.into());
            }
            Ok(None) => ensure!(task.began.elapsed() < HANG, "a hang in set-up"),
            Err(error) if error.code() == Some(braid_host::Code::Remote) => {
                return Ok(Some(Outcome::NeverConnected(error.to_string())));
            }
            Err(error) => return Err(error.into()),
        }
        Ok(None)
    }

    fn end(&self, id: Id, outcome: Outcome, tasks: &mut BTreeMap<Id, Task>) -> Result<()> {
        let carried = match tasks.remove(&id).map(|task| task.stage) {
            Some(Stage::Flowing(flow)) => flow.close(&self.arena_pool)?,
            _ => Carried::default(),
        };
        eprintln!("SOAK {:.3?} connection {id}: {outcome:?}", crate::now());
        self.say(Report::Ended(id, outcome, carried))
    }
}

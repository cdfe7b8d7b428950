//! Streams, and the one thread that runs them all.

use std::collections::{BTreeMap, VecDeque};
use std::sync::{Condvar, Mutex};
use std::thread;
use std::time::Duration;

use anyhow::Result;

use crate::ptx::{Grid, Launch, Processor, Progress};
use crate::{attach, die, lock};

/// Rounds without progress after which the thread sleeps, so that NCCL's proxy gets its core.
const IDLE_ROUNDS: u32 = 2;
const NAP: Duration = Duration::from_micros(20);
const LONGEST_NAP: Duration = Duration::from_micros(200);

static QUEUES: Mutex<Queues> = Mutex::new(Queues {
    pending: BTreeMap::new(),
    last_ticket: 0,
});
static CHANGED: Condvar = Condvar::new();

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
#[repr(transparent)]
pub struct Stream(pub usize);

/// The work that a stream had been given at some time, which is what an event records.
#[derive(Clone, Copy)]
pub struct Mark {
    stream: Stream,
    ticket: u64,
}

pub enum Task {
    Kernel(Launch),
    Call(Box<dyn FnOnce() + Send>),
    Await(Mark),
    /// Says on stderr where the threads of all running kernels are.
    Describe,
}

/// An idle stream has no queue. A task that has begun leaves its ticket until it ends.
struct Queues {
    pending: BTreeMap<Stream, VecDeque<(u64, Option<Task>)>>,
    last_ticket: u64,
}

impl Queues {
    fn has_passed(&self, mark: Mark) -> bool {
        let queue = self.pending.get(&mark.stream);
        queue.is_none_or(|queue| queue[0].0 > mark.ticket)
    }

    /// Takes the tasks that can begin.
    fn begin(&mut self) -> Vec<(Stream, Task)> {
        let is_due = |task: &Task| !matches!(task, Task::Await(mark) if !self.has_passed(*mark));
        let due: Vec<_> = (self.pending.iter())
            .filter(|(_, queue)| queue[0].1.as_ref().is_some_and(is_due))
            .map(|(&stream, _)| stream)
            .collect();
        let take = |stream| Some((stream, self.pending.get_mut(&stream)?[0].1.take()?));
        due.into_iter().filter_map(take).collect()
    }
}

impl Stream {
    pub fn push(self, task: Task) {
        let mut queues = lock(&QUEUES);
        queues.last_ticket += 1;
        let entry = (queues.last_ticket, Some(task));
        queues.pending.entry(self).or_default().push_back(entry);
        CHANGED.notify_all();
    }

    /// Does it at once if nothing is ahead of it.
    pub fn then(self, work: impl FnOnce() + Send + 'static) {
        match self.mark().is_passed() {
            true => work(),
            false => self.push(Task::Call(Box::new(work))),
        }
    }

    pub fn mark(self) -> Mark {
        Mark {
            stream: self,
            ticket: lock(&QUEUES).last_ticket,
        }
    }

    fn finish_task(self) {
        let mut queues = lock(&QUEUES);
        let queue = queues.pending.get_mut(&self).expect("it has a ticket");
        queue.pop_front();
        if queue.is_empty() {
            queues.pending.remove(&self);
        }
        CHANGED.notify_all();
    }
}

impl Mark {
    pub fn is_passed(self) -> bool {
        lock(&QUEUES).has_passed(self)
    }

    pub fn wait(self) {
        drop(CHANGED.wait_while(lock(&QUEUES), |queues| !queues.has_passed(self)));
    }
}

pub fn wait_for_all() {
    drop(CHANGED.wait_while(lock(&QUEUES), |queues| !queues.pending.is_empty()));
}

pub fn start() -> Result<()> {
    let thread = thread::Builder::new().name("stand-in GPU".into());
    thread.spawn(|| run().unwrap_or_else(|error| die(error)))?;
    Ok(())
}

/// Kernels on different streams take turns, since one may be waiting for another.
fn run() -> Result<()> {
    nix::sys::prctl::set_timerslack(1000)?;
    let mut processor = Processor::new(attach::library());
    let mut running: Vec<(Stream, Grid)> = Vec::new();
    let mut idle_rounds = 0;
    loop {
        let begun = {
            let queues = CHANGED.wait_while(lock(&QUEUES), |queues| queues.pending.is_empty());
            queues.expect("a panic ends the process").begin()
        };
        let mut has_moved = !begun.is_empty();
        for (stream, task) in begun {
            match task {
                Task::Kernel(launch) => {
                    running.push((stream, processor.launch(launch)?));
                    continue;
                }
                Task::Call(work) => work(),
                Task::Await(_) => {}
                Task::Describe => {
                    for (_, grid) in &running {
                        eprint!("stand-in GPU: {}", processor.describe(grid)?);
                    }
                }
            }
            stream.finish_task();
        }
        for (stream, mut grid) in std::mem::take(&mut running) {
            let progress = processor.step(&mut grid)?;
            has_moved |= progress != Progress::Waiting;
            match progress {
                Progress::Finished => stream.finish_task(),
                _ => running.push((stream, grid)),
            }
        }
        idle_rounds = if has_moved { 0 } else { idle_rounds + 1 };
        if idle_rounds > IDLE_ROUNDS {
            thread::sleep(LONGEST_NAP.min(NAP * idle_rounds));
        }
    }
}

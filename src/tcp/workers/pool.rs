//! The process's workers, and which of them a half uses.
//!
//! `NCCL_SOCKET_NTHREADS` gives each half that many. Without it, all halves share a few volunteers,
//! which a thread starts while copying keeps another thread busy and cores are idle.

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Weak};
use std::thread::{self, Thread};
use std::time::Duration;

use super::demand::Usage;
use super::thread::Worker;
use crate::fork::Birth;
use crate::locks::PerProcess;
use crate::threads;

/// Together they copy as fast as a link of 100 to 200 Gb/s.
const MAX_VOLUNTEERS: usize = 4;

/// Idle cores from which one more is started, and under which one is stopped.
const SPARE: f64 = 2.0;
const CROWDED: f64 = 0.25;

/// Between reviews, and how many in a row may find that nothing was copied.
const REVIEW_PACE: Duration = Duration::from_millis(250);
const QUIET_REVIEWS: u32 = 40;

static POOL: PerProcess<Pool> = PerProcess::new();

/// Changes with the volunteers.
static EDITION: AtomicU64 = AtomicU64::new(0);

#[derive(Default)]
struct Pool {
    /// Each ends with the last half that has it.
    assigned: Vec<Weak<Worker>>,
    turn: usize,
    volunteers: Vec<Arc<Worker>>,
    /// The halves that take volunteers.
    takers: usize,
    reviewer: Option<Thread>,
    /// Since the last review: `None` if nothing was copied, else whether that kept a thread busy.
    demand: Option<bool>,
}

impl Pool {
    /// More threads than cores would gain nothing, so from then on halves share them.
    fn assign(&mut self, count: usize) -> std::io::Result<Vec<Arc<Worker>>> {
        let mut all = Vec::from_iter(self.assigned.iter().filter_map(Weak::upgrade));
        let fresh = count.min(count.max(cores()).saturating_sub(all.len()));
        let mut crew = Vec::new();
        (0..fresh).try_for_each(|_| Worker::start().map(|it| crew.push(Arc::new(it))))?;
        let shared = all.iter().cycle().skip(self.turn % all.len().max(1));
        crew.extend(shared.take(count - fresh).cloned());
        all.extend_from_slice(&crew[..fresh]);
        self.assigned = all.iter().map(Arc::downgrade).collect();
        Ok(crew)
    }
}

fn cores() -> usize {
    thread::available_parallelism().map_or(1, usize::from)
}

/// The workers of one half.
pub struct Crew {
    workers: Vec<Arc<Worker>>,
    /// So that halves with one lane do not all use the first.
    offset: usize,
    /// If it takes volunteers, the edition that it has.
    edition: Option<u64>,
    birth: Birth,
}

impl Crew {
    pub fn new(threads: Option<usize>) -> Self {
        let mut pool = POOL.lock();
        pool.takers += usize::from(threads.is_none());
        pool.turn += 1;
        let workers = threads.map_or(Ok(Vec::new()), |count| pool.assign(count));
        Self {
            workers: workers.unwrap_or_else(|cause| {
                log::warn!(
                    "cannot start a worker for NCCL_SOCKET_NTHREADS: {cause}; the host's thread will \
                     move this connection's bytes"
                );
                Vec::new()
            }),
            offset: pool.turn,
            edition: threads.is_none().then_some(u64::MAX),
            birth: Birth::now(),
        }
    }

    /// Returns whether its workers have changed.
    pub fn refresh(&mut self) -> bool {
        let latest = EDITION.load(Ordering::Relaxed);
        let is_stale = self.edition.is_some_and(|edition| edition != latest);
        if is_stale {
            let volunteers = POOL.lock().volunteers.clone();
            (self.workers, self.edition) = (volunteers, Some(latest));
        }
        is_stale
    }

    #[inline]
    pub fn worker_of(&self, lane: usize) -> Option<&Arc<Worker>> {
        let index = (self.offset + lane).checked_rem(self.workers.len())?;
        Some(&self.workers[index])
    }
}

impl Drop for Crew {
    fn drop(&mut self) {
        if self.edition.is_some() && !self.birth.is_inherited() {
            let mut pool = POOL.lock();
            pool.takers -= 1;
            (pool.reviewer.iter().filter(|_| pool.takers == 0)).for_each(Thread::unpark);
        }
    }
}

/// A thread has been copying for a while.
pub(super) fn on_copying(is_busy: bool) {
    let mut pool = POOL.lock();
    pool.demand = pool.demand.max(Some(is_busy));
    if is_busy && pool.takers > 0 && pool.reviewer.is_none() {
        // From the busy thread, so that the workers may run on the cores that NCCL chose for it.
        let reviewer = threads::spawn("braid pool", || review(idle_cores()));
        pool.reviewer = reviewer.ok().map(|reviewer| reviewer.thread().clone());
    }
}

/// Each call says how many there were since the last.
fn idle_cores() -> impl FnMut() -> f64 {
    let mut last = Usage::now();
    move || {
        let usages = std::mem::replace(&mut last, Usage::now()).zip(last);
        usages.map_or(0.0, |(earlier, now)| now.idle_since(earlier, cores()))
    }
}

/// How many volunteers there should be.
fn wanted(running: usize, is_busy: bool, idle_cores: f64) -> usize {
    match idle_cores {
        SPARE.. if is_busy => MAX_VOLUNTEERS.min(running + 1),
        CROWDED.. => running,
        _ => running.saturating_sub(1),
    }
}

fn review(mut idle_cores: impl FnMut() -> f64) {
    let (mut volunteers, mut quiet) = (Vec::new(), 0);
    loop {
        thread::park_timeout(REVIEW_PACE);
        let demand = POOL.lock().demand.take();
        quiet = if demand.is_some() { 0 } else { quiet + 1 };
        let (running, is_busy) = (volunteers.len(), demand == Some(true));
        let count = wanted(running, is_busy, idle_cores());
        if count > running {
            volunteers.extend(Worker::start().ok().map(Arc::new));
        }
        volunteers.truncate(count);

        let mut pool = POOL.lock();
        let is_over = pool.takers == 0 || quiet == QUIET_REVIEWS;
        if is_over {
            (pool.reviewer, volunteers) = (None, Vec::new());
        }
        if volunteers.len() != pool.volunteers.len() {
            pool.volunteers.clone_from(&volunteers);
            EDITION.fetch_add(1, Ordering::Relaxed);
        }
        if is_over {
            return;
        }
    }
}

#[cfg(test)]
mod tests {
    use std::time::Instant;

    use super::super::{WORKER_PIECE, demand};
    use super::*;

    #[test]
    fn volunteers_come_only_to_a_busy_thread_with_cores_to_spare_and_leave_a_crowd() {
        assert_eq!([1.9, 2.0].map(|idle| wanted(0, true, idle)), [0, 1]);
        assert_eq!([0, 1].map(|running| wanted(running, false, 60.0)), [0, 1]);
        assert_eq!(wanted(MAX_VOLUNTEERS, true, 60.0), MAX_VOLUNTEERS);
        assert_eq!([0.3, 0.2].map(|idle| wanted(2, true, idle)), [2, 1]);
    }

    /// In a process of its own, which has a pool of its own.
    #[test]
    fn a_half_follows_the_volunteers() {
        static IDLE_CORES: AtomicU64 = AtomicU64::new(8);
        assert!(crate::fork::holds_in_child(|| {
            let (mut crew, mut declining) = (Crew::new(None), Crew::new(Some(0)));
            let reviewer = thread::spawn(|| review(|| IDLE_CORES.load(Ordering::Relaxed) as f64));
            POOL.lock().reviewer = Some(reviewer.thread().clone());
            let pause = |millis| thread::sleep(Duration::from_millis(millis));
            let mut copy = |copying, resting| {
                demand::meter(WORKER_PIECE as usize, || (pause(copying), 1).1);
                pause(resting);
                crew.refresh();
                declining.refresh();
                assert!(declining.worker_of(0).is_none());
                crew.workers.len()
            };
            let start = Instant::now();
            while start.elapsed() < 3 * REVIEW_PACE {
                assert_eq!(copy(0, 20), 0);
            }
            while copy(5, 0) < 2 {}
            IDLE_CORES.store(0, Ordering::Relaxed);
            while copy(5, 0) > 0 {}
            drop(crew);
            reviewer.join().is_ok()
        }));
    }
}

//! The threads that wait for firmware and for neighbours, so that no other thread has to.
//!
//! Each job gets a thread at once, up to a limit, and a thread ends when no job is left.

use std::collections::VecDeque;
use std::ops::{Deref, DerefMut};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Mutex};

use crate::error::{Result, error};
use crate::locks::{PerProcess, lock};
use crate::threads;

/// Makes and connects queue pairs. A dead neighbour keeps a thread for a second, hence so many.
static BUILDS: Builders = Builders::new(32);

/// Destroys them. It is apart, so that no fence waits behind a dead neighbour. A NIC's firmware
/// takes no more commands at once.
static STOPS: Builders = Builders::new(16);

type Job = Box<dyn FnOnce() + Send>;

#[derive(Default)]
struct Queue {
    /// The first so many are urgent.
    jobs: VecDeque<Job>,
    urgent: usize,
    threads: usize,
}

impl Queue {
    /// Returns whether the caller has to find it one more thread.
    fn push(&mut self, job: Job, is_urgent: bool, most_threads: usize) -> bool {
        let place = if is_urgent {
            self.urgent
        } else {
            self.jobs.len()
        };
        self.jobs.insert(place, job);
        self.urgent += usize::from(is_urgent);
        let has_room = self.threads < most_threads;
        self.threads += usize::from(has_room);
        has_room
    }

    /// A thread that gets `None` has left.
    fn pop(&mut self) -> Option<Job> {
        let job = self.jobs.pop_front();
        self.urgent = self.urgent.saturating_sub(1);
        self.threads -= usize::from(job.is_none());
        job
    }
}

fn work(next: impl Fn() -> Option<Job>) {
    while let Some(job) = next() {
        if catch_unwind(AssertUnwindSafe(job)).is_err() {
            log::warn!("internal error in a builder thread; a lane may never be replaced");
        }
    }
}

struct Builders {
    queue: PerProcess<Queue>,
    most_threads: usize,
}

impl Builders {
    const fn new(most_threads: usize) -> Self {
        Self {
            queue: PerProcess::new(),
            most_threads,
        }
    }

    fn run(&'static self, is_urgent: bool, job: impl FnOnce() + Send + 'static) {
        let needs_thread = self
            .queue
            .lock()
            .push(Box::new(job), is_urgent, self.most_threads);
        let serve = || work(|| self.queue.lock().pop());
        if needs_thread && threads::spawn("braid builder", serve).is_err() {
            let mut queue = self.queue.lock();
            if queue.threads > 1 {
                queue.threads -= 1;
            } else {
                // With no builder to leave it to, late is better than never.
                drop(queue);
                serve();
            }
        }
    }
}

/// Builds that run one after another, in order. One connection's lanes to one neighbour share a
/// strand, so if that neighbour is dead they keep one thread between them. Urgent ones have a
/// thread of their own. Dropping it cancels those that have not begun.
#[derive(Default)]
pub struct Strand([Arc<Mutex<Queue>>; 2]);

impl Strand {
    /// An urgent job waits for none that is not, on any strand.
    pub fn run(&self, is_urgent: bool, job: impl FnOnce() + Send + 'static) {
        let queue = self.0[usize::from(is_urgent)].clone();
        let needs_thread = lock(&queue).push(Box::new(job), false, 1);
        if needs_thread {
            BUILDS.run(is_urgent, move || work(|| lock(&queue).pop()));
        }
    }
}

impl Drop for Strand {
    fn drop(&mut self) {
        let _cancelled = (self.0.each_ref()).map(|queue| std::mem::take(&mut lock(queue).jobs));
    }
}

/// Something that a NIC has to let go of.
pub trait Destroy: Send + 'static {
    /// Waits for firmware.
    fn destroy(self) -> Result<()>;
}

/// Dropping it leaves the destruction to a builder, so any thread may.
pub struct Deferred<T: Destroy>(Option<T>);

impl<T: Destroy> Deferred<T> {
    pub fn new(value: T) -> Self {
        Self(Some(value))
    }

    /// `done` runs on the builder.
    pub fn destroy_then(mut self, done: impl FnOnce(Result<()>) + Send + 'static) {
        self.hand_over(done);
    }

    fn hand_over(&mut self, done: impl FnOnce(Result<()>) + Send + 'static) {
        if let Some(value) = self.0.take() {
            // A host may be waiting for the answer.
            let destroy = || catch_unwind(AssertUnwindSafe(|| value.destroy()));
            let lost = |_| Err(error!(Internal, "internal error in a builder thread"));
            STOPS.run(false, move || done(destroy().unwrap_or_else(lost)));
        }
    }
}

impl<T: Destroy> Drop for Deferred<T> {
    fn drop(&mut self) {
        self.hand_over(|outcome| outcome.unwrap_or_else(|why| why.report()));
    }
}

impl<T: Destroy> Deref for Deferred<T> {
    type Target = T;

    #[inline]
    fn deref(&self) -> &T {
        self.0.as_ref().expect("it is taken only at the end")
    }
}

impl<T: Destroy> DerefMut for Deferred<T> {
    fn deref_mut(&mut self) -> &mut T {
        self.0.as_mut().expect("it is taken only at the end")
    }
}

#[cfg(test)]
mod tests {
    use std::sync::{Barrier, mpsc};
    use std::time::Duration;

    use super::*;

    #[test]
    fn jobs_run_side_by_side_up_to_the_limit_and_the_rest_follow() {
        static THREE: Builders = Builders::new(3);
        let (together, (done, ended)) = (Arc::new(Barrier::new(3)), mpsc::channel());
        for _ in 0..9 {
            let (together, done) = (together.clone(), done.clone());
            THREE.run(false, move || {
                together.wait();
                done.send(THREE.queue.lock().threads).unwrap();
            });
        }
        for _ in 0..9 {
            assert!(ended.recv_timeout(Duration::from_secs(30)).unwrap() <= 3);
        }
    }

    #[test]
    fn urgent_jobs_go_first_in_their_own_order() {
        let (mut queue, (done, ended)) = (Queue::default(), mpsc::channel());
        for (job, is_urgent) in [(3, false), (1, true), (4, false), (2, true)] {
            let done = done.clone();
            queue.push(Box::new(move || done.send(job).unwrap()), is_urgent, 1);
        }
        std::iter::from_fn(|| queue.pop()).for_each(|job| job());
        assert!(ended.try_iter().eq(1..=4));
    }

    #[test]
    fn a_strand_keeps_its_order_and_holds_up_no_other() {
        let (stuck, free) = (Strand::default(), Strand::default());
        let ((release, gate), (done, ended)) = (mpsc::channel::<()>(), mpsc::channel());
        stuck.run(false, move || _ = gate.recv());
        for job in 1..100 {
            let done = done.clone();
            stuck.run(false, move || done.send(job).unwrap());
        }
        free.run(false, move || done.send(0).unwrap());
        assert_eq!(ended.recv_timeout(Duration::from_secs(30)), Ok(0));
        drop(release);
        assert!(ended.iter().eq(1..100));
    }
}

//! The threads that wait for firmware and for neighbours, so that no other thread has to.
//!
//! Each job gets a thread at once, up to a limit, and a thread ends when no job is left.

use std::collections::VecDeque;
use std::ops::{Deref, DerefMut};
use std::panic::{AssertUnwindSafe, catch_unwind};

use crate::error::Result;
use crate::locks::PerProcess;
use crate::threads;

/// Makes and connects queue pairs. A dead neighbour keeps a thread for a second, hence so many.
pub static BUILDS: Builders = Builders::new(32);

/// Destroys them. It is apart, so that no fence waits behind a dead neighbour. A NIC's firmware
/// takes no more commands at once.
pub static STOPS: Builders = Builders::new(16);

#[derive(Default)]
struct Queue {
    jobs: VecDeque<Box<dyn FnOnce() + Send>>,
    threads: usize,
}

pub struct Builders {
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

    pub fn run(&'static self, job: impl FnOnce() + Send + 'static) {
        let mut queue = self.queue.lock();
        queue.jobs.push_back(Box::new(job));
        if queue.threads == self.most_threads {
            return;
        }
        queue.threads += 1;
        drop(queue);
        if threads::spawn("braid builder", || self.work()).is_err() {
            // Late is better than never.
            self.work();
        }
    }

    fn work(&self) {
        loop {
            let mut queue = self.queue.lock();
            let Some(job) = queue.jobs.pop_front() else {
                queue.threads -= 1;
                return;
            };
            drop(queue);
            if catch_unwind(AssertUnwindSafe(job)).is_err() {
                log::warn!("internal error in a builder thread; a lane may never be replaced");
            }
        }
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
            STOPS.run(move || done(value.destroy()));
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
    use std::sync::{Arc, Barrier, mpsc};
    use std::time::Duration;

    use super::*;

    #[test]
    fn jobs_run_side_by_side_up_to_the_limit_and_the_rest_follow() {
        static THREE: Builders = Builders::new(3);
        let (together, (done, ended)) = (Arc::new(Barrier::new(3)), mpsc::channel());
        for _ in 0..9 {
            let (together, done) = (together.clone(), done.clone());
            THREE.run(move || {
                together.wait();
                done.send(THREE.queue.lock().threads).unwrap();
            });
        }
        for _ in 0..9 {
            assert!(ended.recv_timeout(Duration::from_secs(30)).unwrap() <= 3);
        }
    }
}

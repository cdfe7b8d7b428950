//! A worker's thread, which serves in turn the queues that have jobs, and sleeps when none can go on.

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering, fence};
use std::sync::mpsc::{self, Receiver, SyncSender, TryRecvError};
use std::thread;

use super::queue::{JobQueue, Step};
use crate::bell::Bell;
use crate::clock::{self, MICROSECOND, Nanos};
use crate::fork::Birth;
use crate::tcp::socket;
use crate::threads;

/// How long a worker stays awake for more, which is about what waking it would take.
const LINGER: Nanos = 20 * MICROSECOND;

/// A host waits if a worker is this many jobs behind in even looking at them.
const NOTICES: usize = 4096;

struct Sleeper {
    bell: Bell,
    is_asleep: AtomicBool,
}

pub struct Worker {
    birth: Birth,
    sleeper: Arc<Sleeper>,
    /// The thread ends when this is dropped.
    notices: Option<SyncSender<Arc<JobQueue>>>,
}

impl Worker {
    pub fn start() -> io::Result<Self> {
        let sleeper = Arc::new(Sleeper {
            bell: Bell::new()?,
            is_asleep: AtomicBool::new(false),
        });
        let (own, (notices, arrivals)) = (sleeper.clone(), mpsc::sync_channel(NOTICES));
        threads::spawn("braid worker", move || run(&own, &arrivals))?;
        Ok(Self {
            birth: Birth::now(),
            sleeper,
            notices: Some(notices),
        })
    }

    /// The queue has a new job, or has been cancelled.
    pub fn notify(&self, queue: &Arc<JobQueue>) {
        let sent = (self.notices.as_ref()).map(|notices| notices.send(queue.clone()));
        // Either the thread finds the notice before it sleeps, or we find it asleep.
        fence(Ordering::SeqCst);
        if !matches!(sent, Some(Ok(()))) {
            queue.fail(io::Error::other("its worker has ended"));
        } else if self.sleeper.is_asleep.load(Ordering::Relaxed) {
            self.sleeper.bell.ring();
        }
    }

    /// A forked child has no such thread, and a lock that the thread held is held for ever.
    pub fn is_inherited(&self) -> bool {
        self.birth.is_inherited()
    }
}

/// Nobody waits for the thread: each handle has already taken back its jobs.
impl Drop for Worker {
    fn drop(&mut self) {
        let notices = self.notices.take();
        if self.is_inherited() {
            std::mem::forget(notices);
        } else {
            drop(notices);
            self.sleeper.bell.ring();
        }
    }
}

fn run(sleeper: &Sleeper, notices: &Receiver<Arc<JobQueue>>) {
    let (mut queues, mut awaited) = (Vec::<Arc<JobQueue>>::new(), Vec::new());
    let (mut last_moved, mut may_sleep) = (0, false);
    loop {
        match notices.try_recv() {
            Ok(queue) if queues.iter().any(|known| Arc::ptr_eq(known, &queue)) => continue,
            Ok(queue) => {
                queues.push(queue);
                continue;
            }
            Err(TryRecvError::Disconnected) => return,
            Err(TryRecvError::Empty) => {}
        }
        awaited.clear();
        let mut has_moved = false;
        queues.retain(|queue| {
            match queue.serve() {
                Step::Idle => return false,
                Step::Waits(socket) => awaited.push(socket),
                Step::Moved | Step::Ended => has_moved = true,
            }
            true
        });
        let now = clock::now();
        if has_moved {
            last_moved = now;
        } else if may_sleep {
            awaited.push(sleeper.bell.watch());
            socket::wait(&mut awaited);
            sleeper.bell.silence();
            last_moved = clock::now();
        } else {
            thread::yield_now();
        }
        // It says so first, and then looks once more.
        may_sleep = now >= last_moved + LINGER;
        sleeper.is_asleep.store(may_sleep, Ordering::Relaxed);
        fence(Ordering::SeqCst);
    }
}

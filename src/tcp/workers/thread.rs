//! A worker's thread, which serves its queues in turn and sleeps when none can go on.

use std::io;
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, Sender, TryRecvError};
use std::thread::{self, JoinHandle};

use super::queue::{JobQueue, Step};
use crate::bell::Bell;
use crate::clock::{self, MICROSECOND, Nanos};
use crate::fork::Birth;
use crate::tcp::socket;
use crate::threads;

/// How long a worker stays awake for more, which is about what waking it would take.
const LINGER: Nanos = 50 * MICROSECOND;

pub struct Worker {
    birth: Birth,
    work: Arc<Bell>,
    done: Arc<Bell>,
    running: Option<(Sender<Arc<JobQueue>>, JoinHandle<()>)>,
}

impl Worker {
    pub fn start(done: Arc<Bell>) -> io::Result<Self> {
        let work = Arc::new(Bell::new()?);
        let (bells, (new_queues, arrivals)) = ((work.clone(), done.clone()), mpsc::channel());
        let thread = threads::spawn("braid worker", move || run(&bells.0, &bells.1, &arrivals))?;
        Ok(Self {
            birth: Birth::now(),
            work,
            done,
            running: Some((new_queues, thread)),
        })
    }

    pub fn assign(&self, queue: Arc<JobQueue>) -> io::Result<()> {
        let sent = self.running.as_ref().map(|(queues, _)| queues.send(queue));
        sent.and_then(Result::ok)
            .ok_or_else(|| io::Error::other("the thread has ended"))
    }

    /// A forked child has no such thread, and a lock that the thread held is held for ever.
    pub fn is_inherited(&self) -> bool {
        self.birth.is_inherited()
    }

    pub fn wake(&self) {
        self.work.ring();
    }

    pub fn done(&self) -> &Arc<Bell> {
        &self.done
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        if self.is_inherited() {
            std::mem::forget(self.running.take());
        } else if let Some((new_queues, thread)) = self.running.take() {
            drop(new_queues);
            self.wake();
            let _ = thread.join();
        }
    }
}

fn run(work: &Bell, done: &Bell, arrivals: &Receiver<Arc<JobQueue>>) {
    let (mut queues, mut awaited) = (Vec::<Arc<JobQueue>>::new(), Vec::new());
    let mut last_moved = 0;
    loop {
        match arrivals.try_recv() {
            Ok(queue) => {
                queues.push(queue);
                continue;
            }
            Err(TryRecvError::Disconnected) => return,
            Err(TryRecvError::Empty) => {}
        }
        queues.retain(|queue| !queue.is_over());
        awaited.clear();
        awaited.push(work.watch());
        let mut has_moved = false;
        for queue in &queues {
            match queue.serve() {
                Step::Idle => {}
                Step::Waits(socket) => awaited.push(socket),
                Step::Moved => has_moved = true,
                Step::Ended => {
                    has_moved = true;
                    done.ring();
                }
            }
        }
        if has_moved {
            last_moved = clock::now();
            continue;
        }
        while !socket::poll(&mut awaited) {
            if clock::now() >= last_moved + LINGER {
                socket::wait(&mut awaited);
                break;
            }
            thread::yield_now();
        }
        if awaited[0].revents != 0 {
            work.silence();
        }
    }
}

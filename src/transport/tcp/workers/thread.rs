//! A worker's thread, which attends to its desks in turn and sleeps when none can go on.

use std::io;
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, Sender, TryRecvError};
use std::thread::{self, JoinHandle};

use super::desk::{Desk, Step};
use crate::bell::Bell;
use crate::clock::{self, MICROSECOND, Nanos};
use crate::threads;
use crate::transport::tcp::socket;

/// How long a worker stays awake for more, which is about what waking it would take.
const LINGER: Nanos = 50 * MICROSECOND;

pub struct Worker {
    process: u32,
    work: Arc<Bell>,
    done: Arc<Bell>,
    running: Option<(Sender<Arc<Desk>>, JoinHandle<()>)>,
}

impl Worker {
    pub fn start(done: Arc<Bell>) -> io::Result<Self> {
        let work = Arc::new(Bell::new()?);
        let (bells, (new_desks, arrivals)) = ((work.clone(), done.clone()), mpsc::channel());
        let thread = threads::spawn("braid worker", move || run(&bells.0, &bells.1, &arrivals))?;
        Ok(Self {
            process: std::process::id(),
            work,
            done,
            running: Some((new_desks, thread)),
        })
    }

    pub fn assign(&self, desk: Arc<Desk>) -> io::Result<()> {
        let sent = self.running.as_ref().map(|(desks, _)| desks.send(desk));
        sent.and_then(Result::ok)
            .ok_or_else(|| io::Error::other("the thread has ended"))
    }

    /// A forked child has no such thread, and a lock that the thread held is held for ever.
    pub fn is_inherited(&self) -> bool {
        self.process != std::process::id()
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
        } else if let Some((new_desks, thread)) = self.running.take() {
            drop(new_desks);
            self.wake();
            let _ = thread.join();
        }
    }
}

fn run(work: &Bell, done: &Bell, arrivals: &Receiver<Arc<Desk>>) {
    let (mut desks, mut awaited) = (Vec::<Arc<Desk>>::new(), Vec::new());
    let mut last_moved = 0;
    loop {
        match arrivals.try_recv() {
            Ok(desk) => {
                desks.push(desk);
                continue;
            }
            Err(TryRecvError::Disconnected) => return,
            Err(TryRecvError::Empty) => {}
        }
        desks.retain(|desk| !desk.is_over());
        awaited.clear();
        awaited.push(work.watch());
        let mut has_moved = false;
        for desk in &desks {
            match desk.attend() {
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

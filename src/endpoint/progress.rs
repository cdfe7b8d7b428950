//! The thread that takes in connections, and serves the contexts that nobody is calling.

use std::sync::atomic::Ordering;
use std::sync::{Arc, MutexGuard};
use std::thread::JoinHandle;

use super::accept::Acceptor;
use super::backoff::{Backoff, Pause};
use super::engine::Engine;
use super::shared::{ContextState, Shared};
use super::sleep::{Need, PollSet};
use crate::clock::{self, MICROSECOND, MILLISECOND, Nanos, SECOND};
use crate::error::{Doing, Result};
use crate::locks::{lock, try_lock};
use crate::threads;

/// How long it looks for more work before it sleeps.
const POLLING_TIME: Nanos = 100 * MICROSECOND;

/// The same while a large transfer arrives. Nothing finishes meanwhile, and the sender would pay for
/// each wake-up.
const BULK_POLLING_TIME: Nanos = MILLISECOND;

/// Between looks at a context that is being called. The pause grows while that lasts.
const SHORTEST_PAUSE: Nanos = MILLISECOND;
const LONGEST_PAUSE: Nanos = 4 * MILLISECOND;

/// How long closing waits for what has been sent to leave.
const LINGER: Nanos = 5 * SECOND;

/// Owns the thread. The endpoint and its contexts each hold it, and the last of them closes it.
pub(super) struct Running {
    pub shared: Arc<Shared>,
    thread: Option<JoinHandle<()>>,
}

impl Running {
    pub fn start(shared: Arc<Shared>, acceptor: Acceptor) -> Result<Self> {
        let own = shared.clone();
        let thread = threads::spawn("braid progress", move || run(&own, acceptor))
            .doing("start the progress thread")?;
        Ok(Self {
            shared,
            thread: Some(thread),
        })
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        let thread = self.thread.take();
        if self.shared.is_inherited() {
            std::mem::forget(thread);
        } else {
            self.shared.bell.announce();
            let _ = thread.map(JoinHandle::join);
        }
    }
}

#[derive(Clone, Copy, Default)]
struct Watch {
    /// Until then, the context is left to its holder.
    next_look: Nanos,
    pause: Nanos,
    /// Its bell's place in the last sleep.
    bell: Option<usize>,
    has_rung: bool,
}

impl Watch {
    /// The engine, if it is this thread's to serve. Its holder's next call then rings our bell.
    fn take<'a>(&mut self, state: &'a ContextState, now: Nanos) -> Option<MutexGuard<'a, Engine>> {
        if now < self.next_look {
            return None;
        }
        let unattended = state.unattended.swap(true, Ordering::Relaxed);
        let engine = unattended.then(|| try_lock(&state.engine)).flatten();
        let Some(mut engine) = engine else {
            self.pause = (2 * self.pause).clamp(SHORTEST_PAUSE, LONGEST_PAUSE);
            self.next_look = now + self.pause;
            return None;
        };
        self.pause = 0;
        engine.is_watched = true;
        // A holder that sleeps in a wait listens for the context's bell and sockets itself.
        (!engine.holder_sleeps).then_some(engine)
    }
}

fn run(shared: &Shared, mut acceptor: Acceptor) {
    let mut watches = vec![Watch::default(); shared.contexts.len()];
    let (mut poll_set, mut last_work, mut deadline) = (PollSet::default(), 0, None);
    let mut backoff = Backoff::default();
    loop {
        let now = clock::now();
        if shared.bell.take_news() {
            deadline = Some(now + LINGER);
        }
        let (mut worked, mut patience) = (acceptor.advance(shared), POLLING_TIME);
        for (state, watch) in shared.contexts.iter().zip(&mut watches) {
            if let Some(mut engine) = watch.take(state, now) {
                if std::mem::take(&mut watch.has_rung) {
                    state.local.bell.silence();
                }
                worked |= engine.advance(None);
                if engine.is_receiving_bulk() {
                    patience = BULK_POLLING_TIME;
                }
            }
        }
        let owes = |state: &ContextState| lock(&state.engine).owes_delivery();
        if deadline.is_some_and(|deadline| now >= deadline || !shared.contexts.iter().any(owes)) {
            break;
        } else if worked {
            last_work = clock::now();
            continue;
        }
        let idle = now.saturating_sub(last_work);
        match backoff.pause(now, idle, patience) {
            Pause::None => {}
            Pause::Yield => backoff.yield_processor(),
            Pause::Sleep => {
                poll_set.clear();
                if acceptor.is_busy() || deadline.is_some() {
                    poll_set.need(Need::Polling);
                }
                sleep(shared, &acceptor, &mut watches, &mut poll_set, now, idle);
            }
        }
    }
    drop(acceptor);
    for state in &shared.contexts {
        lock(&state.engine).close();
    }
}

fn sleep(
    shared: &Shared,
    acceptor: &Acceptor,
    watches: &mut [Watch],
    poll_set: &mut PollSet,
    now: Nanos,
    idle: Nanos,
) {
    let own_bells = [&shared.bell, &acceptor.bell].map(|bell| (bell, poll_set.listen_for(bell)));
    let mut limit = Nanos::MAX;
    for (state, watch) in shared.contexts.iter().zip(&mut *watches) {
        watch.bell = watch.take(state, now).map(|engine| {
            engine.watch(poll_set);
            poll_set.listen_for(&state.local.bell)
        });
        if now < watch.next_look {
            limit = limit.min(watch.next_look - now);
        }
    }
    poll_set.sleep(idle, limit);
    for (bell, place) in own_bells {
        if poll_set.has_rung(place) {
            bell.silence();
        }
    }
    for watch in watches {
        watch.has_rung |= watch.bell.is_some_and(|place| poll_set.has_rung(place));
    }
}

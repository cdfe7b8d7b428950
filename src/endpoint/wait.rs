//! The calls that wait for operations, and drive them meanwhile.

use std::sync::MutexGuard;
use std::sync::atomic::Ordering;
use std::time::Duration;

use super::backoff::Pause;
use super::engine::Engine;
use super::{Completion, Context, Counter, Counts, MAX_PENDING, Operation};
use crate::clock::{self, MILLISECOND, Nanos};
use crate::error::{Result, error};
use crate::locks::lock;

/// How long without progress a wait polls before it sleeps.
const POLLING_TIME: Nanos = MILLISECOND;

/// How long a full context waits for a detached or injected operation to make room.
const ROOM_WAIT: Duration = Duration::from_secs(1);

/// A `timeout` of `None` waits for ever, and one of zero looks once. The waiting thread does the
/// context's work itself: it polls for up to a millisecond after the last progress, then sleeps.
impl Context {
    /// Takes an operation's completion. `None` means that it is still pending. The error is for a
    /// handle that is stale or another context's.
    pub fn wait(
        &mut self,
        operation: Operation,
        timeout: Option<Duration>,
    ) -> Result<Option<Completion>> {
        self.check_process()?;
        self.drive(Some(operation), timeout, |engine| {
            engine.operations().take(operation).transpose()
        })
        .transpose()
    }

    /// Blocks until an operation has ended, and returns an error unless it was done.
    pub fn finish(&mut self, operation: Operation) -> Result<Completion> {
        loop {
            if let Some(completion) = self.wait(operation, None)? {
                return completion.into_result();
            }
        }
    }

    /// Takes the oldest completion: of any operation, or of a peer's put with data.
    pub fn wait_any(&mut self, timeout: Option<Duration>) -> Option<Completion> {
        self.drive(None, timeout, Engine::take_completion)
    }

    /// Returns whether an operation's slices are no longer touched, which for a put comes before
    /// its completion. The completion is not taken.
    pub fn wait_reusable(
        &mut self,
        operation: Operation,
        timeout: Option<Duration>,
    ) -> Result<bool> {
        self.check_process()?;
        let reusable = self.drive(Some(operation), timeout, |engine| {
            let reusable = engine.operations().is_reusable(operation);
            Some(reusable).filter(|reusable| !matches!(reusable, Ok(false)))
        });
        reusable.unwrap_or(Ok(false))
    }

    /// Waits until a counter's successes and errors together reach `total`. `None` means that
    /// they have not yet.
    pub fn wait_counts(
        &mut self,
        counter: Counter,
        total: u64,
        timeout: Option<Duration>,
    ) -> Option<Counts> {
        self.drive(None, timeout, |engine| {
            let counts = *engine.operations().counts(counter);
            (counts.successes.saturating_add(counts.errors) >= total).then_some(counts)
        })
    }

    /// Returns whether all that has been transmitted has left or failed, and every put, get and
    /// atomic has ended, so that the process may exit. A large send that no receive has matched is
    /// not waited for.
    pub fn flush(&mut self, timeout: Option<Duration>) -> bool {
        let is_flushed = |engine: &mut Engine| (!engine.owes_delivery()).then_some(());
        self.drive(None, timeout, is_flushed).is_some()
    }

    /// Reads a counter.
    pub fn counts(&mut self, counter: Counter) -> Counts {
        let mut engine = self.enter();
        engine.advance(None);
        *engine.operations().counts(counter)
    }

    /// Sets a counter, which goes on from there.
    pub fn set_counts(&mut self, counter: Counter, counts: Counts) {
        *self.enter().operations().counts(counter) = counts;
    }

    /// Gives up the handle of an operation, which goes on. It is counted, and leaves a completion
    /// for [`Self::wait_any`] only if it fails.
    pub fn detach(&mut self, operation: Operation) -> Result<()> {
        self.check_process()?;
        self.enter().operations().detach(operation)
    }

    /// Cancels an operation that has had no effect yet: a receive that no message has matched, a
    /// large send that no receive has, or anything that has not left. It then completes as
    /// [`Outcome::Cancelled`](super::Outcome::Cancelled). Any other operation ends as it would
    /// have. Either way there is one completion.
    pub fn cancel(&mut self, operation: Operation) -> Result<()> {
        self.check_process()?;
        self.enter().cancel(operation)
    }

    /// Every call begins here, and keeps the progress thread away by doing its work.
    pub(super) fn enter(&self) -> MutexGuard<'_, Engine> {
        self.running.shared.assert_process();
        let state = self.state();
        let is_due = state.unattended.load(Ordering::Relaxed);
        if is_due {
            state.unattended.store(false, Ordering::Relaxed);
        }
        let mut engine = lock(&state.engine);
        engine.holder_sleeps = false;
        if std::mem::take(&mut engine.is_watched) {
            // What it sleeps on is about to change.
            self.running.shared.bell.ring();
        }
        if is_due {
            engine.advance(None);
        }
        engine
    }

    pub(super) fn enter_with_room(&self) -> Result<MutexGuard<'_, Engine>> {
        self.check_process()?;
        let mut engine = self.enter();
        if engine.operations().has_room() {
            return Ok(engine);
        }
        let may_free = engine.operations().has_detached();
        drop(engine);
        let has_room = |engine: &mut Engine| engine.operations().has_room().then_some(());
        if may_free && self.drive(None, Some(ROOM_WAIT), has_room).is_some() {
            return Ok(self.enter());
        }
        Err(error!(
            InvalidUsage,
            "the context already has {MAX_PENDING} operations; wait for some and try again"
        ))
    }

    /// Advances the context until `goal` gives something. The peer of `awaited` comes first.
    fn drive<T>(
        &self,
        awaited: Option<Operation>,
        timeout: Option<Duration>,
        mut goal: impl FnMut(&mut Engine) -> Option<T>,
    ) -> Option<T> {
        let mut engine = self.enter();
        if let Some(reached) = goal(&mut engine) {
            return Some(reached);
        }
        let mut awaited = awaited.filter(|_| timeout != Some(Duration::ZERO));
        let mut worked = engine.advance(awaited);
        if let Some(reached) = goal(&mut engine) {
            return Some(reached);
        }
        let start = clock::now();
        // So that a caller who waits again and again does not poll anew each time.
        let mut last_work = engine.idle_since.take().unwrap_or(start);
        let span = timeout.and_then(|timeout| Nanos::try_from(timeout.as_nanos()).ok());
        let deadline = span.map_or(Nanos::MAX, |span| start.saturating_add(span));
        let (state, mut now) = (self.state(), start);
        let reached = loop {
            if worked {
                last_work = now;
            }
            if now >= deadline {
                engine.idle_since = Some(last_work);
                break None;
            }
            let idle = now - last_work;
            let mut backoff = engine.backoff;
            let pause = backoff.pause(now, idle, POLLING_TIME);
            if pause != Pause::Sleep {
                // Others need the lock, to expose a region or revoke a key.
                drop(engine);
                if pause == Pause::Yield {
                    backoff.yield_processor();
                }
                engine = self.enter();
                engine.backoff = backoff;
            } else if awaited.take().is_none() {
                let mut poll_set = std::mem::take(&mut engine.poll_set);
                poll_set.clear();
                engine.watch(&mut poll_set);
                engine.holder_sleeps = true;
                drop(engine);
                let bell = poll_set.listen_for(&state.local.bell);
                poll_set.sleep(idle, deadline - now);
                if poll_set.has_rung(bell) {
                    state.local.bell.silence();
                }
                engine = lock(&state.engine);
                engine.poll_set = poll_set;
            }
            worked = engine.advance(awaited);
            if let Some(reached) = goal(&mut engine) {
                break Some(reached);
            }
            now = clock::now();
        };
        if engine.holder_sleeps {
            drop(engine);
            drop(self.enter());
        }
        reached
    }
}

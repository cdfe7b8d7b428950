//! The hand-over between a host and the monitor, apart from what they hand over.
//!
//! Whoever holds a half's lock does its ticks. The monitor leaves a flag raised after each visit,
//! and a host that sees it does the tick itself. So the monitor takes the lock only from a host
//! that seldom calls, or to bring news, and a busy host is not kept waiting for its thread.
//! An idle half dozes, and the host's next call wakes the monitor.
//!
//! A test compiles this file against loom, so all that it needs comes from `primitives`.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use super::primitives::{
    AtomicBool, AtomicRefCell, AtomicRefMut, AtomicU64, MILLISECOND, Mutex, Nanos, lock, now,
    try_lock, yield_now,
};

/// The monitor's pace while the host is doing the ticks.
pub const STANDBY_PACE: Nanos = 25 * MILLISECOND;

/// An idle half dozes once its host has not called for this long, by when telemetry shows it at rest.
pub const DOZE_AFTER: Nanos = 3000 * MILLISECOND;

/// Its ticks then only find what has come over its lanes unasked.
const DOZING_PACE: Nanos = 10_000 * MILLISECOND;

/// What is under the lock.
pub trait Protocol {
    type Input;
    type Output;

    /// Returns when the next is due.
    fn tick(&mut self, inputs: Vec<Self::Input>, outputs: &mut Vec<Self::Output>) -> Nanos;

    /// Whether it will never have another output.
    fn is_finished(&self) -> bool;

    /// Whether nobody waits for anything that its ticks do, until there is a call or an input.
    fn is_idle(&self) -> bool;
}

/// Carries out a half's outputs, without its lock. It waits for nothing.
pub trait ControlPlane<Input, Output> {
    /// Returns all that has come of earlier outputs, or from the peer.
    fn exchange(&mut self, outputs: Vec<Output>) -> Vec<Input>;

    /// When it needs an exchange even without a signal.
    fn timer(&self) -> Nanos;
}

pub trait Wake {
    /// Brings a signalled [`Handover::attend`].
    fn wake_monitor(&self);

    /// Requests may have finished without a call of the host's.
    fn wake_host(&self);
}

struct Mail<P: Protocol> {
    inputs: Vec<P::Input>,
    outputs: Vec<P::Output>,
    /// The half has nothing more to say than `outputs`.
    finished: bool,
    /// When the host last did a tick, as it does in its first call after each of the monitor's visits.
    called_at: Nanos,
    is_dozing: bool,
}

pub struct Handover<P: Protocol, C: ?Sized, W> {
    state: AtomicRefCell<P>,
    /// Asks the host for a tick, and is lowered by one. The mail's lock orders all else.
    attention: AtomicBool,
    /// When the next tick is due.
    due: AtomicU64,
    mail: Mutex<Mail<P>>,
    /// `None` once the half has finished.
    control: Mutex<Option<Box<C>>>,
    /// A closed half keeps itself alive until it has finished.
    lingering: Mutex<Option<Arc<dyn Send + Sync>>>,
    pub threads: W,
}

impl<P: Protocol, C: ControlPlane<P::Input, P::Output> + ?Sized, W: Wake> Handover<P, C, W> {
    pub fn new(state: P, control: Box<C>, threads: W) -> Self {
        Self {
            state: AtomicRefCell::new(state),
            attention: AtomicBool::new(false),
            due: AtomicU64::new(0),
            mail: Mutex::new(Mail {
                inputs: Vec::new(),
                outputs: Vec::new(),
                finished: false,
                called_at: now(),
                is_dozing: false,
            }),
            control: Mutex::new(Some(control)),
            lingering: Mutex::new(None),
            threads,
        }
    }

    #[inline]
    pub fn try_lock(&self) -> Option<AtomicRefMut<'_, P>> {
        self.state.try_borrow_mut().ok()
    }

    /// Nobody holds it for more than a moment.
    #[inline]
    pub fn lock(&self) -> AtomicRefMut<'_, P> {
        loop {
            match self.try_lock() {
                Some(state) => return state,
                None => yield_now(),
            }
        }
    }

    #[inline]
    pub fn asks_for_tick(&self) -> bool {
        self.attention.load(Ordering::Relaxed)
    }

    /// The host's next call is to do one.
    pub fn ask_for_tick(&self) {
        self.attention.store(true, Ordering::Relaxed);
    }

    #[cold]
    pub fn host_tick(&self, state: &mut P) {
        // A tick that could not be done is the monitor's, since this call may be the host's last.
        if self.tick(state, true) != Some(false) {
            self.threads.wake_monitor();
        }
    }

    /// Returns whether the monitor has to come, or `None` if it must be tried again.
    fn tick(&self, state: &mut P, by_host: bool) -> Option<bool> {
        let mail = &mut *try_lock(&self.mail)?;
        let due = state.tick(std::mem::take(&mut mail.inputs), &mut mail.outputs);
        let now = now();
        if by_host {
            mail.called_at = now;
        }
        let dozes = now >= mail.called_at + DOZE_AFTER && state.is_idle();
        let is_roused = std::mem::replace(&mut mail.is_dozing, dozes) && by_host;
        // Under the half's lock, so that no call can miss that it dozes.
        self.attention.store(dozes, Ordering::Relaxed);
        let due = if dozes { now + DOZING_PACE } else { due };
        self.due.store(due, Ordering::Relaxed);
        let was_finished = std::mem::replace(&mut mail.finished, state.is_finished());
        Some(is_roused || mail.finished && !was_finished || !mail.outputs.is_empty())
    }

    fn try_tick(&self) -> Option<bool> {
        let left_mail = self.tick(&mut *self.try_lock()?, false);
        self.threads.wake_host();
        left_mail
    }

    /// Passes mail between the half and its control plane until there is none. Returns when to come
    /// again, or `None` once the half has finished.
    pub fn serve(&self) -> Option<Nanos> {
        self.serve_with(&mut lock(&self.control))
    }

    fn serve_with(&self, slot: &mut Option<Box<C>>) -> Option<Nanos> {
        let control = slot.as_mut()?;
        let mut is_first = true;
        loop {
            let (outputs, finished) = {
                let mut mail = lock(&self.mail);
                (std::mem::take(&mut mail.outputs), mail.finished)
            };
            let mut inputs = control.exchange(outputs);
            if finished {
                *slot = None;
                return None;
            }
            let has_news = !inputs.is_empty();
            lock(&self.mail).inputs.append(&mut inputs);
            let left_mail = match std::mem::take(&mut is_first) || has_news {
                true => self.try_tick(),
                false => Some(false),
            };
            if left_mail != Some(true) {
                return Some(self.next_visit(left_mail.is_some()).min(control.timer()));
            }
        }
    }

    /// Ends a visit, which `has_ticked` or could not get the lock.
    fn next_visit(&self, has_ticked: bool) -> Nanos {
        self.ask_for_tick();
        let (now, due) = (now(), self.due.load(Ordering::Relaxed));
        match due.saturating_sub(now) {
            // The host's call may have been its last.
            _ if !has_ticked => now + MILLISECOND,
            // On a grid, so that one wake-up serves all idle connections.
            far if far > STANDBY_PACE => due - due % STANDBY_PACE,
            _ => due,
        }
    }

    /// The monitor's visit. Returns when to come again even without a signal.
    pub fn attend(&self, signalled: bool) -> Option<Nanos> {
        let (mut slot, now) = (lock(&self.control), now());
        // With nothing for the control plane to do, a visit makes no system call for it.
        let timer = slot.as_ref().map(|control| control.timer());
        if let Some(timer) = timer.filter(|&timer| !signalled && now < timer) {
            if !self.attention.swap(true, Ordering::Relaxed) {
                return Some(timer.min(now + 2 * STANDBY_PACE - now % STANDBY_PACE));
            }
            let left_mail = self.try_tick();
            if left_mail != Some(true) {
                return Some(timer.min(self.next_visit(left_mail.is_some())));
            }
        }
        let next = self.serve_with(&mut slot);
        if next.is_none() {
            drop(slot);
            lock(&self.lingering).take();
        }
        next
    }

    /// For a host that has closed the half. `owner` is kept until the monitor has finished it.
    pub fn leave(&self, owner: Arc<dyn Send + Sync>) {
        // Now if possible: the process may be about to exit.
        if try_lock(&self.control).is_none_or(|mut slot| self.serve_with(&mut slot).is_some()) {
            *lock(&self.lingering) = Some(owner);
            self.threads.wake_monitor();
        }
    }
}

//! The host and the monitor take turns on a half's state.
//!
//! Whoever has the turn does the half's upkeep. The monitor leaves a flag raised after each visit,
//! and a host that sees it does the upkeep itself. So the monitor takes the turn only from a host
//! that seldom calls, or to bring news, and a busy host is not kept waiting for its thread.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, Mutex, OnceLock};
use std::task::Waker;

use atomic_refcell::{AtomicRefCell, AtomicRefMut};

use super::backstage::{Backstage, Facts, Setup};
use super::monitor::{Ticket, Watched};

use super::{lock, try_lock};
use crate::clock::{self, MILLISECOND, Nanos};
use crate::connection::{Half, Input, LaneOf, Output};
use crate::error::{Error, Result, error};
use crate::memory::Regions;
use crate::transport::Lanes;
use crate::transport::verbs::Flusher;

/// The monitor's pace while the host is doing the upkeep.
const STANDBY_PACE: Nanos = 25 * MILLISECOND;

/// A half that two threads can take turns on.
pub trait SharedHalf: Half<Lanes: Lanes<Lane: Send>> + Send + Sync + 'static {}

impl<H: Half<Lanes: Lanes<Lane: Send>> + Send + Sync + 'static> SharedHalf for H {}

pub struct State<H> {
    // First, so that the lanes stop before their memory is deregistered.
    pub half: H,
    /// Made when GPU memory is first registered on a receive half.
    pub flusher: Option<Box<Flusher>>,
    pub regions: Regions,

    /// When a waiting host does the next upkeep.
    host_due: Nanos,
}

struct Mail<Lane> {
    inputs: Vec<Input<Lane>>,
    outputs: Vec<Output<Lane>>,
    /// The half has nothing more to say than `outputs`.
    finished: bool,
    /// Kept here because the backstage, which heard of it, may be gone.
    setup: Setup,
}

pub struct Shared<H: Half> {
    state: AtomicRefCell<State<H>>,
    /// Asks the host for an upkeep, and is lowered by one. The mail's lock orders all else.
    attention: AtomicBool,
    /// When the next upkeep is due.
    due: AtomicU64,
    mail: Mutex<Mail<LaneOf<H>>>,
    /// `None` once the half has finished.
    backstage: Mutex<Option<Backstage<LaneOf<H>>>>,
    /// A closed half keeps itself alive until it has finished.
    lingering: Mutex<Option<Arc<dyn Watched>>>,
    ticket: Arc<Ticket>,
    /// A host that waits on the lanes' sockets, which the monitor may have read or replaced.
    pub sleeper: OnceLock<Waker>,
    pub facts: Facts,
}

impl<H: SharedHalf> Shared<H> {
    pub fn new(
        half: H,
        backstage: Backstage<LaneOf<H>>,
        ticket: Arc<Ticket>,
        facts: Facts,
    ) -> Arc<Self> {
        Arc::new(Self {
            state: AtomicRefCell::new(State {
                half,
                flusher: None,
                regions: Regions::default(),

                host_due: 0,
            }),
            attention: AtomicBool::new(false),
            due: AtomicU64::new(0),

            mail: Mutex::new(Mail {
                inputs: Vec::new(),
                outputs: Vec::new(),
                finished: false,
                setup: Setup::Unheard,
            }),
            backstage: Mutex::new(Some(backstage)),
            lingering: Mutex::new(None),
            sleeper: OnceLock::new(),
            ticket,
            facts,
        })
    }

    #[inline(always)]
    pub fn try_turn(&self) -> Option<AtomicRefMut<'_, State<H>>> {
        self.state.try_borrow_mut().ok()
    }

    /// Nobody keeps the turn for more than a moment.
    #[inline(always)]
    pub fn turn(&self) -> AtomicRefMut<'_, State<H>> {
        loop {
            match self.try_turn() {
                Some(state) => return state,
                None => std::thread::yield_now(),
            }
        }
    }

    #[inline]
    pub fn after_fruitless_call(&self, state: &mut State<H>) {
        let now = state.half.common().allowance.look(clock::now);
        if state.half.needs_upkeep() || now.is_some_and(|now| now >= state.host_due) {
            self.host_upkeep(state);
        } else {
            self.heed_monitor(state);
        }
    }

    #[inline(always)]
    pub fn after_fruitful_call(&self, state: &mut State<H>) {
        let allowance = &mut state.half.common().allowance;
        // A host that was slow may have stopped waiting.
        if allowance.is_short() {
            allowance.look(clock::now);
        }
        self.heed_monitor(state);
    }

    /// The half may have a goodbye to say.
    #[cold]
    pub fn after_failed_call(&self, state: &mut State<H>, error: Error) -> Error {
        self.host_upkeep(state);
        error
    }

    /// This is where a host that never waits does its share.
    #[inline(always)]
    fn heed_monitor(&self, state: &mut State<H>) {
        if self.attention.load(Ordering::Relaxed) {
            self.host_upkeep(state);
        }
    }

    #[cold]
    #[inline(never)]
    pub fn host_upkeep(&self, state: &mut State<H>) {
        if self.upkeep(state) == Some(true) {
            self.ticket.wake();
        }
    }

    /// Returns whether it has left mail for the backstage, or `None` if it must be tried again.
    fn upkeep(&self, state: &mut State<H>) -> Option<bool> {
        let mut mail = try_lock(&self.mail)?;
        self.attention.store(false, Ordering::Relaxed);
        mail.inputs
            .drain(..)
            .for_each(|input| state.half.handle(input));
        let due = state.half.upkeep();
        self.due.store(due, Ordering::Relaxed);
        state.host_due = due.min(clock::now() + H::Lanes::PATIENCE / 16);
        self.facts.observe(&mut state.half);
        let common = state.half.common();
        mail.outputs.append(&mut common.outputs);
        let newly_finished =
            !std::mem::replace(&mut mail.finished, common.is_finished()) && mail.finished;
        Some(newly_finished || !mail.outputs.is_empty())
    }

    /// Passes mail between the half and its backstage until there is none.
    fn serve(&self, slot: &mut Option<Backstage<LaneOf<H>>>) -> Option<Nanos> {
        let backstage = slot.as_mut()?;
        let mut tended = false;
        loop {
            let (outputs, finished) = {
                let mut mail = lock(&self.mail);
                (std::mem::take(&mut mail.outputs), mail.finished)
            };
            let mut inputs = Vec::new();
            backstage.exchange(outputs, &mut inputs, &self.ticket, &self.facts);
            lock(&self.mail).setup.clone_from(&backstage.setup);
            if finished {
                *slot = None;
                return None;
            }
            let has_news = !inputs.is_empty();
            lock(&self.mail).inputs.append(&mut inputs);
            let is_first = !std::mem::replace(&mut tended, true);
            let left_mail = if has_news || is_first {
                self.try_upkeep()
            } else {
                Some(false)
            };
            if left_mail != Some(true) {
                return Some(self.next_visit(left_mail.is_some()).min(backstage.timer));
            }
        }
    }

    fn try_upkeep(&self) -> Option<bool> {
        let left_mail = self.upkeep(&mut *self.try_turn()?);
        self.sleeper.get().inspect(|waker| waker.wake_by_ref());
        left_mail
    }

    /// Ends a visit, which has `tended` the half or could not get the turn.
    fn next_visit(&self, tended: bool) -> Nanos {
        self.attention.store(true, Ordering::Relaxed);
        let (now, due) = (clock::now(), self.due.load(Ordering::Relaxed));
        match due.saturating_sub(now) {
            // The host's call may have been its last.
            _ if !tended => now + MILLISECOND,
            // On a grid, so that one wake-up serves all idle connections.
            far if far > STANDBY_PACE => due - due % STANDBY_PACE,
            _ => due,
        }
    }

    /// One step of set-up, on the host's thread. Returns whether set-up is over, in which case the
    /// monitor has taken over.
    pub fn advance_setup(self: &Arc<Self>, leads: bool) -> Result<bool> {
        let mut slot = lock(&self.backstage);
        slot.iter()
            .for_each(|backstage| backstage.invitation.hurry());
        self.serve(&mut slot);
        // A sender may since have sent and gone. That is no failure of set-up, and what it sent
        // is still to be delivered.
        let setup = lock(&self.mail).setup.clone();
        if let Setup::Refused(why) = &setup {
            return Err(error!(Remote, "the sender could not set up its end: {why}"));
        }
        if setup != Setup::Established {
            let ready = self.turn().half.is_ready()?;
            match slot.as_mut() {
                Some(backstage) if ready && leads => backstage.establish(),
                _ => return Ok(false),
            }
        }
        self.ticket.start(Arc::<Self>::downgrade(self));
        Ok(true)
    }

    pub fn has_heard_peer(&self) -> bool {
        lock(&self.mail).setup != Setup::Unheard
    }

    /// Lets go of the host's memory at once, and leaves the goodbye to the monitor.
    pub fn close(self: &Arc<Self>) {
        let mut state = self.turn();
        state.half.close();
        let slow_to_drop = (state.flusher.take(), std::mem::take(&mut state.regions));
        drop(state);
        drop(slow_to_drop);
        // Now if possible: the process may be about to exit.
        if let Some(mut slot) = try_lock(&self.backstage)
            && self.serve(&mut slot).is_none()
        {
            return;
        }
        *lock(&self.lingering) = Some(self.clone());
        self.ticket.start(Arc::<Self>::downgrade(self));
    }
}

impl<H: SharedHalf> Watched for Shared<H> {
    fn attend(&self, signalled: bool) -> Option<Nanos> {
        let mut slot = lock(&self.backstage);
        let now = clock::now();
        // With nothing to do backstage, a visit makes no system call for it.
        if let Some(timer) = slot
            .as_ref()
            .map(|backstage| backstage.timer)
            .filter(|&timer| !signalled && now < timer)
        {
            if !self.attention.swap(true, Ordering::Relaxed) {
                return Some(timer.min(now + 2 * STANDBY_PACE - now % STANDBY_PACE));
            }
            let left_mail = self.try_upkeep();
            if left_mail != Some(true) {
                return Some(timer.min(self.next_visit(left_mail.is_some())));
            }
        }
        let next = self.serve(&mut slot);
        if next.is_none() {
            drop(slot);
            lock(&self.lingering).take();
        }
        next
    }

    fn owes_delivery(&self) -> bool {
        self.try_turn()
            .is_none_or(|state| state.half.owes_delivery())
    }
}

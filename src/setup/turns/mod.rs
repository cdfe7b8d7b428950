//! A half as the host and the monitor share it. They take turns on its state.

mod handover;

/// What the hand-over is built on.
mod primitives {
    pub use std::sync::Mutex;
    pub use std::sync::atomic::{AtomicBool, AtomicU64};
    pub use std::thread::yield_now;

    pub use atomic_refcell::{AtomicRefCell, AtomicRefMut};

    pub use crate::clock::{MILLISECOND, Nanos, now};
    pub use crate::locks::{lock, try_lock};
}

use std::sync::{Arc, Mutex, OnceLock};
use std::task::Waker;

use atomic_refcell::AtomicRefMut;

use super::backstage::{Backstage, Facts, Setup};
use super::lock;
use super::monitor::{Ticket, Watched};
use crate::clock::{self, Nanos};
use crate::connection::{Half, Input, LaneOf, Output};
use crate::error::{Error, Result, error};
use crate::memory::Regions;
use crate::transport::Lanes;
use crate::transport::verbs::Flusher;
use handover::{Handover, Parties};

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

pub struct Shared<H: Half> {
    handover: Handover<Self>,
    /// Kept here because the backstage, which heard of it, may be gone.
    setup: Mutex<Setup>,
    ticket: Arc<Ticket>,
    /// A host that waits on the lanes' sockets, which the monitor may have read or replaced.
    pub sleeper: OnceLock<Waker>,
    pub facts: Facts,
}

impl<H: Half> Parties for Shared<H> {
    type State = State<H>;
    type Backstage = Backstage<LaneOf<H>>;
    type Input = Input<LaneOf<H>>;
    type Output = Output<LaneOf<H>>;
    type Tether = Arc<dyn Watched>;

    fn upkeep(
        &self,
        state: &mut State<H>,
        inputs: Vec<Self::Input>,
        outputs: &mut Vec<Self::Output>,
    ) -> Nanos {
        inputs
            .into_iter()
            .for_each(|input| state.half.handle(input));
        let due = state.half.upkeep();
        state.host_due = due.min(clock::now() + H::Lanes::PATIENCE / 16);
        self.facts.observe(&mut state.half);
        outputs.append(&mut state.half.common().outputs);
        due
    }

    fn is_finished(state: &mut State<H>) -> bool {
        state.half.common().is_finished()
    }

    fn exchange(
        &self,
        backstage: &mut Self::Backstage,
        outputs: Vec<Self::Output>,
    ) -> Vec<Self::Input> {
        let mut inputs = Vec::new();
        backstage.exchange(outputs, &mut inputs, &self.ticket, &self.facts);
        lock(&self.setup).clone_from(&backstage.setup);
        inputs
    }

    fn timer(backstage: &Self::Backstage) -> Nanos {
        backstage.timer
    }

    fn wake_monitor(&self) {
        self.ticket.wake();
    }

    fn wake_host(&self) {
        self.sleeper.get().inspect(|waker| waker.wake_by_ref());
    }
}

impl<H: SharedHalf> Shared<H> {
    pub fn new(
        half: H,
        backstage: Backstage<LaneOf<H>>,
        ticket: Arc<Ticket>,
        facts: Facts,
    ) -> Arc<Self> {
        let state = State {
            half,
            flusher: None,
            regions: Regions::default(),
            host_due: 0,
        };
        Arc::new(Self {
            handover: Handover::new(state, backstage),
            setup: Mutex::new(Setup::Unheard),
            sleeper: OnceLock::new(),
            ticket,
            facts,
        })
    }

    #[inline(always)]
    pub fn try_turn(&self) -> Option<AtomicRefMut<'_, State<H>>> {
        self.handover.try_turn()
    }

    #[inline(always)]
    pub fn turn(&self) -> AtomicRefMut<'_, State<H>> {
        self.handover.turn()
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
        if self.handover.asks_for_upkeep() {
            self.host_upkeep(state);
        }
    }

    #[cold]
    #[inline(never)]
    pub fn host_upkeep(&self, state: &mut State<H>) {
        self.handover.host_upkeep(self, state);
    }

    /// One step of set-up, on the host's thread. Returns whether set-up is over, in which case the
    /// monitor has taken over.
    pub fn advance_setup(self: &Arc<Self>, leads: bool) -> Result<bool> {
        let mut slot = lock(&self.handover.backstage);
        slot.iter()
            .for_each(|backstage| backstage.invitation.hurry());
        self.handover.serve(self, &mut slot);
        // A sender may since have sent and gone. That is no failure of set-up, and what it sent
        // is still to be delivered.
        let setup = lock(&self.setup).clone();
        if let Setup::Refused(why) = &setup {
            return Err(error!(Remote, "the sender could not set up its end: {why}"));
        }
        // The word that says so may be stuck on a dead socket, but only a connected sender sends.
        if setup != Setup::Established && (leads || !self.has_received()) {
            let ready = self.turn().half.is_ready()?;
            match slot.as_mut() {
                Some(backstage) if ready && leads => backstage.establish(),
                _ => return Ok(false),
            }
        }
        self.ticket.start(Arc::<Self>::downgrade(self));
        Ok(true)
    }

    fn has_received(&self) -> bool {
        let half = &mut self.turn().half;
        (0..half.common().lane_count()).any(|lane| half.lane_stats(lane).pieces > 0)
    }

    /// A forked child must not say goodbye for its parent, nor touch its queue pairs or memory keys.
    #[inline]
    pub fn is_inherited(&self) -> bool {
        !self.ticket.is_this_processes()
    }

    pub fn has_heard_peer(&self) -> bool {
        *lock(&self.setup) != Setup::Unheard
    }

    /// Lets go of the host's memory at once, and leaves the goodbye to the monitor.
    pub fn close(self: &Arc<Self>) {
        if self.is_inherited() {
            return std::mem::forget(self.clone());
        }
        let mut state = self.turn();
        state.half.close();
        let slow_to_drop = (state.flusher.take(), std::mem::take(&mut state.regions));
        drop(state);
        drop(slow_to_drop);
        if self.handover.leave(self, self.clone()) {
            self.ticket.start(Arc::<Self>::downgrade(self));
        }
    }
}

impl<H: SharedHalf> Watched for Shared<H> {
    fn attend(&self, signalled: bool) -> Option<Nanos> {
        self.handover.attend(self, signalled)
    }

    fn owes_delivery(&self) -> bool {
        self.try_turn()
            .is_none_or(|state| state.half.owes_delivery())
    }
}

//! The hand-over between a host and the monitor, apart from what they hand over.
//!
//! Whoever has the turn does the half's upkeep. The monitor leaves a flag raised after each visit,
//! and a host that sees it does the upkeep itself. So the monitor takes the turn only from a host
//! that seldom calls, or to bring news, and a busy host is not kept waiting for its thread.
//!
//! `tests/handover.rs` compiles this file against loom, so all that it needs comes from `super`.

use std::sync::atomic::Ordering;

use super::primitives::{
    AtomicBool, AtomicRefCell, AtomicRefMut, AtomicU64, MILLISECOND, Mutex, Nanos, lock, now,
    try_lock, yield_now,
};

/// The monitor's pace while the host is doing the upkeep.
pub const STANDBY_PACE: Nanos = 25 * MILLISECOND;

/// The work on either side: a half's state, and the backstage that does its slow steps.
pub trait Parties {
    type State;
    type Backstage;
    type Input;
    type Output;
    /// Keeps a closed half alive.
    type Tether;

    /// Returns when the next upkeep is due.
    fn upkeep(
        &self,
        state: &mut Self::State,
        inputs: Vec<Self::Input>,
        outputs: &mut Vec<Self::Output>,
    ) -> Nanos;

    /// Whether the half will never have another output.
    fn is_finished(state: &mut Self::State) -> bool;

    fn exchange(
        &self,
        backstage: &mut Self::Backstage,
        outputs: Vec<Self::Output>,
    ) -> Vec<Self::Input>;

    /// When the backstage needs an exchange even without a signal.
    fn timer(backstage: &Self::Backstage) -> Nanos;

    /// Brings a signalled [`Handover::attend`].
    fn wake_monitor(&self);

    fn wake_host(&self);
}

struct Mail<P: Parties> {
    inputs: Vec<P::Input>,
    outputs: Vec<P::Output>,
    /// The half has nothing more to say than `outputs`.
    finished: bool,
}

pub struct Handover<P: Parties> {
    state: AtomicRefCell<P::State>,
    /// Asks the host for an upkeep, and is lowered by one. The mail's lock orders all else.
    attention: AtomicBool,
    /// When the next upkeep is due.
    due: AtomicU64,
    mail: Mutex<Mail<P>>,
    /// `None` once the half has finished.
    pub backstage: Mutex<Option<P::Backstage>>,
    /// A closed half keeps itself alive until it has finished.
    lingering: Mutex<Option<P::Tether>>,
}

impl<P: Parties> Handover<P> {
    pub fn new(state: P::State, backstage: P::Backstage) -> Self {
        Self {
            state: AtomicRefCell::new(state),
            attention: AtomicBool::new(false),
            due: AtomicU64::new(0),
            mail: Mutex::new(Mail {
                inputs: Vec::new(),
                outputs: Vec::new(),
                finished: false,
            }),
            backstage: Mutex::new(Some(backstage)),
            lingering: Mutex::new(None),
        }
    }

    #[inline(always)]
    pub fn try_turn(&self) -> Option<AtomicRefMut<'_, P::State>> {
        self.state.try_borrow_mut().ok()
    }

    /// Nobody keeps the turn for more than a moment.
    #[inline(always)]
    pub fn turn(&self) -> AtomicRefMut<'_, P::State> {
        loop {
            match self.try_turn() {
                Some(state) => return state,
                None => yield_now(),
            }
        }
    }

    #[inline(always)]
    pub fn asks_for_upkeep(&self) -> bool {
        self.attention.load(Ordering::Relaxed)
    }

    pub fn host_upkeep(&self, parties: &P, state: &mut P::State) {
        // An upkeep that could not be done is the monitor's, since this call may be the host's last.
        if self.upkeep(parties, state) != Some(false) {
            parties.wake_monitor();
        }
    }

    /// Returns whether it has left mail for the backstage, or `None` if it must be tried again.
    fn upkeep(&self, parties: &P, state: &mut P::State) -> Option<bool> {
        let mail = &mut *try_lock(&self.mail)?;
        self.attention.store(false, Ordering::Relaxed);
        let due = parties.upkeep(state, std::mem::take(&mut mail.inputs), &mut mail.outputs);
        self.due.store(due, Ordering::Relaxed);
        let was_finished = std::mem::replace(&mut mail.finished, P::is_finished(state));
        Some(mail.finished && !was_finished || !mail.outputs.is_empty())
    }

    /// Passes mail between the half and its backstage until there is none. Returns when to come
    /// again, or `None` once the half has finished.
    pub fn serve(&self, parties: &P, slot: &mut Option<P::Backstage>) -> Option<Nanos> {
        let backstage = slot.as_mut()?;
        let mut tended = false;
        loop {
            let (outputs, finished) = {
                let mut mail = lock(&self.mail);
                (std::mem::take(&mut mail.outputs), mail.finished)
            };
            let mut inputs = parties.exchange(backstage, outputs);
            if finished {
                *slot = None;
                return None;
            }
            let has_news = !inputs.is_empty();
            lock(&self.mail).inputs.append(&mut inputs);
            let is_first = !std::mem::replace(&mut tended, true);
            let left_mail = if has_news || is_first {
                self.try_upkeep(parties)
            } else {
                Some(false)
            };
            if left_mail != Some(true) {
                let visit = self.next_visit(left_mail.is_some());
                return Some(visit.min(P::timer(backstage)));
            }
        }
    }

    fn try_upkeep(&self, parties: &P) -> Option<bool> {
        let left_mail = self.upkeep(parties, &mut *self.try_turn()?);
        parties.wake_host();
        left_mail
    }

    /// Ends a visit, which has `tended` the half or could not get the turn.
    fn next_visit(&self, tended: bool) -> Nanos {
        self.attention.store(true, Ordering::Relaxed);
        let (now, due) = (now(), self.due.load(Ordering::Relaxed));
        match due.saturating_sub(now) {
            // The host's call may have been its last.
            _ if !tended => now + MILLISECOND,
            // On a grid, so that one wake-up serves all idle connections.
            far if far > STANDBY_PACE => due - due % STANDBY_PACE,
            _ => due,
        }
    }

    /// For a host that has closed the half. Returns whether the monitor must be woken to finish it.
    pub fn leave(&self, parties: &P, tether: P::Tether) -> bool {
        // Now if possible: the process may be about to exit.
        if let Some(mut slot) = try_lock(&self.backstage)
            && self.serve(parties, &mut slot).is_none()
        {
            return false;
        }
        *lock(&self.lingering) = Some(tether);
        true
    }

    /// The monitor's visit. Returns when to come again even without a signal.
    pub fn attend(&self, parties: &P, signalled: bool) -> Option<Nanos> {
        let mut slot = lock(&self.backstage);
        let now = now();
        // With nothing to do backstage, a visit makes no system call for it.
        let timer = slot.as_ref().map(P::timer);
        if let Some(timer) = timer.filter(|&timer| !signalled && now < timer) {
            if !self.attention.swap(true, Ordering::Relaxed) {
                return Some(timer.min(now + 2 * STANDBY_PACE - now % STANDBY_PACE));
            }
            let left_mail = self.try_upkeep(parties);
            if left_mail != Some(true) {
                return Some(timer.min(self.next_visit(left_mail.is_some())));
            }
        }
        let next = self.serve(parties, &mut slot);
        if next.is_none() {
            drop(slot);
            lock(&self.lingering).take();
        }
        next
    }
}

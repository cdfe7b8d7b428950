//! A half under its lock, and when a host that calls it does its ticks. The simulator runs this too.

use super::handover::{ControlPlane, Handover, Protocol, Wake};
use super::observe::observe;
use crate::clock::{self, Nanos};
use crate::error::Result;
use crate::memory::Regions;
use crate::proto::{Half, Input, LaneOf, Lanes, Output};
use crate::telemetry::Gauge;
use crate::verbs::Flusher;

/// A waiting host reads the clock once in so many calls: fewer if they are far apart, as they are
/// when it serves many connections.
const CALLS_PER_CLOCK: [u32; 2] = [8, 64];

pub struct State<H> {
    pub half: H,
    pub regions: Regions,
    /// Made when GPU memory is first registered on a receive half.
    pub flusher: Option<Box<Flusher>>,
    /// `None` if telemetry is off.
    gauge: Option<Gauge>,
    /// Calls that may say "not yet" until the clock is read: from now, and from one reading.
    calls_left: u32,
    stride: u32,
    /// When a waiting host does the next tick.
    pub due: Nanos,
}

impl<H> State<H> {
    pub fn new(half: H, gauge: Option<Gauge>) -> Self {
        Self {
            half,
            regions: Regions::default(),
            flusher: None,
            gauge,
            calls_left: CALLS_PER_CLOCK[1],
            stride: CALLS_PER_CLOCK[1],
            due: 0,
        }
    }
}

impl<H: Half> Protocol for State<H> {
    type Input = Input<LaneOf<H>>;
    type Output = Output<LaneOf<H>>;

    fn tick(&mut self, inputs: Vec<Self::Input>, outputs: &mut Vec<Self::Output>) -> Nanos {
        let now = clock::now();
        (inputs.into_iter()).for_each(|input| self.half.handle(input, now));
        let due = self.half.tick(now);
        // A waiting host can afford to look for silence more often than the monitor wakes.
        self.due = due.min(now + H::Lanes::PATIENCE / 16);
        if let Some(gauge) = &self.gauge {
            observe(gauge, &mut self.half, now);
        }
        outputs.append(&mut self.half.common_mut().outputs);
        due
    }

    fn is_finished(&self) -> bool {
        self.half.common().is_finished()
    }

    fn is_idle(&self) -> bool {
        self.half.common().is_at_rest() && !self.half.uses(None) && !self.half.owes_delivery()
    }
}

pub type Driver<H, C, W> = Handover<State<H>, C, W>;

impl<H, C, W> Driver<H, C, W>
where
    H: Half,
    C: ControlPlane<Input<LaneOf<H>>, Output<LaneOf<H>>> + ?Sized,
    W: Wake,
{
    /// Every call on the data path. `None` means "not yet".
    #[inline]
    pub fn call<T>(
        &self,
        state: &mut State<H>,
        body: impl FnOnce(&mut State<H>) -> Result<Option<T>>,
    ) -> Result<Option<T>> {
        if self.asks_for_tick() {
            self.host_tick(state);
        }
        // After an error the half may have a goodbye to say.
        let outcome = body(state).inspect_err(|_| self.host_tick(state))?;
        if outcome.is_none() {
            state.calls_left -= 1;
            if state.calls_left == 0 {
                self.look_at_clock(state);
            }
        }
        Ok(outcome)
    }

    /// The tick is left to the next call: it could finish a request that this one has called unfinished.
    #[cold]
    pub fn look_at_clock(&self, state: &mut State<H>) {
        let (now, [fewest, most]) = (clock::now(), CALLS_PER_CLOCK);
        if now < state.due {
            state.stride = most.min(2 * state.stride);
        } else if now > state.due + H::Lanes::PATIENCE / 8 {
            state.stride = fewest.max(state.stride / 2);
        }
        state.calls_left = state.stride;
        if state.half.needs_tick() || now >= state.due {
            self.ask_for_tick();
        }
    }
}

//! The receive half. This file is its data path; `recovery` looks after its lanes.

mod credits;
mod hold;
mod ledger;
mod recovery;

use std::hint::cold_path;

use credits::Credits;
use ledger::{Ledger, Receive};
use recovery::Life;

use super::requests::Place;
use super::{Common, Config, Half, Input, Request};
use crate::clock::Nanos;
use crate::error::{Doing, Error, ErrorKind, Result};
use crate::memory::{Buffer, RegionId};
use crate::telemetry::LaneStats;
use crate::transport::{COPY_LIMIT, Glance, Parting, Posted, ReceiveLanes, Target, surely};

pub struct Receiver<L: ReceiveLanes> {
    // First, so that the lanes stop before the hold that they write is unmapped.
    common: Common<L>,
    ledger: Ledger,
    credits: Credits,
    lives: Box<[Life]>,
    /// An end that is certain, put off until what is already on its way has been delivered.
    doom: Option<(Error, Nanos)>,
}

impl<L: ReceiveLanes> Receiver<L> {
    pub fn new(lanes: L, config: Config) -> Result<Self> {
        Ok(Self {
            ledger: Ledger::new(lanes.count(), L::COPIES, config.name.clone())
                .doing("map the receive window")?,
            credits: Credits::new(),
            lives: vec![Life::default(); lanes.count()].into(),
            common: Common::new(lanes, config),
            doom: None,
        })
    }

    /// The usual receive, for less: one buffer, whose credit can leave at once. `None` changes
    /// nothing, and leaves it to `receive`.
    #[inline(always)]
    pub fn receive_usual(&mut self, buffer: Buffer, tag: i32) -> Option<Request> {
        if !self.common.allowance.allows_posts() {
            return None;
        }
        let number = self.ledger.next_credit;
        let (_, request) = self.ledger.post::<L>(&[(buffer, tag)])?;
        let lane = self.credits.carry(number);
        match self
            .common
            .lanes
            .offer(lane, number, target_of(buffer, tag))
        {
            Posted::Yes => {}
            Posted::Refused => self.common.allowance.revoke(),
            Posted::NoRoom => self.defer_last_credit(),
        }
        Some(request)
    }

    #[cold]
    #[inline(never)]
    fn defer_last_credit(&mut self) {
        self.common.allowance.revoke();
        self.credits.defer(self.ledger.next_credit.wrapping_sub(1));
        // Only polling frees a send queue's slots.
        self.advance_out_of_line();
    }

    /// Posts 1 to 8 buffers, each with its tag. `None` means "not yet", and changes nothing.
    #[inline(always)]
    pub fn receive(&mut self, buffers: &[(Buffer, i32)]) -> Result<Option<Request>> {
        // What a peer sent early is delivered even after it has gone.
        if let Some(error) = &self.common.ended
            && !(L::COPIES && error.kind() == ErrorKind::Remote && self.ledger.make_room())
        {
            return Err(error.clone());
        }
        self.ledger.make_room();
        let number = self.ledger.next_credit;
        let Some((slot, request)) = self.ledger.post::<L>(buffers) else {
            return Ok(None);
        };
        let mut urgent = true;
        if L::COPIES {
            if let Err(error) = self.ledger.fill_from_hold(slot) {
                // The request's test reports it, as it would had the message come later.
                self.common.break_down(error);
            }
            if self.common.ended.is_some() {
                return Ok(Some(request));
            }
            urgent = self.ledger.receives[slot]
                .unfinished_slots()
                .any(|(_, slot)| slot.size() > COPY_LIMIT);
        }

        let targets = buffers.iter().map(|&(buffer, tag)| target_of(buffer, tag));
        self.common.lanes.store_credit(number, targets);
        if !self
            .credits
            .post(&mut self.common.lanes, self.common.up, number, urgent)
        {
            self.defer_last_credit();
        } else if L::COPIES {
            self.credits
                .flush(&mut self.common.lanes, self.common.up, false);
        }
        self.renew_allowance();
        Ok(Some(request))
    }

    /// Ends a glance that found more than one whole message, or a receive of several.
    #[inline(never)]
    fn look_closer(&mut self, request: Request, moved: impl FnMut(usize, u32)) -> Glance<()> {
        if surely!(self.ledger.receives.find(request)).unfinished != 0 {
            self.advance();
            let Common { lanes, ended, .. } = &self.common;
            if ended.is_some() || lanes.has_failures() || !lanes.can_glance() {
                self.common.allowance.revoke();
                return Glance::Unsure;
            }
        }
        match report(surely!(self.ledger.receives.find(request)), moved) {
            true => Glance::Only(()),
            false => Glance::Nothing,
        }
    }

    #[inline(always)]
    fn renew_allowance(&mut self) {
        self.common
            .renew_allowance(|common| self.credits.are_clear(common.up));
    }

    #[inline(always)]
    fn advance(&mut self) {
        if let Err(error) = self.common.lanes.poll(&mut self.ledger) {
            self.common.break_down(error);
        }
        self.credits
            .flush(&mut self.common.lanes, self.common.up, false);
    }

    /// The sender may still be owed acknowledgements of receives that are done.
    fn abort(&mut self, error: Error) {
        self.credits
            .flush(&mut self.common.lanes, self.common.up, true);
        self.common.fail(error, Parting::Closed);
    }

    #[inline(never)]
    fn advance_out_of_line(&mut self) {
        self.advance();
    }
}

/// Gives a receive back to the host, if it has finished.
#[inline(always)]
fn report(receive: Place<Receive>, mut moved: impl FnMut(usize, u32)) -> bool {
    let is_finished = receive.unfinished == 0;
    if is_finished {
        for (buffer, slot) in receive.slots().iter().enumerate() {
            moved(buffer, slot.received);
        }
        receive.report(true);
    }
    is_finished
}

#[inline(always)]
fn target_of(buffer: Buffer, tag: i32) -> Target {
    Target {
        address: buffer.span.address(),
        size: buffer.span.len(),
        tag,
        keys: buffer.keys,
    }
}

impl<L: ReceiveLanes> Half for Receiver<L> {
    type Lanes = L;

    fn common(&mut self) -> &mut Common<L> {
        &mut self.common
    }

    #[inline(always)]
    fn test(&mut self, request: Request, moved: impl FnMut(usize, u32)) -> Result<bool> {
        if self.ledger.receives.get(request)?.unfinished != 0 {
            self.common.check()?;
            self.advance();
        }
        self.renew_allowance();
        Ok(report(self.ledger.receives.get(request)?, moved))
    }

    #[inline(always)]
    fn glance(&mut self, request: Request, mut moved: impl FnMut(usize, u32)) -> Glance<()> {
        surely!(self.common.allowance.spend().then_some(()));
        match self.ledger.glance(&mut self.common.lanes, request) {
            Ok(Some(size)) => moved(0, size),
            Ok(None) => return Glance::Nothing,
            Err(request) => {
                cold_path();
                return self.look_closer(request, moved);
            }
        }
        Glance::Only(())
    }

    fn release(&mut self, region: RegionId) {
        if self.common.ended.is_none() && self.ledger.awaits(Some(region)) {
            self.common.allowance.revoke();
            self.advance_out_of_line();
            if self.ledger.awaits(Some(region)) {
                self.abort(self.common.aborted());
            }
        }
    }

    fn close(&mut self) {
        if self.ledger.awaits(None) {
            self.abort(self.common.closed());
        } else {
            self.common.end(self.common.closed(), Parting::Closed);
        }
    }

    fn owes_delivery(&self) -> bool {
        self.common.ended.is_none() && self.common.lanes.owes_reply()
    }

    fn is_ready(&mut self) -> Result<bool> {
        self.common.check()?;
        Ok(!self.common.up.is_empty())
    }

    fn handle(&mut self, input: Input<L::Lane>) {
        self.take_input(input);
    }

    fn upkeep(&mut self) -> Nanos {
        let now = self.common.begin_upkeep();
        self.advance_out_of_line();
        for note in self.common.take_lane_notes() {
            self.handle(Input::Note(note));
        }
        self.tend_lanes(now);
        self.common.end_upkeep()
    }

    #[inline]
    fn needs_upkeep(&self) -> bool {
        self.common.lanes.has_failures()
    }

    fn lane_stats(&self, lane: usize) -> LaneStats {
        LaneStats {
            up: self.common.up.contains(lane),
            ..self.ledger.lanes[lane]
        }
    }
}

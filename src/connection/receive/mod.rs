//! The receive half. This file is its data path; `recovery` looks after its lanes.

mod credits;
mod hold;
mod ledger;
mod recovery;

use credits::Credits;
use ledger::Ledger;
use recovery::Life;

use super::{Common, Config, Half, Input, Request, Sizes};
use crate::clock::Nanos;
use crate::error::{Doing, Error, ErrorKind, Result};
use crate::memory::{Buffer, RegionId};
use crate::telemetry::LaneStats;
use crate::transport::{COPY_LIMIT, Parting, ReceiveLanes, Target};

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

    /// Posts 1 to 8 buffers, each with its tag. `None` means "not yet", and changes nothing.
    #[inline(always)]
    pub fn receive(&mut self, buffers: &[(Buffer, i32)]) -> Result<Option<Request>> {
        // What a peer sent early is delivered even after it has gone.
        if let Some(error) = &self.common.ended
            && !(L::COPIES && error.kind() == ErrorKind::Remote && self.ledger.has_room())
        {
            return Err(error.clone());
        }
        if !self.ledger.has_room() {
            return Ok(None);
        }
        let number = self.ledger.next_credit;
        let (slot, request) = self.ledger.post(buffers);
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

        let targets = buffers.iter().map(|&(buffer, tag)| Target {
            address: buffer.span.address(),
            size: buffer.span.len(),
            tag,
            keys: buffer.keys,
        });
        self.common.lanes.store_credit(number, targets);
        if !self
            .credits
            .post(&mut self.common.lanes, self.common.up, number, urgent)
        {
            // Only polling frees a send queue's slots.
            self.advance_out_of_line();
        } else if L::COPIES {
            self.credits
                .flush(&mut self.common.lanes, self.common.up, false);
        }
        Ok(Some(request))
    }

    #[inline(always)]
    fn advance(&mut self) {
        if let Err(error) = self.common.lanes.poll(&mut self.ledger) {
            self.common.break_down(error);
        }
        self.credits
            .flush(&mut self.common.lanes, self.common.up, false);
    }

    #[inline(never)]
    fn advance_out_of_line(&mut self) {
        self.advance();
    }
}

impl<L: ReceiveLanes> Half for Receiver<L> {
    type Lanes = L;

    fn common(&mut self) -> &mut Common<L> {
        &mut self.common
    }

    #[inline(always)]
    fn test(&mut self, request: Request, sizes: &mut Sizes) -> Result<bool> {
        let slot = self.ledger.receives.slot_of(request)?;
        if self.ledger.receives[slot].unfinished != 0 {
            self.common.check()?;
            self.advance();
            if self.ledger.receives[slot].unfinished != 0 {
                return Ok(false);
            }
        }
        match self.ledger.receives[slot].slots() {
            [only] => sizes.push(only.received),
            slots => sizes.extend(slots.iter().map(|slot| slot.received)),
        }
        self.ledger.receives.report(slot, true);
        Ok(true)
    }

    fn release(&mut self, region: RegionId) {
        if self.common.ended.is_none() && self.ledger.awaits(Some(region)) {
            self.advance_out_of_line();
            if self.ledger.awaits(Some(region)) {
                self.common.fail(self.common.aborted(), Parting::Closed);
            }
        }
    }

    fn close(&mut self) {
        if self.ledger.awaits(None) {
            self.common.fail(self.common.closed(), Parting::Closed);
        } else {
            self.common.end(self.common.closed(), Parting::Closed);
        }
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

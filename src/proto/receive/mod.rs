//! The receive half. This file is its data path; `lanes` looks after its lanes.

mod credits;
mod lanes;

use credits::Credits;

use super::common::{Common, Config};
use super::events::Input;
use super::half::Half;
use super::ledger::{Ledger, Receive};
use super::note::Parting;
use super::posture::Posture;
use super::requests::Request;
use super::retry::Repeat;
use super::transport::{Occasion, ReceiveLanes};
use super::width::Grant;
use super::wiring::RECEIVER;
use crate::clock::Nanos;
use crate::error::{Error, ErrorKind, Result};
use crate::memory::{Buffer, RegionId};
use crate::telemetry::LaneStats;
use crate::telemetry::live::Awaited;

pub struct Receiver<L: ReceiveLanes> {
    common: Common<L>,
    ledger: Ledger,
    credits: Credits,
    grant: Grant,
    /// For telling the sender that no lane is answered.
    doubt: Repeat,
    /// The serial of its last `Unfit`, and until that is heeded, when to say it.
    unfit: (u32, Option<Repeat>),
    /// The host has tested since it last had no receive, so it does not leave that until all are sent.
    is_streaming: bool,
    /// An end that is certain, put off until what is already on its way has been delivered.
    pending_end: Option<(Error, Nanos)>,
}

impl<L: ReceiveLanes> Receiver<L> {
    pub fn new(lanes: L, config: Config) -> Self {
        Self {
            ledger: Ledger::new(lanes.count(), config.name.clone()),
            credits: Credits::new(),
            common: Common::new(lanes, config, RECEIVER),
            grant: Grant::default(),
            doubt: Repeat::default(),
            unfit: (0, None),
            is_streaming: false,
            pending_end: None,
        }
    }

    /// Posts 1 to 8 buffers, each with its tag. `None` means "not yet", and changes nothing.
    #[inline]
    pub fn receive(
        &mut self,
        buffers: impl ExactSizeIterator<Item = Result<(Buffer, i32)>>,
    ) -> Result<Option<Request>> {
        let Common { lanes, ended, .. } = &mut self.common;
        // What a peer sent is delivered even after it has gone.
        if let Some(error) = ended
            && !(error.kind() == ErrorKind::Remote && lanes.holds_messages())
        {
            return Err(error.clone());
        }
        let Some((request, receive)) = self.ledger.post(buffers)? else {
            return ended.clone().map_or(Ok(None), Err);
        };
        let number = receive.credit;
        lanes.store_credit(receive);
        self.is_streaming &= self.ledger.unfinished > 1;
        if let Err(error) = lanes.fill_newest(&mut self.ledger) {
            // The request's test reports it, as it would had the message come later.
            self.common.break_down(error);
        }
        let (up, lanes) = (self.common.table.up(), &mut self.common.lanes);
        if !self.credits.post(lanes, up, number) && self.common.ended.is_none() {
            self.credits.defer(number);
            // Only polling frees a send queue's slots.
            self.poll();
        }
        self.reply(self.busy());
        Ok(Some(request))
    }

    /// As `test`, but a receive that is whole is not yet forgotten.
    #[inline]
    pub fn arrived(&mut self, request: Request) -> Result<Option<&Receive>> {
        if !self.ledger.receives.find(request)?.is_finished() {
            if self.common.ended.is_some() {
                return self.common.check_once_stopped().map(|()| None);
            }
            self.poll();
            self.is_streaming = true;
            if !self.ledger.receives[request.slot()].is_finished() {
                self.reply(Occasion::Waiting);
                return Ok(None);
            }
            self.reply(self.busy());
        }
        Ok(Some(&self.ledger.receives[request.slot()]))
    }

    /// Takes what has arrived.
    #[inline]
    fn poll(&mut self) {
        if let Err(error) = self.common.lanes.poll(&mut self.ledger) {
            self.common.break_down(error);
        }
    }

    #[inline]
    fn busy(&self) -> Occasion {
        let open = if self.is_streaming {
            self.ledger.unfinished
        } else {
            0
        };
        Occasion::Busy { open }
    }

    /// Sends what has waited, as far as it is due.
    #[inline]
    fn reply(&mut self, occasion: Occasion) {
        let up = self.common.table.up();
        self.credits.flush(&mut self.common.lanes, up, occasion);
    }

    /// The sender may still be owed acknowledgements of receives that are done.
    fn abort(&mut self, error: Error) {
        self.reply(Occasion::Last);
        self.common.fail(error, Parting::Closed);
    }
}

impl<L: ReceiveLanes> Half for Receiver<L> {
    type Lanes = L;

    fn common(&self) -> &Common<L> {
        &self.common
    }

    fn common_mut(&mut self) -> &mut Common<L> {
        &mut self.common
    }

    #[inline]
    fn test(&mut self, request: Request, mut moved: impl FnMut(usize, u32)) -> Result<bool> {
        let Some(receive) = self.arrived(request)? else {
            return Ok(false);
        };
        for (buffer, slot) in receive.slots().iter().enumerate() {
            moved(buffer, slot.received);
        }
        self.ledger.receives.finish(request);
        Ok(true)
    }

    fn uses(&self, region: Option<RegionId>) -> bool {
        self.ledger.awaits(region)
    }

    fn release(&mut self, region: RegionId) {
        if self.common.ended.is_none() && self.uses(Some(region)) {
            self.poll();
            if self.uses(Some(region)) {
                self.abort(self.common.aborted());
            }
        }
    }

    fn close(&mut self) {
        if self.uses(None) {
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
        Ok(!self.common.table.up().is_empty())
    }

    fn handle(&mut self, input: Input<L::Lane>, now: Nanos) {
        match input {
            Input::Note(note) => self.on_note(note, now),
            Input::Socket(state) => self.common.on_socket(state),
            Input::Built(id, lane, _) => self.on_built(id, lane, now),
            Input::BuildFailed(_, why) => self.common.on_build_failed(&why, now),
            Input::BuildDelayed => {}
            Input::Stopped(id, outcome) => self.on_stopped(id, outcome, now),
        }
    }

    fn tick(&mut self, now: Nanos) -> Nanos {
        self.common.begin_tick(now);
        self.poll();
        for note in self.common.take_lane_notes() {
            self.on_note(note, now);
        }
        self.tend_lanes(now);
        self.common.next_tick()
    }

    #[inline]
    fn needs_tick(&self) -> bool {
        self.common.needs_tick()
    }

    fn posture(&self) -> Posture {
        let (receives, lanes) = (&self.ledger.receives, &self.ledger.lanes);
        let open = receives.held().filter(|it| !it.is_finished());
        let wait = open.map(|it| (Awaited::Data, it.posted_at)).min();
        Posture {
            acted_at: receives
                .all()
                .map(|it| it.posted_at)
                .max()
                .unwrap_or_default(),
            bytes: lanes.iter().map(|it| it.bytes).sum(),
            pieces: lanes.iter().map(|it| it.pieces).sum(),
            ..self.common.posture(wait)
        }
    }

    fn lane_stats(&self, lane: usize) -> LaneStats {
        let arrivals = self.ledger.lanes[lane];
        LaneStats {
            bytes: arrivals.bytes,
            pieces: arrivals.pieces,
            mute: self.common.is_mute(lane),
            ..self.common.table.stats(lane)
        }
    }
}

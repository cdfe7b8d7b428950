//! The send half. This file is its data path; `recovery` looks after its lanes.

mod matching;
mod queue;
mod recovery;
mod traffic;
mod window;

use std::hint::cold_path;

use matching::{Claim, Matcher};
use recovery::Recovery;
use traffic::{Send, Started, Traffic};

use super::common::too_long;
use super::{Common, Config, Half, Input, Request};
use crate::clock::Nanos;
use crate::error::{Doing, Result};
use crate::limits::MAX_REQUESTS;
use crate::memory::{Buffer, RegionId};
use crate::schedule::{Placement, Route, Scheduler};
use crate::telemetry::{LaneStats, RoundTrips};
use crate::transport::{
    COPY_LIMIT, Destination, Glance, Message, Parting, SendLanes, only, surely,
};

pub struct Sender<L: SendLanes> {
    // First, so that the lanes stop before the window that they read is unmapped.
    common: Common<L>,
    matcher: Matcher,
    traffic: Traffic,
    recovery: Recovery,
    /// The requests that the host holds, where the pool has more slots than it may.
    held: usize,
    has_shortened: bool,
}

impl<L: SendLanes> Sender<L> {
    /// Its first upkeep asks for the lanes.
    pub fn new(lanes: L, mut scheduler: Scheduler, config: Config) -> Result<Self> {
        let first = lanes.count() - config.spare_lanes;
        scheduler.keep_spare(config.spare_lanes);
        Ok(Self {
            matcher: Matcher::new::<L>(),
            traffic: Traffic::new::<L>(first, scheduler).doing("map the send window")?,
            recovery: Recovery::new(first),
            common: Common::new(lanes, config),
            held: 0,
            has_shortened: false,
        })
    }

    /// The usual outcomes of `send`, for less: the credit is here and fits, or is not here yet.
    /// When unsure it changes nothing, and leaves the message to `send`.
    #[inline(always)]
    pub fn send_usual(&mut self, buffer: Buffer, tag: i32) -> Glance<Request> {
        surely!(self.common.allowance.allows_posts().then_some(()));
        let size = buffer.span.len();
        let started = self.traffic.start(
            &mut self.common.lanes,
            buffer,
            #[inline(always)]
            |lanes, into| self.matcher.claim_usual(lanes, tag, size, into),
        );
        if matches!(started, Glance::Nothing) && !self.common.allowance.spend() {
            return Glance::Unsure;
        }
        let (request, started) = only!(started);
        match started {
            Started::Posted => {}
            Started::Amiss => self.common.allowance.revoke(),
            Started::Unplaced => self.launch_timed(request.slot(), size),
        }
        Glance::Only(request)
    }

    #[inline(never)]
    fn launch_timed(&mut self, slot: u16, size: u32) {
        let lanes = &mut self.common.lanes;
        let placement = self
            .traffic
            .place_timed(size, lanes.now(), || self.matcher.last_route());
        self.traffic.launch(lanes, slot, size, placement);
        self.traffic.scheduler.consider_coasting(size);
        if self.traffic.has_backlog() || self.needs_upkeep() {
            self.common.allowance.revoke();
        }
    }

    /// Ends a glance that found something other than the request's own untimed piece.
    #[inline(never)]
    fn look_closer(
        &mut self,
        request: Request,
        mut moved: impl FnMut(usize, u32),
        take: impl FnOnce(&mut Traffic, &mut L),
    ) -> Glance<()> {
        take(&mut self.traffic, &mut self.common.lanes);
        if self.common.lanes.has_failures() {
            self.common.allowance.revoke();
            return Glance::Unsure;
        }
        let send = surely!(self.traffic.sends.find(request));
        if send.undelivered != 0 {
            return Glance::Nothing;
        }
        moved(0, send.message.source.len());
        send.report(true);
        Glance::Only(())
    }

    #[inline(always)]
    fn renew_allowance(&mut self) {
        let Traffic { scheduler, .. } = &self.traffic;
        self.common.renew_allowance(|_| {
            !(self.traffic.has_backlog()
                || scheduler.usable().is_empty()
                || scheduler.has_log_record())
        });
    }

    /// `None` means "not yet", and changes nothing.
    #[inline(always)]
    pub fn send(&mut self, buffer: Buffer, tag: i32) -> Result<Option<Request>> {
        let outcome = self.try_send(buffer, tag);
        self.renew_allowance();
        outcome
    }

    #[inline(always)]
    fn try_send(&mut self, buffer: Buffer, tag: i32) -> Result<Option<Request>> {
        self.common.check()?;
        if self.held == MAX_REQUESTS
            || !self.traffic.sends.make_room()
            || self.traffic.scheduler.usable().is_empty()
        {
            return Ok(None);
        }
        let mut found = self.matcher.claim(&self.common.lanes, tag);
        if L::COPIES && found.is_none() {
            let size = buffer.span.len();
            let may_go_early = size <= COPY_LIMIT && !self.traffic.scheduler.would_cut(size);
            if !may_go_early {
                self.common.lanes.fetch_credits();
            } else if self
                .traffic
                .window
                .as_ref()
                .is_some_and(|window| !window.has_room(size))
            {
                // Every send so far may be done, in which case no test will come to make room.
                self.traffic.advance(&mut self.common.lanes, true);
            }
            self.absorb_credits()?;
            found = self.matcher.claim(&self.common.lanes, tag);
            if found.is_none() && may_go_early {
                return Ok(self.send_early(buffer, tag));
            }
        }
        found
            .map(|found| self.send_credited(buffer, found))
            .transpose()
    }

    fn absorb_credits(&mut self) -> Result<()> {
        let Some(window) = &mut self.traffic.window else {
            return Ok(());
        };
        let absorbed = self.matcher.absorb(&self.common.lanes, window);
        absorbed.map_err(|[sent, room]| {
            self.common
                .break_down(too_long(&self.common.config.name, sent, room))
        })
    }

    #[inline(always)]
    fn send_credited(&mut self, buffer: Buffer, claim: Claim) -> Result<Request> {
        let group = self.matcher.group::<L>(claim.number);
        let target = group.credit[claim.buffer];
        let size = buffer.span.len();
        // Each transport does as the one in NCCL that it replaces.
        if size > target.size {
            let name = &self.common.config.name;
            if L::COPIES {
                return Err(self.common.break_down(too_long(name, size, target.size)));
            } else if !std::mem::replace(&mut self.has_shortened, true) {
                log_shortened(name, size, target.size);
            }
        }
        let source = buffer.span.prefix(target.size);
        let (lanes, buffers) = (&self.common.lanes, group.credit.len());
        let placement = self
            .traffic
            .place(lanes, &mut group.route, source.len(), buffers);
        let message = Message {
            source,
            keys: buffer.keys,
            destination: target.destination(claim.number, claim.buffer),
            pieces: 0,
            copied: false,
        };
        let mut send = Send {
            message,
            region: buffer.region,
            ..Send::default()
        };
        if L::COPIES
            && size <= COPY_LIMIT
            && placement.whole_on.is_some()
            && let Some(copy) = self
                .traffic
                .window
                .as_mut()
                .and_then(|window| window.copy(source))
        {
            let message = Message {
                source: copy.span,
                copied: true,
                ..message
            };
            send = Send {
                message,
                window_entry: copy.entry,
                ..Send::default()
            };
        }
        Ok(self.launch(send, placement))
    }

    fn send_early(&mut self, buffer: Buffer, tag: i32) -> Option<Request> {
        let (copy, early) =
            self.traffic
                .window
                .as_mut()?
                .copy_early(buffer.span, tag, self.matcher.next())?;
        let (lanes, size) = (&self.common.lanes, copy.span.len());
        let placement = self.traffic.place(lanes, &mut Route::Undecided, size, 1);
        let message = Message {
            source: copy.span,
            destination: Destination::Early(early),
            copied: true,
            ..Message::default()
        };
        let send = Send {
            message,
            window_entry: copy.entry,
            ..Send::default()
        };
        Some(self.launch(send, placement))
    }

    #[inline(always)]
    fn launch(&mut self, send: Send, placement: Placement) -> Request {
        let size = send.message.source.len();
        let (request, slot) = self.traffic.open(send);
        self.held += usize::from(L::COPIES);
        self.traffic
            .launch(&mut self.common.lanes, slot, size, placement);
        request
    }

    /// A copy is done once it needs no more of the host's calls to leave.
    #[inline(always)]
    fn is_done(&self, slot: u16) -> bool {
        let send = &self.traffic.sends[slot];
        let has_left = || {
            self.common.ended.is_none()
                && self.traffic.is_posted()
                && self.common.lanes.is_flushed()
                && !self.traffic.window.as_ref().is_some_and(|window| {
                    window.is_among_newest(send.window_entry, self.common.lanes.gathered())
                })
        };
        send.undelivered == 0 || L::COPIES && send.message.copied && has_left()
    }
}

#[cold]
fn log_shortened(name: &str, sent: u32, room: u32) {
    log::info!("{name}: a message of {sent} bytes was shortened to its receive of {room}");
}

impl<L: SendLanes> Half for Sender<L> {
    type Lanes = L;

    fn common(&mut self) -> &mut Common<L> {
        &mut self.common
    }

    #[inline(always)]
    fn test(&mut self, request: Request, mut moved: impl FnMut(usize, u32)) -> Result<bool> {
        let slot = self.traffic.sends.get(request)?.slot;
        if !self.is_done(slot) {
            self.common.check()?;
            self.traffic.advance(&mut self.common.lanes, true);
        }
        self.renew_allowance();
        if !self.is_done(slot) {
            return Ok(false);
        }
        let send = self.traffic.sends.get(request)?;
        moved(0, send.message.source.len());
        let is_delivered = !L::COPIES || send.undelivered == 0;
        send.report(is_delivered);
        self.held -= usize::from(L::COPIES);
        // A host that is working through its requests will be back for the rest.
        self.common.lanes.expect_poll(self.held > 0);
        Ok(true)
    }

    #[inline(always)]
    fn glance(&mut self, request: Request, mut moved: impl FnMut(usize, u32)) -> Glance<()> {
        surely!(self.common.allowance.spend().then_some(()));
        let send = surely!(self.traffic.sends.find(request));
        let size = if send.undelivered == 0 {
            send.message.source.len()
        } else {
            let lane = match self.common.lanes.glance() {
                Glance::Only(lane) => lane,
                Glance::Nothing => return Glance::Nothing,
                Glance::Unsure => {
                    cold_path();
                    let request = send.request();
                    return self.look_closer(request, moved, Traffic::take_kept);
                }
            };
            let Some(size) = self.traffic.queues.deliver_untimed(lane, &send) else {
                cold_path();
                let request = send.request();
                let take =
                    move |traffic: &mut Traffic, lanes: &mut L| traffic.take_one(lanes, lane);
                return self.look_closer(request, moved, take);
            };
            size
        };
        moved(0, size);
        send.report(true);
        Glance::Only(())
    }

    fn release(&mut self, region: RegionId) {
        let is_used = |traffic: &Traffic| {
            let mut sends = traffic.sends.held();
            sends.any(|send| send.region == Some(region) && send.undelivered != 0)
        };
        if self.common.ended.is_none() && is_used(&self.traffic) {
            self.common.allowance.revoke();
            self.traffic.advance(&mut self.common.lanes, false);
            if is_used(&self.traffic) {
                self.common.fail(self.common.aborted(), Parting::Closed);
            }
        }
    }

    fn close(&mut self) {
        self.traffic.advance(&mut self.common.lanes, false);
        if self.traffic.any_undelivered(|send| !send.message.copied) {
            self.common.fail(self.common.closed(), Parting::Closed);
        }
        self.recovery.begin_closing();
    }

    fn owes_delivery(&self) -> bool {
        self.common.ended.is_none() && self.traffic.any_undelivered(|send| send.message.copied)
    }

    fn is_ready(&mut self) -> Result<bool> {
        self.recovery.is_ready(&mut self.common)
    }

    fn handle(&mut self, input: Input<L::Lane>) {
        self.recovery
            .handle(input, &mut self.common, &mut self.traffic);
    }

    fn upkeep(&mut self) -> Nanos {
        let now = self.common.begin_upkeep();
        self.traffic.advance(&mut self.common.lanes, false);
        self.traffic.scheduler.on_upkeep();
        for note in self.common.take_lane_notes() {
            self.handle(Input::Note(note));
        }
        // The error stays with the connection, for the host's next call.
        let _ = self.absorb_credits();
        self.recovery.upkeep(
            &mut self.common,
            &mut self.traffic,
            self.matcher.next(),
            now,
        );
        let record = self
            .traffic
            .scheduler
            .cast()
            .and_then(|cast| cast.take_log_record());
        self.common
            .outputs
            .extend(record.map(super::Output::Weights));
        self.common.end_upkeep()
    }

    #[inline]
    fn needs_upkeep(&self) -> bool {
        self.common.lanes.has_failures() || self.traffic.scheduler.has_log_record()
    }

    fn lane_stats(&self, lane: usize) -> LaneStats {
        let pieces = self.traffic.pieces_on(lane) as u32;
        LaneStats {
            up: self.common.up.contains(lane),
            stranded: self.recovery.is_stranded(lane).then_some(pieces),
            ..self.traffic.stats(lane)
        }
    }

    fn round_trips(&self, lane: usize) -> Option<&RoundTrips> {
        Some(self.traffic.round_trips(lane))
    }

    fn lane_words(&self, lane: usize) -> [&str; 2] {
        self.recovery.words(lane)
    }

    fn scheduler(&mut self) -> Option<&mut Scheduler> {
        Some(&mut self.traffic.scheduler)
    }
}

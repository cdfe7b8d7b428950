//! The send half. This file and `traffic` are its data path; `lanes` looks after its lanes.

mod builds;
mod fence;
mod lanes;
mod probe;
mod queue;
mod standby;
mod traffic;

use builds::Stranded;
use standby::Standby;
use traffic::{Send, Traffic};

use super::common::{Common, Config};
use super::events::{Input, Output};
use super::half::Half;
use super::lane_table::Phase;
use super::note::{Note, Parting};
use super::posture::Posture;
use super::requests::Request;
use super::retry::Repeat;
use super::transport::{Matcher, SendLanes};
use super::width::Bid;
use super::wiring::SENDER;
use crate::clock::{Nanos, Stamp};
use crate::error::Result;
use crate::limits::MAX_REQUESTS;
use crate::memory::{Buffer, RegionId};
use crate::schedule::Scheduler;
use crate::telemetry::live::Awaited;
use crate::telemetry::{LaneStats, RoundTrips};

/// Attempts to build a lane that came to nothing.
#[derive(Clone, Copy)]
struct FailedBuilds {
    first: Nanos,
    latest: Nanos,
    /// The latest one's.
    lane: usize,
    /// This machine lacked something for it, whatever the paths are like.
    is_shortage: bool,
}

pub struct Sender<L: SendLanes> {
    /// First, so that TCP's workers let go of the window before `traffic` unmaps it.
    common: Common<L>,
    traffic: Traffic<L>,
    /// The requests that the host holds.
    held: usize,
    /// When the host last sent, and was first refused for want of a credit.
    sent_at: Stamp,
    refused_at: Stamp,
    /// Set-up is over.
    is_established: bool,
    stranded: Option<Stranded>,
    failed_builds: Option<FailedBuilds>,
    bid: Bid,
    standby: Standby,
    /// The serial of the receiver's last `Unfit`.
    heeded: u32,
    /// The pieces that had been delivered at the last fence that lost any, and its lane.
    last_loss: Option<(u64, usize)>,
    /// The host has closed it, and it ends once its copies are delivered.
    is_closing: bool,
    /// While that is urgent: when to ask for their acknowledgements.
    nudge: Option<Repeat>,
}

impl<L: SendLanes> Sender<L> {
    /// Its first tick asks for the lanes.
    pub fn new(lanes: L, scheduler: Scheduler, config: Config) -> Result<Self> {
        Ok(Self {
            traffic: Traffic::new(config.first_lanes, scheduler, &config.name)?,
            common: Common::new(lanes, config, SENDER),
            held: 0,
            sent_at: Stamp::default(),
            refused_at: Stamp::default(),
            is_established: false,
            stranded: None,
            failed_builds: None,
            bid: Bid::default(),
            standby: Standby::default(),
            heeded: 0,
            last_loss: None,
            is_closing: false,
            nudge: None,
        })
    }

    /// `None` means "not yet", and changes nothing.
    #[inline]
    pub fn send(&mut self, buffer: Buffer, tag: i32) -> Result<Option<Request>> {
        self.common.check()?;
        // Without copies the pool itself is the limit.
        let is_full = L::Matcher::COPIES > 0 && self.held == MAX_REQUESTS;
        if is_full || self.traffic.scheduler.usable().is_empty() {
            return Ok(None);
        }
        let started = self.traffic.start(&mut self.common.lanes, buffer, tag);
        let request = started.map_err(|error| self.common.break_down(error))?;
        match request {
            Some(_) => (self.held, self.sent_at) = (self.held + 1, Stamp::now()),
            None => self.on_refused(),
        }
        Ok(request)
    }

    #[inline]
    fn on_refused(&mut self) {
        if self.refused_at <= self.sent_at {
            self.refused_at = Stamp::now();
        }
        // Copies may be what takes up the room.
        if L::Matcher::COPIES > 0 && self.traffic.unattended > 0 {
            self.traffic.poll::<true>(&mut self.common.lanes)
        }
    }

    /// A copy is done once it needs no more of the host's calls to leave.
    #[inline]
    fn is_done(&self, send: &Send<L::Destination>) -> bool {
        send.undelivered == 0
            || L::Matcher::is_copy(&send.message)
                && self.common.ended.is_none()
                && self.traffic.is_posted()
                && L::Matcher::have_copies_left(&self.common.lanes)
    }
}

impl<L: SendLanes> Half for Sender<L> {
    type Lanes = L;

    fn common(&self) -> &Common<L> {
        &self.common
    }

    fn common_mut(&mut self) -> &mut Common<L> {
        &mut self.common
    }

    #[inline]
    fn test(&mut self, request: Request, mut moved: impl FnMut(usize, u32)) -> Result<bool> {
        if !self.is_done(self.traffic.sends.find(request)?) {
            if self.common.ended.is_some() {
                return self.common.check_once_stopped().map(|()| false);
            }
            self.traffic.poll::<true>(&mut self.common.lanes);
        }
        let send = &self.traffic.sends[request.slot()];
        if !self.is_done(send) {
            return Ok(false);
        }
        moved(0, send.message.source.len());
        if L::Matcher::is_copy(&send.message) && send.undelivered != 0 {
            self.traffic.sends.report(request);
            self.traffic.unattended += 1;
        } else {
            self.traffic.sends.finish(request);
        }
        self.held -= 1;
        Ok(true)
    }

    fn uses(&self, region: Option<RegionId>) -> bool {
        self.traffic.sends.held().any(|send| {
            send.undelivered != 0
                && !L::Matcher::is_copy(&send.message)
                && (region.is_none() || send.region == region)
        })
    }

    fn release(&mut self, region: RegionId) {
        if self.common.ended.is_none() && self.uses(Some(region)) {
            self.traffic.poll::<false>(&mut self.common.lanes);
            if self.uses(Some(region)) {
                self.common.fail(self.common.aborted(), Parting::Closed);
            }
        }
    }

    fn close(&mut self) {
        self.traffic.poll::<false>(&mut self.common.lanes);
        if self.uses(None) {
            self.common.fail(self.common.closed(), Parting::Closed);
        }
        self.is_closing = true;
        self.hasten_delivery();
    }

    fn hasten_delivery(&mut self) {
        self.nudge.get_or_insert_default();
    }

    fn owes_delivery(&self) -> bool {
        let is_copy = |send: &Send<_>| L::Matcher::is_copy(&send.message);
        self.common.ended.is_none() && self.traffic.any_undelivered(is_copy)
    }

    fn is_ready(&mut self) -> Result<bool> {
        self.try_establish()
    }

    fn handle(&mut self, input: Input<L::Lane>, now: Nanos) {
        match input {
            Input::Note(note) => self.on_note(note, now),
            Input::Socket(state) => self.common.on_socket(state),
            Input::Built(id, lane, ends) => self.on_built(id, lane, ends, now),
            Input::BuildFailed(id, why) => self.on_build_failed(id, &why, now),
            Input::BuildDelayed => self.stranded.iter_mut().for_each(|it| it.misses += 1),
            Input::Stopped(id, outcome) => self.on_stopped(id, outcome, now),
        }
    }

    fn tick(&mut self, now: Nanos) -> Nanos {
        self.common.begin_tick(now);
        self.traffic.poll::<false>(&mut self.common.lanes);
        self.traffic
            .scheduler
            .on_tick(now, self.common.lanes.host_pace());
        for note in self.common.take_lane_notes() {
            self.on_note(note, now);
        }
        if let Err(error) = self.traffic.matcher.on_tick(&self.common.lanes) {
            self.common.break_down(error);
        }
        self.tend_lanes(now);
        if let Some(repeat) = self.nudge.as_mut().filter(|_| self.common.ended.is_none()) {
            if self.traffic.any_undelivered(|_| true) {
                if self.common.is_due(repeat, now) {
                    self.common.say(Note::Nudge);
                }
            } else if self.is_closing {
                self.common.end(self.common.closed(), Parting::Closed);
            }
        }
        if self.common.is_goodbye_due(now) {
            self.common.say_goodbye();
        }
        let weights = (self.traffic.scheduler.cast()).and_then(|cast| cast.take_log_record());
        self.common.outputs.extend(weights.map(Output::Weights));
        self.common.next_tick()
    }

    #[inline]
    fn needs_tick(&self) -> bool {
        self.common.needs_tick() || self.traffic.scheduler.has_log_record()
    }

    fn posture(&self) -> Posture {
        let lanes = 0..self.common.table.known();
        let bytes = |lane| self.traffic.stats(lane, LaneStats::default()).bytes;
        let traffic = &self.traffic;
        let is_awaited = traffic.any_undelivered(|it| !L::Matcher::is_copy(&it.message));
        // A copy's acknowledgement waits for company, and its kernel's too if nobody reads it.
        let is_posted = is_awaited || traffic.matcher.has_awaited_copy();
        let transit = is_posted.then(|| self.common.lanes.transit()).flatten();
        let wait = match is_awaited || transit.is_some() {
            true => Some((Awaited::Acknowledgement, self.sent_at)),
            false => (self.refused_at > self.sent_at).then_some((Awaited::Credit, self.refused_at)),
        };
        Posture {
            acted_at: self.sent_at,
            transit,
            bytes: lanes.map(bytes).sum(),
            pieces: self.traffic.delivered_pieces(),
            ..self.common.posture(wait)
        }
    }

    fn lane_stats(&self, lane: usize) -> LaneStats {
        let state = &self.common.table[lane];
        let is_stranded =
            matches!(state.phase(), Phase::Stopping | Phase::Fencing) && state.lead.is_faulty;
        LaneStats {
            mute: self.common.is_mute(lane),
            stranded: is_stranded.then(|| self.traffic.pieces_on(lane) as u32),
            ..self.traffic.stats(lane, self.common.table.stats(lane))
        }
    }

    fn round_trips(&self, lane: usize) -> Option<&RoundTrips> {
        Some(self.traffic.round_trips(lane))
    }

    fn scheduler(&mut self) -> Option<&mut Scheduler> {
        Some(&mut self.traffic.scheduler)
    }
}

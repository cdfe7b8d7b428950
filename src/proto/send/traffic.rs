//! The sender's messages, and their pieces on each lane from queueing to delivery.

use std::collections::VecDeque;

use super::queue::{Piece, Queue};
use crate::clock::Nanos;
use crate::error::Result;
use crate::lane_set::LaneSet;
use crate::limits::MAX_REQUESTS;
use crate::memory::{Buffer, RegionId};
use crate::proto::message::Message;
use crate::proto::requests::{Pool, Request};
use crate::proto::transport::{Matcher, SendLanes};
use crate::schedule::{Placement, Scheduler, Timing};
use crate::telemetry::{LaneStats, RoundTrips};

#[derive(Default)]
pub struct Send<D> {
    pub message: Message<D>,
    pub region: Option<RegionId>,
    /// Pieces that are not known to have arrived.
    pub undelivered: u8,
}

struct LaneTraffic {
    queue: Queue,
    /// Its `pieces` are those of earlier lives; the queue counts the rest.
    stats: LaneStats,
    round_trips: RoundTrips,
}

impl LaneTraffic {
    fn new(slots: usize) -> Self {
        Self {
            queue: Queue::new(slots),
            stats: LaneStats::default(),
            round_trips: RoundTrips::default(),
        }
    }
}

pub struct Traffic<L: SendLanes> {
    pub sends: Pool<Send<L::Destination>>,
    pub matcher: L::Matcher,
    pub scheduler: Scheduler,
    /// Spare lanes have none.
    lanes: Vec<LaneTraffic>,
    /// Lanes with pieces that wait for room.
    backlog: LaneSet,
    /// Pieces from fenced lanes that have found no other.
    orphans: VecDeque<Piece>,
    /// Undelivered copies whose sends have finished, so that no test will poll for them.
    pub unattended: usize,
}

impl<L: SendLanes> Traffic<L> {
    /// A copy keeps its slot after the host is done with it.
    const SLOTS: usize = MAX_REQUESTS + L::Matcher::COPIES;

    pub fn new(lanes: usize, scheduler: Scheduler, name: &str) -> Result<Self> {
        Ok(Self {
            sends: Pool::new(Self::SLOTS),
            matcher: L::Matcher::new(name)?,
            scheduler,
            lanes: (0..lanes).map(|_| LaneTraffic::new(Self::SLOTS)).collect(),
            backlog: LaneSet::EMPTY,
            orphans: VecDeque::new(),
            unattended: 0,
        })
    }

    /// Matches a send with a receive, cuts it into pieces and posts those that fit.
    #[inline]
    pub fn start(&mut self, lanes: &mut L, buffer: Buffer, tag: i32) -> Result<Option<Request>> {
        let Some(vacancy) = self.sends.vacant() else {
            return Ok(None);
        };
        let message = &mut vacancy.entry.value.message;
        (message.source, message.keys) = (buffer.span, buffer.keys);
        let may_be_cut = |size| self.scheduler.would_cut(size);
        if !self.matcher.claim(lanes, message, tag, may_be_cut)? {
            return Ok(None);
        }
        let (request, send) = vacancy.open();
        (send.region, send.undelivered, send.message.pieces) = (buffer.region, 1, 1);

        let piece = Piece {
            send: request.slot(),
            length: send.message.source.len(),
            ..Piece::default()
        };
        let favourite =
            self.scheduler
                .place_on(lanes.favourite(piece.length), piece.length, L::now);
        let is_busy = |lane: usize| self.lanes[lane].queue.len() > 0;
        let untimed = match favourite {
            Some(placement) => placement
                .whole_on
                .filter(|_| placement.timing == Timing::None),
            None => self.scheduler.place_untimed(piece.length, is_busy),
        };
        match untimed {
            Some(lane) => self.queue(lanes, lane, piece),
            None => self.start_timed(lanes, piece, favourite),
        }
        Ok(Some(request))
    }

    /// Places the message of which `piece` is all, unless it already has a `placement`.
    fn start_timed(&mut self, lanes: &mut L, mut piece: Piece, placement: Option<Placement>) {
        let size = piece.length;
        let placement = placement.unwrap_or_else(|| {
            let now = L::now();
            self.end_coast(now);
            let receive = self
                .matcher
                .claimed(&self.sends[piece.send].message)
                .route();
            self.scheduler.place_timed(size, now, || receive)
        });
        (piece.timing, piece.queued_at) = (placement.timing, placement.now);
        match placement.whole_on {
            Some(lane) => self.queue_timed(lanes, lane, piece),
            None => self.queue_cuts(lanes, piece),
        }
        // Going without the clock gains nothing where a post takes far longer.
        if !L::SLOW_POSTS {
            self.scheduler.consider_coasting(size);
        }
    }

    /// Tells the scheduler of the pieces that it placed without counting, and that are still queued.
    fn end_coast(&mut self, now: Nanos) {
        if !self.scheduler.is_coasting() {
            return;
        }
        for (lane, traffic) in self.lanes.iter_mut().enumerate() {
            traffic.queue.for_each_mut(|piece| {
                if piece.timing == Timing::None {
                    piece.timing = Timing::Counted;
                    self.scheduler.on_queued(lane, piece.length, now);
                }
            });
        }
        self.scheduler.end_coast(now);
    }

    fn queue_cuts(&mut self, lanes: &mut L, mut piece: Piece) {
        let (send, pieces) = (&mut self.sends[piece.send], self.scheduler.cuts().len());
        (send.message.pieces, send.undelivered) = (pieces as u8, pieces as u8);
        for index in 0..pieces {
            let cut = self.scheduler.cuts()[index];
            piece.length = cut.length;
            // Or the time of each post would count against the lanes that follow.
            if L::SLOW_POSTS && index > 0 {
                piece.queued_at = L::now();
            }
            self.queue_timed(lanes, cut.lane, piece);
            piece.offset += cut.length;
        }
    }

    /// Posts a piece, unless it has to wait for room on its lane.
    #[inline]
    fn queue(&mut self, lanes: &mut L, lane: usize, piece: Piece) {
        let (queue, message) = (&mut self.lanes[lane].queue, &self.sends[piece.send].message);
        if queue.push(piece) && lanes.post(lane, message, piece.offset, piece.length) {
            queue.posted += 1;
        } else {
            self.backlog.insert(lane);
        }
    }

    fn queue_timed(&mut self, lanes: &mut L, lane: usize, piece: Piece) {
        (self.scheduler).on_queued(lane, piece.length, piece.queued_at);
        self.queue(lanes, lane, piece);
    }

    /// Takes completions, then posts what now fits. Their times are `SAMPLES` if the host is waiting.
    #[inline]
    pub fn poll<const SAMPLES: bool>(&mut self, lanes: &mut L) {
        let mut now = None;
        lanes.poll(|lane| self.deliver(lane, SAMPLES, || *now.get_or_insert_with(L::now)));
        if !self.backlog.is_empty() {
            self.post_backlog(lanes);
        }
    }

    /// The lane's oldest piece has arrived.
    #[inline]
    fn deliver(&mut self, lane: usize, is_waiting: bool, clock: impl FnOnce() -> Nanos) {
        let traffic = &mut self.lanes[lane];
        let piece = traffic.queue.deliver();
        traffic.stats.bytes += u64::from(piece.length);

        let send = &mut self.sends[piece.send];
        send.undelivered -= 1;
        let is_copy = L::Matcher::is_copy(&send.message);
        if is_copy && send.undelivered == 0 {
            self.matcher.on_copy_delivered(&send.message);
            if self.sends.is_reported(piece.send) {
                self.sends.free(piece.send);
                self.unattended -= 1;
            }
        }
        if piece.timing != Timing::None {
            // Nobody polls for a copy, so its time would say nothing of its path.
            self.time(lane, piece, is_waiting && !is_copy, clock());
        }
    }

    fn time(&mut self, lane: usize, piece: Piece, is_prompt: bool, now: Nanos) {
        let is_sample = is_prompt && piece.timing != Timing::Counted;
        if is_sample {
            (self.lanes[lane].round_trips).record(now.saturating_sub(piece.queued_at));
        }
        let posted = (piece.timing == Timing::RoundTrip).then_some(piece.queued_at);
        (self.scheduler).on_delivered(lane, piece.length, is_sample, posted, now);
    }

    #[cold]
    fn post_backlog(&mut self, lanes: &mut L) {
        for lane in self.backlog.iter() {
            let queue = &mut self.lanes[lane].queue;
            while let Some(piece) = queue.next_to_post()
                && lanes.post(
                    lane,
                    &self.sends[piece.send].message,
                    piece.offset,
                    piece.length,
                )
            {
                queue.posted += 1;
            }
            if queue.next_to_post().is_none() {
                self.backlog.remove(lane);
            }
        }
    }

    /// Whether every piece has been given to a lane.
    pub fn is_posted(&self) -> bool {
        self.backlog.is_empty() && self.orphans.is_empty()
    }

    pub fn widen(&mut self, lanes: usize) {
        self.lanes
            .resize_with(lanes, || LaneTraffic::new(Self::SLOTS));
    }

    /// Whether a piece that has not arrived belongs to a send that `matches`.
    pub fn any_undelivered(&self, matches: impl Fn(&Send<L::Destination>) -> bool) -> bool {
        let queued = self.lanes.iter().flat_map(|lane| lane.queue.pieces());
        (queued.chain(self.orphans.iter().copied())).any(|piece| matches(&self.sends[piece.send]))
    }

    pub fn pieces_on(&self, lane: usize) -> usize {
        self.lanes[lane].queue.len()
    }

    /// How long the lane's oldest piece should take.
    pub fn oldest_piece_time(&self, lane: usize) -> Nanos {
        let oldest = self.lanes[lane].queue.pieces().next();
        oldest.map_or(0, |piece| self.scheduler.expected_time(lane, piece.length))
    }

    /// Delivers the pieces of a stopped lane that the receiver has counted. The error has the lowest
    /// and the highest count that were possible.
    pub fn accept_count(
        &mut self,
        lane: usize,
        arrived: u64,
        now: Nanos,
    ) -> std::result::Result<(), [u64; 2]> {
        let Queue {
            delivered, posted, ..
        } = self.lanes[lane].queue;
        if !(delivered..=posted).contains(&arrived) {
            return Err([delivered, posted]);
        }
        (delivered..arrived).for_each(|_| self.deliver(lane, false, || now));
        Ok(())
    }

    /// Takes back the pieces that a fenced lane never delivered, and returns the bytes that it lost.
    pub fn evacuate(&mut self, lane: usize) -> u64 {
        let LaneTraffic { queue, stats, .. } = &mut self.lanes[lane];
        let lost = queue.posted - queue.delivered;
        let bytes = (queue.pieces().take(lost as usize))
            .map(|piece| u64::from(piece.length))
            .sum();
        stats.resent_bytes += bytes;
        stats.resent_pieces += lost;
        stats.pieces += queue.delivered;
        self.orphans.extend(queue.pieces());
        queue.clear();
        self.backlog.remove(lane);
        self.scheduler.on_emptied(lane);
        bytes
    }

    /// Sends the pieces of fenced lanes again, if any lane is usable.
    pub fn resend(&mut self, lanes: &mut L, now: Nanos) {
        while !self.orphans.is_empty()
            && let Some(lane) = self.scheduler.relocate()
            && let Some(mut piece) = self.orphans.pop_front()
        {
            (piece.queued_at, piece.timing) = (now, piece.timing.max(Timing::Metered));
            // Only now can a lane hold several pieces of one message.
            self.lanes[lane].queue.reserve(1 + Self::SLOTS);
            self.queue_timed(lanes, lane, piece);
        }
        // Or a long-lived connection would come to hold several times its memory.
        (self.lanes.iter_mut()).for_each(|lane| lane.queue.trim(Self::SLOTS));
        self.orphans.shrink_to_fit();
    }

    pub fn round_trips(&self, lane: usize) -> &RoundTrips {
        &self.lanes[lane].round_trips
    }

    /// Adds what the lane has carried to what the lane table says of it.
    pub fn stats(&self, lane: usize, state: LaneStats) -> LaneStats {
        let LaneTraffic { queue, stats, .. } = &self.lanes[lane];
        LaneStats {
            bytes: stats.bytes,
            pieces: stats.pieces + queue.delivered,
            resent_bytes: stats.resent_bytes,
            resent_pieces: stats.resent_pieces,
            rtt_ns: self.scheduler.rtt(lane),
            ..state
        }
    }
}

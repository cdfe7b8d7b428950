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
use crate::schedule::{Cut, Evidence, Rest, Scheduler, Timing};
use crate::telemetry::{LaneStats, RoundTrips};

#[derive(Default)]
pub struct Send<D> {
    pub message: Message<D>,
    pub region: Option<RegionId>,
    /// The bytes that have been cut into pieces.
    placed: u32,
    /// Pieces that are not known to have arrived, and one more until all are cut.
    pub undelivered: u32,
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
    /// One for each lane that the table knows.
    lanes: Vec<LaneTraffic>,
    /// Lanes with pieces that wait for room.
    backlog: LaneSet,
    /// Sends with bytes that no lane has had room for, oldest first.
    waiting: VecDeque<u16>,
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
            waiting: VecDeque::with_capacity(MAX_REQUESTS),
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

        let mut piece = Piece {
            send: request.slot(),
            length: send.message.source.len(),
            ..Piece::default()
        };
        let (favourite, is_behind) = (lanes.favourite(piece.length), !self.waiting.is_empty());
        let Some((lane, timing)) = (self.scheduler).place_whole(piece.length, favourite, is_behind)
        else {
            self.start_cutting(lanes, piece.send);
            return Ok(Some(request));
        };
        match timing {
            Timing::None => {}
            Timing::Counted => self.scheduler.count_in(lane, piece.length),
            Timing::Metered | Timing::RoundTrip => {
                piece.queued_at = L::now();
                (self.scheduler).on_queued(lane, piece.length, piece.queued_at);
            }
        }
        self.queue(lanes, lane, Piece { timing, ..piece });
        Ok(Some(request))
    }

    fn start_cutting(&mut self, lanes: &mut L, slot: u16) {
        let send = &mut self.sends[slot];
        (send.placed, send.message.pieces) = (0, 0);
        let is_behind =
            !self.waiting.is_empty() && self.scheduler.would_cut(send.message.source.len());
        if is_behind || !self.cut(lanes, slot, L::now()) {
            self.waiting.push_back(slot);
        }
    }

    /// Queues the pieces of a send that the scheduler has room for. Returns whether that was all.
    fn cut(&mut self, lanes: &mut L, slot: u16, now: Nanos) -> bool {
        let send = &mut self.sends[slot];
        let (size, mut offset) = (send.message.source.len(), send.placed);
        let rest = Rest {
            size,
            left: size - offset,
            is_idle: send.undelivered == 1,
        };
        // Of use only when the send has just been matched, and `adaptive` alone comes back later.
        let route = self.matcher.claimed(&send.message).route();
        let timing = self.scheduler.place(rest, route, now);
        let cuts = self.scheduler.cuts();
        send.placed += cuts.iter().map(|cut| cut.length).sum::<u32>();
        let is_all = send.placed == size;
        send.message.pieces += cuts.len() as u16;
        send.undelivered += cuts.len() as u32 - u32::from(is_all);
        for index in 0..cuts.len() {
            let Cut { lane, length } = self.scheduler.cuts()[index];
            // Or the time of each post would count against the lanes that follow.
            let queued_at = if L::SLOW_POSTS && index > 0 {
                L::now()
            } else {
                now
            };
            let piece = Piece {
                send: slot,
                offset,
                length,
                timing,
                queued_at,
            };
            self.queue_timed(lanes, lane, piece);
            offset += length;
        }
        is_all
    }

    /// Completions clock the lanes: each makes room for more of what waits.
    fn cut_waiting(&mut self, lanes: &mut L, now: Nanos) {
        while let Some(&slot) = self.waiting.front()
            && self.orphans.is_empty()
            && !self.scheduler.usable().is_empty()
            && self.cut(lanes, slot, now)
        {
            self.waiting.pop_front();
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
        let evidence = if SAMPLES {
            Evidence::Prompt
        } else {
            Evidence::Late
        };
        lanes.poll(|lane| self.deliver(lane, evidence, || *now.get_or_insert_with(L::now)));
        if !self.backlog.is_empty() {
            self.post_backlog(lanes);
        }
        if let Some(now) = now.filter(|_| !self.waiting.is_empty()) {
            self.cut_waiting(lanes, now);
        }
    }

    /// The lane's oldest piece has arrived.
    #[inline]
    fn deliver(&mut self, lane: usize, evidence: Evidence, clock: impl FnOnce() -> Nanos) {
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
        let is_settled = match piece.timing {
            Timing::None => true,
            Timing::Counted => self.scheduler.count_out(lane, piece.length),
            Timing::Metered | Timing::RoundTrip => false,
        };
        if !is_settled {
            // Nobody polls for a copy, so its time would say nothing of its path.
            self.time(
                lane,
                piece,
                if is_copy { Evidence::None } else { evidence },
                clock(),
            );
        }
    }

    fn time(&mut self, lane: usize, piece: Piece, evidence: Evidence, now: Nanos) {
        if evidence == Evidence::Prompt && piece.timing != Timing::Counted {
            (self.lanes[lane].round_trips).record(now.saturating_sub(piece.queued_at));
        }
        let posted = (piece.timing, piece.queued_at);
        (self.scheduler).on_delivered(lane, piece.length, evidence, posted, now);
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

    /// In all lives of all lanes.
    pub fn delivered_pieces(&self) -> u64 {
        let of_lane = |lane: &LaneTraffic| lane.stats.pieces + lane.queue.delivered;
        self.lanes.iter().map(of_lane).sum()
    }

    /// Whether a piece that has not arrived belongs to a send that `matches`.
    pub fn any_undelivered(&self, matches: impl Fn(&Send<L::Destination>) -> bool) -> bool {
        let queued = self.lanes.iter().flat_map(|lane| lane.queue.pieces());
        let sends = queued
            .chain(self.orphans.iter().copied())
            .map(|piece| piece.send);
        (sends.chain(self.waiting.iter().copied())).any(|send| matches(&self.sends[send]))
    }

    pub fn pieces_on(&self, lane: usize) -> usize {
        self.lanes[lane].queue.len()
    }

    /// How long the lane's oldest piece may take if the lane is only slow.
    pub fn leeway(&self, lane: usize) -> Nanos {
        let oldest = self.lanes[lane].queue.pieces().next();
        oldest.map_or(0, |piece| self.scheduler.longest_time(lane, piece.length))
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
        (delivered..arrived).for_each(|_| self.deliver(lane, Evidence::None, || now));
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
        *queue = Queue::new(Self::SLOTS);
        self.backlog.remove(lane);
        self.scheduler.on_emptied(lane);
        bytes
    }

    /// Sends the pieces of fenced lanes again, if any lane is usable, and then what waits.
    pub fn resend(&mut self, lanes: &mut L, now: Nanos) {
        while let Some(mut piece) = self.orphans.front().copied()
            && let Some(lane) = self.scheduler.relocate(piece.length, now)
        {
            self.orphans.pop_front();
            (piece.queued_at, piece.timing) = (now, piece.timing.max(Timing::Metered));
            self.queue_timed(lanes, lane, piece);
        }
        self.cut_waiting(lanes, now);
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

//! The sender's messages, and their pieces on each lane from queueing to delivery.

use std::collections::VecDeque;
use std::hint::cold_path;

use super::queue::{Piece, Queue, Ticket};
use super::window::Window;
use crate::clock::Nanos;
use crate::connection::Request;
use crate::connection::requests::Pool;
use crate::lane_set::LaneSet;
use crate::lane_table::LaneTable;
use crate::limits::MAX_REQUESTS;
use crate::memory::{Buffer, RegionId};
use crate::schedule::{Placement, Route, Scheduler, Timing};
use crate::telemetry::{LaneStats, RoundTrips};
use crate::transport::{
    Destination, Glance, Message, Posted, SendLanes, WINDOW_MESSAGES, only, surely,
};

#[derive(Default)]
pub struct Send {
    pub message: Message,
    /// The host's region, unless the message was copied out of it.
    pub region: Option<RegionId>,
    pub window_entry: u32,
    /// Pieces that are not known to have arrived.
    pub undelivered: u8,
    /// That of its only piece, if that is not timed and has stayed on its first lane.
    pub ticket: Ticket,
}

pub enum Started {
    Posted,
    /// It waits for room, or its lane has failed.
    Amiss,
    /// It is left to `launch`.
    Unplaced,
}

struct LaneTraffic {
    queue: Queue,
    /// Its `pieces` are those of earlier lives; the queue counts the rest.
    stats: LaneStats,
    round_trips: RoundTrips,
}

impl LaneTraffic {
    fn new<L: SendLanes>(lane: usize) -> Self {
        Self {
            queue: Queue::new(lane, slots::<L>()),
            stats: LaneStats::default(),
            round_trips: RoundTrips::default(),
        }
    }

    #[inline(always)]
    fn on_delivered(&mut self, length: u32) {
        self.queue.on_delivered();
        self.stats.bytes += u64::from(length);
    }
}

/// Apart from the rest of the traffic, so that a send can be borrowed beside it.
pub struct Queues(LaneTable<LaneTraffic>);

impl Queues {
    /// Takes a delivery on `lane` and returns its length, if it is of this send's only piece and that
    /// is not timed.
    #[inline(always)]
    pub fn deliver_untimed(&mut self, lane: usize, send: &Send) -> Option<u32> {
        let traffic = self.0.get_mut(lane)?;
        let length = send.message.source.len();
        traffic.queue.is_oldest(send.ticket).then(|| {
            traffic.on_delivered(length);
            length
        })
    }

    #[inline(always)]
    fn is_busy(&self, lane: usize) -> bool {
        !self.0[lane].queue.is_empty()
    }
}

pub struct Traffic {
    pub sends: Pool<Send>,
    pub scheduler: Scheduler,
    pub window: Option<Window>,
    pub queues: Queues,
    /// Lanes with pieces that wait for room.
    backlog: LaneSet,
    /// Pieces from fenced lanes that have found no other.
    orphans: VecDeque<Piece>,
    /// Lanes whose queues have grown to take orphans.
    foster_lanes: LaneSet,
}

/// A copied message keeps its slot after the host is done with it.
fn slots<L: SendLanes>() -> usize {
    MAX_REQUESTS + if L::COPIES { WINDOW_MESSAGES } else { 0 }
}

impl Traffic {
    pub fn new<L: SendLanes>(lanes: usize, scheduler: Scheduler) -> std::io::Result<Self> {
        Ok(Self {
            sends: Pool::new(slots::<L>()),
            scheduler,
            window: L::COPIES.then(Window::new).transpose()?,
            queues: Queues((0..lanes).map(LaneTraffic::new::<L>).collect()),
            backlog: LaneSet::EMPTY,
            orphans: VecDeque::new(),
            foster_lanes: LaneSet::EMPTY,
        })
    }

    /// Opens a send with the destination that `claim` gives it, and posts it at once if its piece
    /// need not be timed. Nothing waits for room.
    #[inline(always)]
    pub fn start<L: SendLanes>(
        &mut self,
        lanes: &mut L,
        buffer: Buffer,
        claim: impl FnOnce(&L, &mut Destination) -> Glance<()>,
    ) -> Glance<(Request, Started)> {
        let mut send = surely!(self.sends.vacant());
        (send.message.keys, send.message.source, send.region) =
            (buffer.keys, buffer.span, buffer.region);
        let length = buffer.span.len();
        only!(claim(lanes, &mut send.message.destination));
        (send.message.pieces, send.undelivered) = (1, 1);
        let request = send.open();
        let Some(lane) = self
            .scheduler
            .place_untimed(length, |lane| self.queues.is_busy(lane))
        else {
            cold_path();
            send.ticket = Ticket::NONE;
            return Glance::Only((request, Started::Unplaced));
        };
        let piece = Piece {
            length,
            send: request.slot(),
            ..Piece::default()
        };
        send.ticket = self.queues.0[lane].queue.push(piece);
        match lanes.post_whole(lane, &send.message, length) {
            Posted::Yes => return Glance::Only((request, Started::Posted)),
            Posted::Refused => {}
            Posted::NoRoom => self.hold_back(lane),
        }
        Glance::Only((request, Started::Amiss))
    }

    #[cold]
    fn hold_back(&mut self, lane: usize) {
        self.queues.0[lane].queue.hold_back();
        self.backlog.insert(lane);
    }

    /// There is room in the pool.
    #[inline(always)]
    pub fn open(&mut self, mut send: Send) -> (Request, u16) {
        (send.message.pieces, send.undelivered) = (1, 1);
        let mut place = self.sends.vacant().expect("there is room");
        *place = send;
        (place.open(), place.slot)
    }

    /// Places one of the `group` messages of a receive. Some lane must be usable.
    #[inline(always)]
    pub fn place(
        &mut self,
        lanes: &impl SendLanes,
        route: &mut Route,
        size: u32,
        group: usize,
    ) -> Placement {
        let favourite = lanes.favourite(size);
        if let Some(placement) = self.scheduler.place_on(favourite, size, || lanes.now()) {
            return placement;
        }
        let is_busy = |lane| self.queues.is_busy(lane);
        match self.scheduler.place_untimed(size, is_busy) {
            Some(lane) => Placement::untimed(lane),
            None => self.place_timed(size, lanes.now(), || (route, group)),
        }
    }

    /// As `Scheduler::place_timed`.
    #[inline(always)]
    pub fn place_timed<'a>(
        &mut self,
        size: u32,
        now: Nanos,
        receive: impl FnOnce() -> (&'a mut Route, usize),
    ) -> Placement {
        if self.scheduler.is_coasting() {
            self.end_coast(now);
        }
        self.scheduler.place_timed(size, now, receive)
    }

    /// Tells the scheduler of the pieces that it placed without counting, and that are still queued.
    #[cold]
    #[inline(never)]
    fn end_coast(&mut self, now: Nanos) {
        for (lane, traffic) in self.queues.0.iter_mut().enumerate() {
            traffic.queue.for_each_mut(|piece| {
                if piece.timing == Timing::None {
                    piece.timing = Timing::Counted;
                    self.sends[piece.send].ticket = Ticket::NONE;
                    self.scheduler.on_queued(lane, piece.length, now);
                }
            });
        }
        self.scheduler.end_coast(now);
    }

    /// Queues the pieces of a message that the scheduler has just placed, and posts what fits.
    #[inline(always)]
    pub fn launch(
        &mut self,
        lanes: &mut impl SendLanes,
        slot: u16,
        length: u32,
        placement: Placement,
    ) {
        let whole = Piece {
            queued_at: placement.now,
            offset: 0,
            length,
            send: slot,
            timing: placement.timing,
        };
        match placement.whole_on {
            Some(lane) => self.queue(lanes, lane, whole),
            None => self.queue_cuts(lanes, whole),
        }
    }

    #[inline(never)]
    fn queue_cuts<L: SendLanes>(&mut self, lanes: &mut L, mut piece: Piece) {
        let (send, pieces) = (&mut self.sends[piece.send], self.scheduler.cuts().len());
        (send.message.pieces, send.undelivered) = (pieces as u8, pieces as u8);
        for index in 0..pieces {
            let cut = self.scheduler.cuts()[index];
            piece.length = cut.length;
            // Writing to a stream takes long enough to count against the lanes that follow.
            if L::COPIES && index > 0 {
                piece.queued_at = lanes.now();
            }
            self.queue(lanes, cut.lane, piece);
            piece.offset += cut.length;
        }
    }

    #[inline(always)]
    fn queue(&mut self, lanes: &mut impl SendLanes, lane: usize, piece: Piece) {
        if piece.timing != Timing::None {
            self.scheduler
                .on_queued(lane, piece.length, piece.queued_at);
        }
        let message = &self.sends[piece.send].message;
        let queue = &mut self.queues.0[lane].queue;
        if !queue.is_posted() {
            return queue.push_waiting(piece);
        }
        queue.push(piece);
        if !lanes.post(lane, message, piece.offset, piece.length) {
            self.hold_back(lane);
        }
    }

    /// Takes the one delivery that a glance found.
    #[inline(always)]
    pub fn take_one(&mut self, lanes: &impl SendLanes, lane: usize) {
        self.deliver(lane, self.time_if_needed(lanes), true, false);
    }

    /// Takes whatever an unsure glance has kept.
    #[inline(always)]
    pub fn take_kept(&mut self, lanes: &mut impl SendLanes) {
        let now = self.time_if_needed(lanes);
        lanes.poll_untimed(
            #[inline(always)]
            |lane| self.deliver(lane, now, true, false),
        );
    }

    #[inline(always)]
    fn time_if_needed(&self, lanes: &impl SendLanes) -> Nanos {
        match self.scheduler.has_timed_pieces() {
            true => lanes.now(),
            false => 0,
        }
    }

    /// Takes completions, then posts what now fits. Times are samples only if `sampling`.
    #[inline(always)]
    pub fn advance<L: SendLanes>(&mut self, lanes: &mut L, sampling: bool) {
        lanes.poll(|lane, now| self.deliver(lane, now, sampling, L::COPIES));
        if !self.backlog.is_empty() {
            self.post_backlog(lanes);
        }
    }

    #[inline(always)]
    fn deliver(&mut self, lane: usize, now: Nanos, sampling: bool, may_be_copy: bool) {
        let traffic = &mut self.queues.0[lane];
        assert!(
            traffic.queue.has_in_flight(),
            "a lane delivers only what was posted"
        );
        let piece = *traffic.queue.oldest();
        traffic.on_delivered(piece.length);

        let send = &mut self.sends[piece.send];
        send.undelivered -= 1;
        let copied = may_be_copy && send.message.copied;
        if piece.timing != Timing::None {
            // Nobody polls for a copied message, so its time would say nothing of its path.
            let prompt = sampling && !copied && piece.timing != Timing::Counted;
            if prompt {
                traffic
                    .round_trips
                    .record(now.saturating_sub(piece.queued_at));
            }
            let posted = (piece.timing == Timing::RoundTrip).then_some(piece.queued_at);
            self.scheduler
                .on_delivered(lane, piece.length, prompt, posted, now);
        }
        if copied {
            if let Some(window) = &mut self.window {
                window.acknowledge(send.window_entry);
            }
            if self.sends.is_reported(piece.send) {
                self.sends.free(piece.send);
            }
        }
    }

    #[inline(never)]
    fn post_backlog(&mut self, lanes: &mut impl SendLanes) {
        for lane in self.backlog.iter() {
            let queue = &mut self.queues.0[lane].queue;
            while let Some(piece) = queue.next_to_post()
                && lanes.post(
                    lane,
                    &self.sends[piece.send].message,
                    piece.offset,
                    piece.length,
                )
            {
                queue.on_posted();
            }
            if queue.is_posted() {
                self.backlog.remove(lane);
            }
        }
    }

    #[inline]
    pub fn has_backlog(&self) -> bool {
        !self.backlog.is_empty()
    }

    /// Whether every piece has been given to a lane.
    pub fn is_posted(&self) -> bool {
        self.backlog.is_empty() && self.orphans.is_empty()
    }

    /// Until there are `count`.
    pub fn add_lanes<L: SendLanes>(&mut self, count: usize) {
        for lane in self.queues.0.iter().count()..count {
            self.queues.0.insert(lane, LaneTraffic::new::<L>(lane));
        }
    }

    pub fn is_idle(&self) -> bool {
        !self.any_undelivered(|_| true)
    }

    /// Whether a piece that has not arrived belongs to a send that `matches`.
    pub fn any_undelivered(&self, matches: impl Fn(&Send) -> bool) -> bool {
        let queued = self.queues.0.iter().flat_map(|lane| lane.queue.pieces());
        let mut pieces = queued.chain(self.orphans.iter().copied());
        pieces.any(|piece| matches(&self.sends[piece.send]))
    }

    pub fn pieces_on(&self, lane: usize) -> usize {
        self.queues.0[lane].queue.len()
    }

    /// How long the lane's oldest piece should take.
    pub fn oldest_piece_time(&self, lane: usize) -> Nanos {
        let oldest = self.queues.0[lane].queue.pieces().next();
        oldest.map_or(0, |piece| self.scheduler.expected_time(lane, piece.length))
    }

    /// Delivers the pieces of a stopped lane that the receiver has counted. The error says what
    /// counts were possible.
    pub fn accept_count(&mut self, lane: usize, arrived: u64, now: Nanos) -> Result<(), [u64; 2]> {
        let [known, posted] = self.queues.0[lane].queue.counts();
        if !(known..=posted).contains(&arrived) {
            return Err([known, posted]);
        }
        (known..arrived).for_each(|_| self.deliver(lane, now, false, true));
        Ok(())
    }

    /// Takes back the pieces that a fenced lane never delivered, and returns their bytes.
    pub fn evacuate(&mut self, lane: usize) -> u64 {
        let LaneTraffic { queue, stats, .. } = &mut self.queues.0[lane];
        let [delivered, posted] = queue.counts();
        let lost = queue.pieces().take((posted - delivered) as usize);
        let bytes = lost.map(|piece| u64::from(piece.length)).sum();
        stats.resent_pieces += posted - delivered;
        stats.resent_bytes += bytes;
        stats.pieces += delivered;
        queue
            .pieces()
            .for_each(|piece| self.sends[piece.send].ticket = Ticket::NONE);
        self.orphans.extend(queue.pieces());
        queue.clear();
        self.backlog.remove(lane);
        self.scheduler.on_emptied(lane);
        bytes
    }

    pub fn rehome_orphans<L: SendLanes>(&mut self, lanes: &mut L, now: Nanos) {
        while !self.orphans.is_empty()
            && let Some(lane) = self.scheduler.relocate()
            && let Some(mut piece) = self.orphans.pop_front()
        {
            (piece.queued_at, piece.timing) = (now, piece.timing.max(Timing::Metered));
            // Only now can a lane hold several pieces of one message.
            self.queues.0[lane].queue.reserve(1 + slots::<L>());
            self.foster_lanes.insert(lane);
            self.queue(lanes, lane, piece);
        }
        // Or a long-lived connection would come to hold several times its memory.
        for lane in self.foster_lanes.iter() {
            if self.queues.0[lane].queue.trim(slots::<L>()) {
                self.foster_lanes.remove(lane);
                self.orphans.shrink_to_fit();
            }
        }
    }

    pub fn round_trips(&self, lane: usize) -> &RoundTrips {
        &self.queues.0[lane].round_trips
    }

    pub fn stats_mut(&mut self, lane: usize) -> &mut LaneStats {
        &mut self.queues.0[lane].stats
    }

    pub fn stats(&self, lane: usize) -> LaneStats {
        let LaneTraffic { queue, stats, .. } = &self.queues.0[lane];
        LaneStats {
            pieces: stats.pieces + queue.counts()[0],
            rtt_ns: self.scheduler.rtt(lane),
            ..*stats
        }
    }
}

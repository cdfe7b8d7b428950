//! The sender's messages, and their pieces on each lane from queueing to delivery.

use std::collections::VecDeque;

use super::queue::{Piece, Queue};
use super::window::Window;
use crate::clock::Nanos;
use crate::connection::Request;
use crate::connection::requests::Pool;
use crate::lane_set::LaneSet;
use crate::limits::MAX_REQUESTS;
use crate::memory::RegionId;
use crate::schedule::{Placement, Scheduler, Timing};
use crate::telemetry::{LaneStats, RoundTrips};
use crate::transport::{Message, SendLanes, WINDOW_MESSAGES};

#[derive(Default)]
pub struct Send {
    pub message: Message,
    /// The host's region, unless the message was copied out of it.
    pub region: Option<RegionId>,
    pub window_entry: u32,
    /// Pieces that are not known to have arrived.
    pub undelivered: u8,
}

struct LaneTraffic {
    queue: Queue,
    stats: LaneStats,
    round_trips: RoundTrips,
}

pub struct Traffic {
    pub sends: Pool<Send>,
    pub scheduler: Scheduler,
    pub window: Option<Window>,
    lanes: Box<[LaneTraffic]>,
    /// Lanes with pieces that wait for room.
    backlog: LaneSet,
    /// Pieces from fenced lanes that have found no other.
    orphans: VecDeque<Piece>,
}

impl Traffic {
    pub fn new<L: SendLanes>(lanes: usize, scheduler: Scheduler) -> std::io::Result<Self> {
        // A copied message keeps its slot after the host is done with it.
        let slots = MAX_REQUESTS + if L::COPIES { WINDOW_MESSAGES } else { 0 };
        let lane = |_| LaneTraffic {
            queue: Queue::new(slots),
            stats: LaneStats::default(),
            round_trips: RoundTrips::default(),
        };
        Ok(Self {
            sends: Pool::new(slots),
            scheduler,
            window: L::COPIES.then(Window::new).transpose()?,
            lanes: (0..lanes).map(lane).collect(),
            backlog: LaneSet::EMPTY,
            orphans: VecDeque::new(),
        })
    }

    /// Queues the pieces of a message that the scheduler has just placed, and posts what fits.
    #[inline(always)]
    pub fn launch(
        &mut self,
        lanes: &mut impl SendLanes,
        mut send: Send,
        placement: Placement,
    ) -> Request {
        (send.message.pieces, send.undelivered) = (1, 1);
        let message = send.message;
        let (slot, request, entry) = self.sends.open();
        *entry = send;
        let whole = Piece {
            queued_at: placement.now,
            offset: 0,
            length: message.source.len(),
            send: slot,
            timing: placement.timing,
        };
        match placement.whole_on {
            Some(lane) => self.queue(lanes, lane, whole, &message),
            None => self.queue_cuts(lanes, whole),
        }
        request
    }

    #[inline(never)]
    fn queue_cuts<L: SendLanes>(&mut self, lanes: &mut L, mut piece: Piece) {
        let (send, pieces) = (&mut self.sends[piece.send], self.scheduler.cuts().len());
        (send.message.pieces, send.undelivered) = (pieces as u8, pieces as u8);
        let message = send.message;
        for index in 0..pieces {
            let cut = self.scheduler.cuts()[index];
            piece.length = cut.length;
            // Writing to a stream takes long enough to count against the lanes that follow.
            if L::COPIES && index > 0 {
                piece.queued_at = lanes.now();
            }
            self.queue(lanes, cut.lane, piece, &message);
            piece.offset += cut.length;
        }
    }

    #[inline(always)]
    fn queue(&mut self, lanes: &mut impl SendLanes, lane: usize, piece: Piece, message: &Message) {
        if piece.timing != Timing::None {
            self.scheduler
                .on_queued(lane, piece.length, piece.queued_at);
        }
        let queue = &mut self.lanes[lane].queue;
        let is_next = queue.is_posted();
        queue.push(piece);
        if is_next && lanes.post(lane, message, piece.offset, piece.length) {
            queue.on_posted();
        } else {
            self.backlog.insert(lane);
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
        let LaneTraffic {
            queue,
            stats,
            round_trips,
        } = &mut self.lanes[lane];
        let piece = queue.on_delivered();
        stats.pieces += 1;
        stats.bytes += u64::from(piece.length);

        let send = &mut self.sends[piece.send];
        send.undelivered -= 1;
        let copied = may_be_copy && send.message.copied;
        if piece.timing != Timing::None {
            // Nobody polls for a copied message, so its time would say nothing of its path.
            let prompt = sampling && !copied;
            if prompt {
                round_trips.record(now.saturating_sub(piece.queued_at));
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
            let queue = &mut self.lanes[lane].queue;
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

    /// Whether every piece has been given to a lane.
    pub fn is_posted(&self) -> bool {
        self.backlog.is_empty() && self.orphans.is_empty()
    }

    pub fn is_idle(&self) -> bool {
        !self.any_undelivered(|_| true)
    }

    /// Whether a piece that has not arrived belongs to a send that `matches`.
    pub fn any_undelivered(&self, matches: impl Fn(&Send) -> bool) -> bool {
        let queued = self.lanes.iter().flat_map(|lane| lane.queue.pieces());
        let mut pieces = queued.chain(self.orphans.iter().copied());
        pieces.any(|piece| matches(&self.sends[piece.send]))
    }

    pub fn pieces_on(&self, lane: usize) -> usize {
        self.lanes[lane].queue.len()
    }

    /// How long the lane's oldest piece should take.
    pub fn oldest_piece_time(&self, lane: usize) -> Nanos {
        let oldest = self.lanes[lane].queue.pieces().next();
        oldest.map_or(0, |piece| self.scheduler.expected_time(lane, piece.length))
    }

    /// Delivers the pieces of a stopped lane that the receiver has counted. The error says what
    /// counts were possible.
    pub fn accept_count(&mut self, lane: usize, arrived: u64, now: Nanos) -> Result<(), [u64; 2]> {
        let [known, posted] = self.lanes[lane].queue.counts();
        if !(known..=posted).contains(&arrived) {
            return Err([known, posted]);
        }
        (known..arrived).for_each(|_| self.deliver(lane, now, false, true));
        Ok(())
    }

    /// Takes back the pieces that a fenced lane never delivered, and returns their bytes.
    pub fn evacuate(&mut self, lane: usize) -> u64 {
        let LaneTraffic { queue, stats, .. } = &mut self.lanes[lane];
        let [delivered, posted] = queue.counts();
        let lost = queue.pieces().take((posted - delivered) as usize);
        let bytes = lost.map(|piece| u64::from(piece.length)).sum();
        stats.resent_pieces += posted - delivered;
        stats.resent_bytes += bytes;
        self.orphans.extend(queue.pieces());
        queue.clear();
        self.backlog.remove(lane);
        self.scheduler.on_emptied(lane);
        bytes
    }

    pub fn rehome_orphans(&mut self, lanes: &mut impl SendLanes, now: Nanos) {
        while !self.orphans.is_empty()
            && let Some(lane) = self.scheduler.relocate()
            && let Some(mut piece) = self.orphans.pop_front()
        {
            (piece.queued_at, piece.timing) = (now, piece.timing.max(Timing::Metered));
            let message = self.sends[piece.send].message;
            self.queue(lanes, lane, piece, &message);
        }
    }

    pub fn round_trips(&self, lane: usize) -> &RoundTrips {
        &self.lanes[lane].round_trips
    }

    pub fn stats_mut(&mut self, lane: usize) -> &mut LaneStats {
        &mut self.lanes[lane].stats
    }

    pub fn stats(&self, lane: usize) -> LaneStats {
        LaneStats {
            rtt_ns: self.scheduler.rtt(lane),
            ..self.lanes[lane].stats
        }
    }
}

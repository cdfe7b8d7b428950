//! The sender's messages, and their pieces on each lane from queueing to delivery.

use std::collections::VecDeque;

use super::window::Window;
use crate::clock::Nanos;
use crate::connection::Request;
use crate::connection::requests::Pool;
use crate::lane_set::LaneSet;
use crate::limits::MAX_REQUESTS;
use crate::memory::RegionId;
use crate::schedule::{Placement, Scheduler};
use crate::telemetry::LaneStats;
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

#[derive(Clone, Copy)]
struct Piece {
    posted: Nanos,
    offset: u32,
    length: u32,
    send: u16,
    timed: bool,
}

struct Queue {
    /// In the lane's order. The first `posted` are on their way, and the rest wait for room.
    pieces: VecDeque<Piece>,
    posted: usize,
    /// Pieces that the lane's earlier lives delivered.
    earlier: u64,
    stats: LaneStats,
}

pub struct Traffic {
    pub sends: Pool<Send>,
    pub scheduler: Scheduler,
    pub window: Option<Window>,
    queues: Box<[Queue]>,
    /// Lanes with pieces that wait for room.
    backlog: LaneSet,
    /// Pieces from fenced lanes that have found no other.
    orphans: VecDeque<Piece>,
}

impl Traffic {
    pub fn new<L: SendLanes>(lanes: usize, scheduler: Scheduler) -> std::io::Result<Self> {
        // A copied message keeps its slot after the host is done with it.
        let slots = MAX_REQUESTS + if L::COPIES { WINDOW_MESSAGES } else { 0 };
        let queue = |_| Queue {
            pieces: VecDeque::with_capacity(slots),
            posted: 0,
            earlier: 0,
            stats: LaneStats::default(),
        };
        Ok(Self {
            sends: Pool::new(slots),
            scheduler,
            window: L::COPIES.then(Window::new).transpose()?,
            queues: (0..lanes).map(queue).collect(),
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
        now: Nanos,
    ) -> Request {
        let pieces = if placement.whole_on.is_some() {
            1
        } else {
            self.scheduler.cuts().len()
        };
        (send.message.pieces, send.undelivered) = (pieces as u8, pieces as u8);
        let timed = placement.timed;
        let length = send.message.source.len();
        let (slot, request, entry) = self.sends.open();
        *entry = send;
        let whole = Piece {
            posted: now,
            offset: 0,
            length,
            send: slot,
            timed,
        };
        match placement.whole_on {
            Some(lane) => self.queue(lanes, lane, whole),
            None => self.queue_cuts(lanes, whole),
        }
        request
    }

    #[inline(never)]
    fn queue_cuts<L: SendLanes>(&mut self, lanes: &mut L, mut piece: Piece) {
        for index in 0..self.scheduler.cuts().len() {
            let cut = self.scheduler.cuts()[index];
            piece.length = cut.length;
            // Writing to a stream takes long enough to count against the lanes that follow.
            if L::COPIES && index > 0 {
                piece.posted = lanes.now();
            }
            self.queue(lanes, cut.lane, piece);
            piece.offset += cut.length;
        }
    }

    #[inline(always)]
    fn queue(&mut self, lanes: &mut impl SendLanes, lane: usize, piece: Piece) {
        let queue = &mut self.queues[lane];
        let message = &self.sends[piece.send].message;
        if queue.posted == queue.pieces.len()
            && lanes.post(lane, message, piece.offset, piece.length)
        {
            queue.posted += 1;
        } else {
            self.backlog.insert(lane);
        }
        queue.pieces.push_back(piece);
        self.scheduler.on_queued(lane, piece.length, piece.posted);
    }

    /// Takes completions, then posts what now fits. Times are samples only if `sampling`.
    #[inline(always)]
    pub fn advance(&mut self, lanes: &mut impl SendLanes, sampling: bool) {
        lanes.poll(|lane, now| self.deliver(lane, now, sampling));
        if !self.backlog.is_empty() {
            self.post_backlog(lanes);
        }
    }

    #[inline(always)]
    fn deliver(&mut self, lane: usize, now: Nanos, sampling: bool) {
        let queue = &mut self.queues[lane];
        let piece = queue
            .pieces
            .pop_front()
            .expect("a lane delivers only what was posted");
        queue.posted -= 1;
        queue.stats.pieces += 1;
        queue.stats.bytes += u64::from(piece.length);

        let send = &mut self.sends[piece.send];
        // Nobody polls for a copied message, so its time would say nothing of its path.
        let prompt = sampling && !send.message.copied;
        self.scheduler.on_delivered(
            lane,
            piece.length,
            prompt,
            piece.timed.then_some(piece.posted),
            now,
        );
        send.undelivered -= 1;
        if send.message.copied {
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
            let queue = &mut self.queues[lane];
            while let Some(piece) = queue.pieces.get_mut(queue.posted) {
                if !lanes.post(
                    lane,
                    &self.sends[piece.send].message,
                    piece.offset,
                    piece.length,
                ) {
                    break;
                }
                queue.posted += 1;
            }
            if queue.posted == queue.pieces.len() {
                self.backlog.remove(lane);
            }
        }
    }

    /// Whether every piece has been given to a lane.
    pub fn is_posted(&self) -> bool {
        self.backlog.is_empty() && self.orphans.is_empty()
    }

    pub fn is_idle(&self) -> bool {
        self.orphans.is_empty() && self.queues.iter().all(|queue| queue.pieces.is_empty())
    }

    /// Whether a piece that has not arrived belongs to a send that `matches`.
    pub fn any_undelivered(&self, matches: impl Fn(&Send) -> bool) -> bool {
        let pieces = self
            .queues
            .iter()
            .flat_map(|queue| &queue.pieces)
            .chain(&self.orphans);
        pieces.map(|piece| &self.sends[piece.send]).any(matches)
    }

    pub fn is_lane_idle(&self, lane: usize) -> bool {
        self.queues[lane].pieces.is_empty()
    }

    /// How long the lane's oldest piece should take.
    pub fn oldest_piece_time(&self, lane: usize) -> Nanos {
        let oldest = self.queues[lane].pieces.front();
        oldest.map_or(0, |piece| self.scheduler.expected_time(lane, piece.length))
    }

    /// Delivers the pieces of a stopped lane that the receiver has counted. The error says what
    /// counts were possible.
    pub fn accept_count(&mut self, lane: usize, arrived: u64, now: Nanos) -> Result<(), [u64; 2]> {
        let queue = &self.queues[lane];
        let known = queue.stats.pieces - queue.earlier;
        let posted = known + queue.posted as u64;
        if !(known..=posted).contains(&arrived) {
            return Err([known, posted]);
        }
        (known..arrived).for_each(|_| self.deliver(lane, now, false));
        Ok(())
    }

    /// Takes back the pieces that a fenced lane never delivered, and returns their bytes.
    pub fn evacuate(&mut self, lane: usize) -> u64 {
        let queue = &mut self.queues[lane];
        let bytes = queue
            .pieces
            .iter()
            .take(queue.posted)
            .map(|piece| u64::from(piece.length))
            .sum();
        self.orphans.extend(queue.pieces.drain(..));
        (queue.posted, queue.earlier) = (0, queue.stats.pieces);
        queue.stats.resent_bytes += bytes;
        self.backlog.remove(lane);
        bytes
    }

    pub fn rehome_orphans(&mut self, lanes: &mut impl SendLanes, now: Nanos) {
        while !self.orphans.is_empty()
            && let Some(lane) = self.scheduler.relocate()
            && let Some(piece) = self.orphans.pop_front()
        {
            self.queue(
                lanes,
                lane,
                Piece {
                    posted: now,
                    ..piece
                },
            );
        }
    }

    pub fn count_fence(&mut self, lane: usize) {
        self.queues[lane].stats.fences += 1;
    }

    pub fn stats(&self, lane: usize) -> LaneStats {
        LaneStats {
            rtt_ns: self.scheduler.rtt(lane),
            ..self.queues[lane].stats
        }
    }
}

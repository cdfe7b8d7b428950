//! The send half's queue pairs.

use std::hint::cold_path;
use std::io;

use braid_verbs::sys::*;

use super::immediate;
use super::lane::{Lane, RequestId};
use super::lanes::{Chores, QueuePairs};
use crate::clock::{self, Nanos};
use crate::limits::MAX_MEMBERS;
use crate::transport::{Credit, Destination, Glance, Message, SendLanes};

/// Slots of the send queue that pieces leave for a probe and a note.
const SPARE_SLOTS: u32 = 2;

#[derive(Default)]
pub struct Sending;

impl Chores for Sending {}

pub type SendQueues = QueuePairs<Sending>;

impl Lane {
    #[inline(always)]
    fn pieces_posted(&self) -> u32 {
        self.posted().wrapping_sub(self.plain)
    }

    /// The lane may post. The piece is the `length` bytes at `offset`, and one of `pieces`.
    #[inline(always)]
    fn post_piece(
        &mut self,
        index: usize,
        message: &Message,
        [offset, length]: [u32; 2],
        pieces: u8,
    ) -> io::Result<()> {
        let Destination::Posted {
            credit,
            buffer,
            address,
            keys,
        } = &message.destination
        else {
            unreachable!("nothing leaves before its credit on verbs");
        };
        let source = ibv_sge {
            addr: message.source.address() + u64::from(offset),
            length,
            lkey: message.keys[self.member % MAX_MEMBERS],
        };
        let target = (
            address.wrapping_add(offset.into()),
            keys[self.peer_member % MAX_MEMBERS],
        );
        // The processor copies what goes inline, and must not read a GPU's memory.
        let inline_limit = self.inline_limits[usize::from(message.source.is_on_gpu())];
        let inline = if length.wrapping_sub(1) < inline_limit {
            IBV_SEND_INLINE
        } else {
            0
        };
        let immediate = immediate::encode(*credit, *buffer, pieces);
        let first = if length <= self.apart_above {
            self.usual.aim(source, target, IBV_SEND_SIGNALED | inline);
            self.usual.work.imm_data = immediate.to_be();
            self.link_usual()
        } else {
            cold_path();
            // Switches keep a write with an immediate on one route, so the payload goes without.
            self.payload.aim(source, target, inline);
            let record = self
                .control_memory()
                .store_length(index, self.pieces_posted(), length);
            let (source, target, inline) = self.control_write(record);
            self.usual.aim(source, target, IBV_SEND_SIGNALED | inline);
            self.usual.work.imm_data = (immediate | immediate::APART).to_be();
            self.link_payload_and_usual()
        };
        // SAFETY: the list is the lane's own, and the connection keeps a message's memory registered
        // until it is delivered or the lane is gone.
        unsafe { self.end.queue_pair.post_send(first) }
    }
}

impl SendQueues {
    /// Finds out how many more pieces the lane can take, and returns whether it can take one.
    #[cold]
    #[inline(never)]
    fn check_room(&mut self, index: usize) -> bool {
        let Some(lane) = self.lanes.get_mut(index) else {
            return false;
        };
        if let Some(granted) = self.resources.control.read_grant(index, lane.epoch)
            && granted.wrapping_sub(lane.granted) as i32 > 0
        {
            lane.granted = granted;
        }
        // A piece may take two requests.
        let pieces = lane.room().saturating_sub(SPARE_SLOTS) / 2;
        lane.allow(pieces.min(lane.granted.wrapping_sub(lane.pieces_posted())));
        lane.may_post()
    }

    #[inline(never)]
    fn post_out_of_line(&mut self, index: usize, message: &Message) -> bool {
        self.post(index, message, 0, message.source.len())
    }
}

impl SendLanes for SendQueues {
    #[inline(always)]
    fn credit(&self, number: u32, into: &mut Credit) -> bool {
        self.credits.read(number, into)
    }

    #[inline(always)]
    fn lone_credit(
        &self,
        number: u32,
        fits: impl FnOnce(i32, u32) -> bool,
        into: &mut Destination,
    ) -> Glance<()> {
        self.credits.read_lone(number, fits, into)
    }

    #[inline(always)]
    fn post(&mut self, index: usize, message: &Message, offset: u32, length: u32) -> bool {
        if !self.lanes.get(index).is_some_and(Lane::may_post) && !self.check_room(index) {
            return false;
        }
        let lane = &mut self.lanes[index];
        // To some NICs an entry of length 0 means 2 GiB.
        lane.usual.work.num_sge = (length > 0).into();
        let posted = lane.post_piece(index, message, [offset, length], message.pieces);
        lane.usual.work.num_sge = 1;
        if let Err(cause) = posted {
            self.refused(index, cause);
        }
        true
    }

    #[inline(always)]
    fn post_whole(&mut self, index: usize, message: &Message, length: u32) -> bool {
        let Some(lane) = self.lanes.get_mut(index).filter(|lane| lane.may_post()) else {
            cold_path();
            return self.post_out_of_line(index, message);
        };

        if let Err(cause) = lane.post_piece(index, message, [0, length], 1) {
            self.refused(index, cause);
        }
        true
    }

    #[inline(always)]
    fn poll(&mut self, mut delivered: impl FnMut(usize, Nanos)) {
        let mut now = None;
        self.poll_untimed(|lane| delivered(lane, *now.get_or_insert_with(clock::now)));
    }

    #[inline(always)]
    fn poll_untimed(&mut self, mut delivered: impl FnMut(usize)) {
        self.poll_pieces(|index, lane, completion, _| {
            lane.retired = RequestId(completion.wr_id).position();
            delivered(index);
        });
    }

    #[inline(always)]
    fn glance(&mut self) -> Glance<usize> {
        self.glance_for(|index, lane, completion| {
            lane.retired = RequestId(completion.wr_id).position();
            Some(index)
        })
    }
}

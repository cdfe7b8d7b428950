//! The send half's queue pairs.

use std::hint::cold_path;
use std::io;

use braid_verbs::sys::*;

use super::immediate;
use super::lane::{Lane, RequestId, Write};
use super::lanes::{Chores, QueuePairs};
use crate::clock::{self, Nanos};
use crate::transport::{Credit, Destination, Glance, Message, Posted, SendLanes};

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

    /// The write of the `length` bytes at `offset`, and the immediate for one of `pieces`.
    #[inline(always)]
    fn write_of(&self, message: &Message, offset: u32, length: u32, pieces: u8) -> (Write, u32) {
        let &Destination::Posted {
            credit,
            buffer,
            address,
            ref keys,
        } = &message.destination
        else {
            unreachable!("nothing leaves before its credit on verbs");
        };
        let write = Write {
            source: ibv_sge {
                addr: message.source.address() + u64::from(offset),
                length,
                lkey: message.keys[self.member as usize],
            },
            target: address.wrapping_add(offset.into()),
            key: keys[self.peer_member as usize],
            // The processor copies what goes inline, and must not read a GPU's memory.
            inline_limit: self.inline_limits[usize::from(message.source.is_on_gpu())],
        };
        (write, immediate::encode(credit, buffer, pieces))
    }

    /// The lane may post, and the connection keeps the source registered until it is delivered.
    #[inline(always)]
    fn post_joined(&mut self, (write, immediate): (Write, u32)) -> io::Result<()> {
        self.usual.aim(write, IBV_SEND_SIGNALED);
        self.usual.work.imm_data = immediate.to_be();
        self.post_usual()
    }

    /// As `post_joined`. Switches keep a write with an immediate on one route, so here the payload
    /// goes without.
    #[inline(always)]
    fn post_apart(&mut self, index: usize, (write, immediate): (Write, u32)) -> io::Result<()> {
        self.payload.aim(write, 0);
        let control = self.control_memory();
        let record = control.store_length(index, self.pieces_posted(), write.source.length);
        self.usual
            .aim(self.control_write(record), IBV_SEND_SIGNALED);
        self.usual.work.imm_data = (immediate | immediate::APART).to_be();
        self.post_payload_and_usual()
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
    fn post_out_of_line(&mut self, index: usize, message: &Message) -> Posted {
        Posted::of(self.post(index, message, 0, message.source.len()), self)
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
        let piece = lane.write_of(message, offset, length, message.pieces);
        let posted = match length <= lane.apart_above {
            true => lane.post_joined(piece),
            false => lane.post_apart(index, piece),
        };
        lane.usual.work.num_sge = 1;
        if let Err(cause) = posted {
            self.refused(index, cause);
        }
        true
    }

    #[inline(always)]
    fn post_whole(&mut self, index: usize, message: &Message, length: u32) -> Posted {
        let Some(lane) = self.lanes.get_mut(index).filter(|lane| lane.may_post()) else {
            cold_path();
            return self.post_out_of_line(index, message);
        };

        if length > lane.apart_above {
            cold_path();
            if let Err(cause) = lane.post_apart(index, lane.write_of(message, 0, length, 1)) {
                self.refused(index, cause);
                return Posted::Refused;
            }
        } else if let Err(cause) = lane.post_joined(lane.write_of(message, 0, length, 1)) {
            self.refused(index, cause);
            return Posted::Refused;
        }
        Posted::Yes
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

//! The send half's queue pairs.

use std::sync::atomic::{Ordering, fence};

use braid_verbs::sys::ibv_sge;

use super::control::Record;
use super::immediate;
use super::lane::{Purpose, RequestId, Write};
use super::lanes::QueuePairs;
use super::matching::{Destination, InOrder};
use super::nic::Nic;
use crate::clock::Nanos;
use crate::limits::MAX_MEMBERS;
use crate::proto::{Credit, Lanes, Message, SendLanes};

/// The slots of the send queue that a piece may take, and one each for a probe and a note.
const ROOM_FOR_PIECE: u32 = 4;

impl<N: Nic> SendLanes for QueuePairs<N> {
    type Destination = Destination;
    type Matcher = InOrder;

    const ATTEMPT: Nanos = <Self as Lanes>::PATIENCE / 2;
    const SLOW_POSTS: bool = false;

    #[inline]
    fn credit(&self, number: u32, into: &mut Credit) -> bool {
        self.control.read_credit(number, into)
    }

    #[inline]
    fn post(
        &mut self,
        index: usize,
        message: &Message<Destination>,
        offset: u32,
        length: u32,
    ) -> bool {
        let Some(lane) = self.lanes[index].as_deref_mut() else {
            return false;
        };
        if lane.immediates == lane.granted
            && let Some(granted) = self.control.read_grant(index, lane.epoch)
            && granted.wrapping_sub(lane.granted) as i32 > 0
        {
            lane.granted = granted;
        }
        if lane.immediates == lane.granted || lane.room() < ROOM_FOR_PIECE {
            return false;
        }
        let (destination, terms) = (&message.destination, &lane.terms);
        let pieces = message.pieces_by(offset + length);
        let immediate = immediate::encode(destination.credit, destination.buffer, pieces);
        let (address, key) =
            (self.control).read_place(destination.credit, destination.buffer, terms.peer_member);
        let piece = Write {
            source: ibv_sge {
                addr: message.source.address() + u64::from(offset),
                length,
                lkey: message.keys[terms.member % MAX_MEMBERS],
            },
            target: address.wrapping_add(offset.into()),
            key,
            may_inline: !message.source.is_on_gpu(),
            immediate: Some(immediate),
            purpose: Purpose::Piece,
            is_signalled: true,
        };
        // NCCL learns from plain loads that a payload is ready, and an inline copy must not pass them.
        fence(Ordering::Acquire);
        let posted = if length <= terms.apart_above {
            lane.post([piece])
        } else {
            // Switches keep a write with an immediate on one route, so the payload goes without.
            let payload = Write {
                immediate: None,
                purpose: Purpose::Control,
                is_signalled: false,
                ..piece
            };
            let record = match std::mem::replace(&mut lane.apart_length, length) == length {
                true => Record::EMPTY,
                false => self.control.store_length(index, lane.immediates, length),
            };
            let announcement = Write {
                immediate: Some(immediate | immediate::APART),
                ..lane.control_write(record, Purpose::Piece)
            };
            lane.post([payload, announcement])
        };
        lane.immediates = lane.immediates.wrapping_add(1);
        if let Err(cause) = posted {
            self.failures.on_refusal(index, lane, cause);
        }
        true
    }

    #[inline]
    fn poll(&mut self, mut delivered: impl FnMut(usize)) {
        let completions = match self.nic.poll() {
            Ok(completions) => completions,
            Err(cause) => return self.failures.on_broken_queue(&mut self.lanes, cause),
        };
        for completion in completions {
            if let Some((index, lane)) =
                self.failures
                    .sort(&mut self.lanes, completion, Purpose::Piece)
            {
                lane.retired = RequestId(completion.wr_id).position();
                delivered(index);
            }
        }
    }
}

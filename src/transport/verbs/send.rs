//! The send half's queue pairs.

use braid_verbs::sys::ibv_sge;

use super::immediate;
use super::lane::{Purpose, RequestId};
use super::lanes::{QueuePairs, Write, refused};
use crate::clock::{self, Nanos};
use crate::limits::MAX_MEMBERS;
use crate::transport::{Credit, Destination, Message, SendLanes};

/// Two requests for the piece, and two left for a probe and a note.
const ROOM_FOR_A_PIECE: u32 = 4;

#[derive(Default)]
pub struct Sending;

pub type SendQueues = QueuePairs<Sending>;

impl SendLanes for SendQueues {
    #[inline(always)]
    fn credit(&self, number: u32, into: &mut Credit) -> bool {
        self.resources.control.read_credit(number, into)
    }

    #[inline(always)]
    fn post(&mut self, index: usize, message: &Message, offset: u32, length: u32) -> bool {
        let Destination::Posted {
            credit,
            buffer,
            address,
            keys,
        } = &message.destination
        else {
            unreachable!("nothing leaves before its credit on verbs");
        };
        let Some(lane) = &mut self.lanes[index] else {
            return false;
        };
        let control = &self.resources.control;
        if lane.immediates == lane.granted {
            match control.read_grant(index, lane.epoch) {
                Some(granted) if granted.wrapping_sub(lane.granted) as i32 > 0 => {
                    lane.granted = granted
                }
                _ => return false,
            }
        }
        if !lane.has_room(ROOM_FOR_A_PIECE) {
            return false;
        }

        let immediate = immediate::encode(*credit, *buffer, message.pieces);
        let addr = message.source.address() + u64::from(offset);
        let payload = Write {
            source: ibv_sge {
                addr,
                length,
                lkey: message.keys[lane.member % MAX_MEMBERS],
            },
            target: (
                address.wrapping_add(offset.into()),
                keys[lane.peer_member % MAX_MEMBERS],
            ),
            immediate: Some(immediate),
            signalled: true,
            readable: if message.source.is_on_gpu() {
                0
            } else {
                length
            },
        };
        let posted = if length <= lane.apart_above {
            self.chain.post(lane, Purpose::Piece, None, payload)
        } else {
            // Switches keep a write with an immediate on one route, so the payload goes without.
            let record = control.store_length(index, lane.immediates, length);
            let announcement = Write {
                immediate: Some(immediate | immediate::APART),
                ..Write::of_control(lane, record, true)
            };
            let payload = Write {
                immediate: None,
                signalled: false,
                ..payload
            };
            self.chain
                .post(lane, Purpose::Piece, Some(payload), announcement)
        };
        lane.immediates = lane.immediates.wrapping_add(1);
        if let Err(cause) = posted {
            refused(lane, index, cause, &mut self.failures);
        }
        true
    }

    #[inline(always)]
    fn poll(&mut self, mut delivered: impl FnMut(usize, Nanos)) {
        let mut now = None;
        self.poll_for(Purpose::Piece, |index, lane, completion, _| {
            lane.retired = RequestId(completion.wr_id).position();
            delivered(index, *now.get_or_insert_with(clock::now));
        });
    }
}

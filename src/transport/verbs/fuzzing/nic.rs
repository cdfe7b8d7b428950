//! Queue pairs whose packets the script holds, over the real control memory and immediates.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::rc::Rc;

use zerocopy::little_endian::{U32, U64};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

use super::{DEPTH, LANES, Memory};
use crate::clock::{self, Nanos};
use crate::error::{Result, error};
use crate::fuzzing::connection::{RECEIVER, SENDER, Wire};
use crate::fuzzing::{copy_of, near_edge};
use crate::memory::Span;
use crate::transport::verbs::control::Transfer;
use crate::transport::verbs::{SendQueues, immediate};
use crate::transport::{
    Credit, Destination, Glance, Inbox, LaneFailure, LaneId, Lanes, Message, Note, Pulse,
    ReceiveLanes, SendLanes, Target, Whole,
};

const WRITE: u32 = 0;
const WRITE_WITH_IMMEDIATE: u32 = 1;
const ACKNOWLEDGEMENT: u32 = 2;

const CONTROL_KEY: u32 = u32::MAX;
const APART_ABOVE: u32 = 8192;

/// Its payload follows. An address in control memory is an offset.
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Packet {
    kind: U32,
    immediate: U32,
    key: U32,
    /// What the completion says.
    length: U32,
    address: U64,
}

impl Packet {
    fn write(key: u32, address: u64, immediate: Option<u32>, payload: &[u8]) -> Vec<u8> {
        let packet = Self {
            kind: immediate.map_or(WRITE, |_| WRITE_WITH_IMMEDIATE).into(),
            immediate: immediate.unwrap_or(0).into(),
            key: key.into(),
            length: (payload.len() as u32).into(),
            address: address.into(),
        };
        [packet.as_bytes(), payload].concat()
    }
}

/// What a NIC keeps of a queue pair.
#[derive(Default)]
struct End {
    /// `None` unless it is installed.
    memory: Option<Rc<Memory>>,
    epoch: u32,
    outgoing: VecDeque<Vec<u8>>,
    /// For each request, whether it ends a piece.
    unacknowledged: VecDeque<bool>,
    acknowledged: u64,
    /// Completions: a sender's count, and a receiver's immediates with their lengths.
    delivered: usize,
    received: VecDeque<(u32, u32)>,
    immediates: u32,
    granted: u32,
}

impl End {
    fn post(&mut self, packet: Vec<u8>, ends_piece: bool) {
        self.outgoing.push_back(packet);
        self.unacknowledged.push_back(ends_piece);
    }

    fn post_control(&mut self, memory: &Memory, transfer: Transfer, immediate: Option<u32>) {
        let bytes = memory.bytes_of(transfer);
        let packet = Packet::write(CONTROL_KEY, transfer.to.into(), immediate, &bytes);
        self.post(packet, immediate.is_some());
    }
}

pub struct Lane(Rc<RefCell<End>>);

impl Drop for Lane {
    fn drop(&mut self) {
        self.0.borrow_mut().memory = None;
    }
}

pub struct Cable([Rc<RefCell<End>>; 2]);

impl Wire for Cable {
    type Sending = QueuePairs;
    type Receiving = QueuePairs;

    fn halves(lanes: usize) -> (QueuePairs, QueuePairs) {
        let half = |()| QueuePairs {
            memory: Rc::new(Memory::new()),
            lanes: (0..lanes).map(|_| None).collect(),
            notes_sent: 0,
            notes_seen: [0; LANES + 1],
        };
        [(); 2].map(half).into()
    }

    fn connect() -> (Self, [Lane; 2]) {
        let ends: [Rc<RefCell<End>>; 2] = Default::default();
        (Self(ends.clone()), ends.map(Lane))
    }

    fn take(&mut self, from: usize, into: &mut VecDeque<Vec<u8>>) {
        into.append(&mut self.0[from].borrow_mut().outgoing);
    }

    fn give(
        &mut self,
        to: usize,
        record: &mut Vec<u8>,
        _: usize,
        memory: &dyn Fn(u32) -> Option<Span>,
    ) {
        let (record, end) = (std::mem::take(record), &mut *self.0[to].borrow_mut());
        let (packet, payload) = Packet::read_from_prefix(&record).unwrap();
        let Some(own) = &end.memory else { return };
        if packet.kind == ACKNOWLEDGEMENT {
            end.delivered += usize::from(end.unacknowledged.pop_front() == Some(true));
            end.acknowledged += 1;
            return;
        }
        let region = match packet.key.get() {
            CONTROL_KEY => Some((own.control.span(), 0)),
            _ if to == SENDER => None,
            key => memory(key).map(|span| (span, span.address())),
        };
        let target = region.and_then(|(span, start)| {
            let offset = packet.address.get().checked_sub(start)?;
            span.part(offset.try_into().ok()?, payload.len() as u32)
        });
        // A NIC writes only within a region.
        target.map(|target| target.deliver(payload));
        if packet.kind == WRITE_WITH_IMMEDIATE && to == RECEIVER {
            (end.received).push_back((packet.immediate.get(), packet.length.get()));
        }
        let mut answer = Packet::new_zeroed();
        answer.kind = ACKNOWLEDGEMENT.into();
        end.outgoing.push_back(answer.as_bytes().into());
    }

    /// A credit for the sender, and a piece for the receiver.
    fn forge(to: usize, [kind, buffer, pieces, rest @ ..]: [u8; 13]) -> Vec<u8> {
        let [credit, size, address, tag, key]: [u64; 5] =
            std::array::from_fn(|nth| near_edge(rest[2 * nth], rest[2 * nth + 1]));
        if to == RECEIVER {
            let mut packet = Packet::new_zeroed();
            let bits = immediate::encode(credit as u32, buffer % 8, pieces.max(1));
            packet.kind = WRITE_WITH_IMMEDIATE.into();
            packet.immediate = (bits | u32::from(kind / 4) << 26).into();
            packet.length = (size as u32).into();
            return packet.as_bytes().into();
        }
        let target = Target {
            address,
            size: size as u32,
            tag: tag as i32,
            keys: [key as u32; 4],
        };
        let (liar, count) = (Memory::new(), 1 + usize::from(buffer % 8));
        let transfer = (liar.credits).store(credit as u32, std::iter::repeat_n(target, count));
        let bytes = liar.bytes_of(transfer);
        Packet::write(CONTROL_KEY, transfer.to.into(), None, &bytes)
    }
}

pub struct QueuePairs {
    memory: Rc<Memory>,
    lanes: Vec<Option<Lane>>,
    notes_sent: u64,
    notes_seen: [u64; LANES + 1],
}

impl QueuePairs {
    fn ends(&self) -> impl Iterator<Item = (usize, &RefCell<End>)> {
        let lanes = self.lanes.iter().enumerate();
        lanes.filter_map(|(index, lane)| Some((index, &*lane.as_ref()?.0)))
    }

    fn post_control(&self, lane: usize, transfer: Transfer) -> bool {
        let end = self.lanes[lane].as_ref().map(|lane| lane.0.borrow_mut());
        let end = end.filter(|end| end.unacknowledged.len() < 2 * DEPTH);
        end.map(|mut end| end.post_control(&self.memory, transfer, None))
            .is_some()
    }

    /// The immediate and the length of the piece that is next on a lane.
    fn next_piece(&self, lane: usize, end: &End) -> Option<(u32, u32)> {
        let &(bits, length) = end.received.front()?;
        Some(match bits & immediate::APART {
            0 => (bits, length),
            _ => (bits, self.memory.control.read_length(lane, end.immediates)),
        })
    }

    fn on_piece_taken(&self, lane: usize, end: &mut End) {
        end.received.pop_front();
        end.immediates += 1;
        if end.immediates.is_multiple_of(4) {
            let granted = end.immediates + DEPTH as u32 - 1;
            let grant = self.memory.control.store_grant(lane, end.epoch, granted);
            end.post_control(&self.memory, grant, None);
        }
    }
}

impl Lanes for QueuePairs {
    type Lane = Lane;

    const COPIES: bool = false;
    const PATIENCE: Nanos = SendQueues::PATIENCE;

    fn now(&self) -> Nanos {
        clock::now()
    }

    fn count(&self) -> usize {
        self.lanes.len()
    }

    fn install(&mut self, id: LaneId, lane: Lane) {
        lane.0.replace(End {
            memory: Some(self.memory.clone()),
            epoch: id.epoch,
            granted: DEPTH as u32 - 1,
            ..End::default()
        });
        self.lanes[id.lane] = Some(lane);
    }

    fn remove(&mut self, lane: usize) -> Option<Lane> {
        self.lanes[lane].take()
    }

    fn stop(&mut self, lane: usize) {
        self.lanes[lane] = None;
    }

    fn probe(&mut self, lane: usize, _full: bool) {
        self.post_control(lane, Transfer::EMPTY);
    }

    fn pulse(&mut self, lane: usize) -> Pulse {
        let end = self.lanes[lane].as_ref().map(|lane| lane.0.borrow());
        end.map_or_else(Pulse::default, |end| Pulse {
            heard: end.acknowledged,
            waiting: !end.unacknowledged.is_empty(),
            round_trip: 0,
        })
    }

    fn send_note(&mut self, lane: usize, note: &Note) {
        self.notes_sent += 1;
        self.post_control(lane, self.memory.control.store_note(note, self.notes_sent));
    }

    fn take_notes(&mut self, into: &mut Vec<Note>) {
        self.memory.control.read_notes(&mut self.notes_seen, into);
    }

    fn has_failures(&self) -> bool {
        false
    }

    fn take_failure(&mut self) -> Option<LaneFailure> {
        None
    }

    fn can_glance(&self) -> bool {
        true
    }
}

impl SendLanes for QueuePairs {
    fn credit(&self, number: u32, into: &mut Credit) -> bool {
        self.memory.credits.read(number, into)
    }

    fn lone_credit(
        &self,
        number: u32,
        fits: impl FnOnce(i32, u32) -> bool,
        into: &mut Destination,
    ) -> Glance<()> {
        self.memory.credits.read_lone(number, fits, into)
    }

    fn post(&mut self, lane: usize, message: &Message, offset: u32, length: u32) -> bool {
        let Some(mut end) = self.lanes[lane].as_ref().map(|lane| lane.0.borrow_mut()) else {
            return false;
        };
        let control = &self.memory.control;
        end.granted = (end.granted).max(control.read_grant(lane, end.epoch).unwrap_or(0));
        if end.immediates == end.granted {
            return false;
        }
        let Destination::Posted {
            credit,
            buffer,
            address,
            keys,
        } = message.destination
        else {
            panic!("a message left before its credit on verbs");
        };
        let piece = message.source.part(offset, length);
        let piece = copy_of(piece.expect("a piece lies within its message"));
        let address = address.wrapping_add(offset.into());
        let bits = immediate::encode(credit, buffer, message.pieces);
        let joined = (length <= APART_ABOVE).then_some(bits);
        let write = Packet::write(keys[0], address, joined, &piece);
        end.post(write, joined.is_some());
        if joined.is_none() {
            let record = control.store_length(lane, end.immediates, length);
            end.post_control(&self.memory, record, Some(bits | immediate::APART));
        }
        end.immediates += 1;
        true
    }

    fn poll(&mut self, mut delivered: impl FnMut(usize, Nanos)) {
        for (lane, end) in self.ends() {
            let count = std::mem::take(&mut end.borrow_mut().delivered);
            (0..count).for_each(|_| delivered(lane, clock::now()));
        }
    }

    fn glance(&mut self) -> Glance<usize> {
        let mut busy = self.ends().filter(|(_, end)| end.borrow().delivered > 0);
        match (busy.next(), busy.next()) {
            (None, _) => Glance::Nothing,
            (Some((lane, end)), None) if end.borrow().delivered == 1 => {
                end.borrow_mut().delivered = 0;
                Glance::Only(lane)
            }
            _ => Glance::Unsure,
        }
    }
}

impl ReceiveLanes for QueuePairs {
    fn store_credit(&mut self, number: u32, targets: impl ExactSizeIterator<Item = Target>) {
        self.memory.credits.store(number, targets);
    }

    fn post_credit(&mut self, lane: usize, number: u32, _urgent: bool) -> bool {
        self.post_control(lane, self.memory.credits.transfer(number))
    }

    fn poll(&mut self, inbox: &mut impl Inbox) -> Result<()> {
        for (lane, end) in self.ends() {
            let end = &mut *end.borrow_mut();
            while let Some((bits, length)) = self.next_piece(lane, end) {
                self.on_piece_taken(lane, end);
                let arrived = |(credit, buffer)| inbox.arrived_whole(lane, credit, buffer, length);
                if bits & immediate::RESERVED != 0 {
                    return Err(error!(Remote, "the peer sent something that is no piece"));
                } else if !immediate::of_whole(bits).is_some_and(arrived) {
                    inbox.arrived(lane, immediate::decode(bits, length))?;
                }
            }
        }
        Ok(())
    }

    fn glance(&mut self, whole: &Whole) -> Glance<(usize, u32)> {
        let mut busy = (self.ends()).filter(|(_, end)| !end.borrow().received.is_empty());
        let (Some((lane, end)), other) = (busy.next(), busy.next()) else {
            return Glance::Nothing;
        };
        let end = &mut *end.borrow_mut();
        let is_alone = other.is_none() && end.received.len() == 1;
        let wanted = immediate::encode(whole.credit.into(), 0, 1);
        match self.next_piece(lane, end).filter(|_| is_alone) {
            Some((bits, length)) if bits & !immediate::APART == wanted && length < whole.below => {
                self.on_piece_taken(lane, end);
                Glance::Only((lane, length))
            }
            _ => Glance::Unsure,
        }
    }
}

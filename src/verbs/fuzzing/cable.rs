//! Carries the writes of the real lanes as packets that a script holds.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::rc::{Rc, Weak};

use zerocopy::little_endian::{U32, U64};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

use super::memory::{DEPTH, bytes_of, control, records_of};
use crate::harness::connection::{RECEIVER, SENDER, Wire};
use crate::harness::{copy_of, near_edge};
use crate::memory::Span;
use crate::proto::{LaneId, Lanes, Target};
use crate::verbs::control::Record;
use crate::verbs::immediate;
use crate::verbs::lane::Role;
use crate::verbs::model::{CONTROL_KEY, Context, ModelLanes, ModelNic, Work};
use crate::verbs::nic::Shape;

const WRITE: u32 = 0;
const WRITE_WITH_IMMEDIATE: u32 = 1;
const ACKNOWLEDGEMENT: u32 = 2;

const APART_ABOVE: u32 = 8192;

/// Its payload follows.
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
    fn write((address, key): (u64, u32), immediate: Option<u32>, payload: &[u8]) -> Vec<u8> {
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

/// It lasts until its lane has stopped.
struct End {
    context: Rc<Context>,
    outgoing: VecDeque<Vec<u8>>,
    /// Each request's id, if it is signalled.
    unacknowledged: VecDeque<Option<u64>>,
}

impl End {
    fn post(&mut self, work: Work) {
        let source = match work.source {
            (offset, CONTROL_KEY) => self.context.nic.control_span(offset, work.length),
            // SAFETY: a lane names only a part of a send's span.
            (address, _) => Some(unsafe { Span::new(address, work.length) }),
        };
        let bytes = copy_of(source.expect("a record lies within control memory"));
        (self.outgoing).push_back(Packet::write(work.target, work.immediate, &bytes));
        self.unacknowledged.push_back(work.signal);
    }
}

pub struct Cable([Weak<RefCell<End>>; 2]);

impl Wire for Cable {
    type Sending = ModelLanes;
    type Receiving = ModelLanes;
    type Devices = [Rc<ModelNic>; 2];

    const IS_STREAM: bool = false;

    fn halves(lanes: usize) -> (Self::Devices, ModelLanes, ModelLanes) {
        let nics = [(); 2].map(|()| {
            ModelNic::new(Shape {
                lanes,
                depth: DEPTH,
            })
        });
        let [sending, receiving] = nics.each_ref().map(ModelNic::lanes);
        (nics, sending, receiving)
    }

    fn connect(nics: &Self::Devices, id: LaneId) -> (Self, [<ModelLanes as Lanes>::Lane; 2]) {
        let [near, far] =
            [(SENDER, Role::Sender), (RECEIVER, Role::Receiver)].map(|(side, role)| {
                let context = Context::new(&nics[side]);
                let end = Rc::new(RefCell::new(End {
                    context: context.clone(),
                    outgoing: VecDeque::new(),
                    unacknowledged: VecDeque::new(),
                }));
                let weak = Rc::downgrade(&end);
                (
                    weak,
                    context.lane(id, role, APART_ABOVE, move |work| {
                        end.borrow_mut().post(work)
                    }),
                )
            });
        (Self([near.0, far.0]), [near.1, far.1])
    }

    fn take(&mut self, from: usize, into: &mut VecDeque<Vec<u8>>) {
        if let Some(end) = self.0[from].upgrade() {
            into.append(&mut end.borrow_mut().outgoing);
        }
    }

    fn give(
        &mut self,
        to: usize,
        record: &mut Vec<u8>,
        _: usize,
        memory: &dyn Fn(u32) -> Option<Span>,
    ) {
        let record = std::mem::take(record);
        let (packet, payload) = Packet::read_from_prefix(&record).unwrap();
        let Some(end) = self.0[to].upgrade() else {
            return;
        };
        let end = &mut *end.borrow_mut();
        if packet.kind == ACKNOWLEDGEMENT {
            if let Some(Some(id)) = end.unacknowledged.pop_front() {
                end.context.on_acknowledged(id);
            }
            return;
        }
        let (address, length) = (packet.address.get(), payload.len() as u32);
        let target = match packet.key.get() {
            CONTROL_KEY => end.context.nic.control_span(address, length),
            _ if to == SENDER => None,
            key => memory(key).and_then(|region| {
                region.part(
                    address.checked_sub(region.address())?.try_into().ok()?,
                    length,
                )
            }),
        };
        // A NIC writes only within a region.
        target.map(|target| target.deliver(payload));
        if packet.kind == WRITE_WITH_IMMEDIATE {
            (end.context).on_immediate(packet.immediate.get(), packet.length.get());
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
            let bits = immediate::encode(credit as u32, buffer % 8, pieces.into());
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
        let (liar, count) = (control(), 1 + usize::from(buffer % 8));
        liar.store_credit(credit as u32, std::iter::repeat_n(target, count));
        let write = |record: Record| {
            let bytes = bytes_of(&liar, record);
            Packet::write((record.to.into(), CONTROL_KEY), None, &bytes)
        };
        records_of(&liar, credit as u32).flat_map(write).collect()
    }
}

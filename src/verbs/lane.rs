//! A lane: one queue pair, and the count of what is in its queues.

use std::io;
use std::ptr::null_mut;

use braid_verbs::sys::*;

use super::control::Record;
use super::nic::QueuePair;
use crate::clock::Nanos;
use crate::proto::LaneId;

/// Of credits that share a completion, and of receives that share a doorbell.
const LARGEST_BATCH: u32 = 64;

/// What a request was for. It is read from the request's id, because most fields of a failed
/// completion are undefined.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u8)]
pub(super) enum Purpose {
    Piece,
    Receive,
    Control,
    Probe,
}

/// Bits 0-7 are the purpose, 8-15 the lane, 16-31 the epoch, and 32-63 how many requests the send
/// queue had taken with this one, all of which its completion retires.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct RequestId(pub u64);

impl RequestId {
    #[inline]
    pub fn is_for(self, purpose: Purpose) -> bool {
        self.0 as u8 == purpose as u8
    }

    #[inline]
    pub fn lane(self) -> usize {
        usize::from((self.0 >> 8) as u8)
    }

    #[inline]
    pub fn position(self) -> u32 {
        (self.0 >> 32) as u32
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Role {
    Sender,
    Receiver,
}

impl Role {
    /// The sizes of the send and the receive queue. A piece may take two requests.
    pub(super) fn queues(self, depth: u32) -> [u32; 2] {
        match self {
            Self::Sender => [2 * depth, 1],
            Self::Receiver => [depth, depth],
        }
    }
}

/// What was settled when the two queue pairs were connected.
#[derive(Clone, Copy)]
pub(super) struct Terms {
    pub depth: u32,
    /// Its member of each end's device.
    pub member: usize,
    pub peer_member: usize,
    pub inline_limit: u32,
    /// A write longer than this goes apart from its immediate.
    pub apart_above: u32,
    /// The address of our control memory with its local key, and of the peer's with its remote key.
    pub control: (u64, u32),
    pub peer_control: (u64, u32),
}

#[derive(Clone, Copy)]
pub(super) struct Write {
    pub source: ibv_sge,
    pub target: u64,
    pub key: u32,
    /// The processor copies what goes inline, and must not read a GPU's memory.
    pub may_inline: bool,
    pub immediate: Option<u32>,
    pub purpose: Purpose,
    pub is_signalled: bool,
}

/// Work requests are large and mostly zero, so they are made once and only their few fields change.
#[derive(Default)]
struct WorkRequest {
    work: ibv_send_wr,
    source: ibv_sge,
}

// SAFETY: its pointers are set before each post, and lead only to what is being posted.
unsafe impl Send for WorkRequest {}
// SAFETY: nothing is read through a shared reference.
unsafe impl Sync for WorkRequest {}

pub struct Lane<Q> {
    pub(super) queue_pair: Q,
    pub(super) terms: Terms,
    pub(super) epoch: u32,
    /// The lane and epoch bits of its requests' ids.
    id_bits: u32,
    requests: [WorkRequest; 2],
    /// Send requests that may be outstanding; 0 once it has failed.
    capacity: u32,
    pub(super) posted: u32,
    pub(super) retired: u32,
    /// One less than its batch.
    pub(super) batch_mask: u32,
    /// Immediates that it has sent or had, and for how many the receiver has posted receives.
    pub(super) immediates: u32,
    pub(super) granted: u32,
    /// What `posted` was after its last grant.
    pub(super) granted_at: u32,
    /// That of the last piece that went apart from its immediate.
    pub(super) apart_length: u32,
    pub(super) probed_at: Option<Nanos>,
    pub(super) round_trip: Nanos,
}

impl<Q: QueuePair> Lane<Q> {
    /// A receiver's can then take pieces.
    pub(super) fn new(queue_pair: Q, id: LaneId, role: Role, terms: Terms) -> io::Result<Self> {
        let mut lane = Self {
            queue_pair,
            terms,
            epoch: id.epoch,
            id_bits: (id.lane as u32) << 8 | id.epoch << 16,
            requests: Default::default(),
            capacity: role.queues(terms.depth)[0],
            posted: 0,
            retired: 0,
            batch_mask: (terms.depth / 2).min(LARGEST_BATCH) - 1,
            immediates: 0,
            granted: 0,
            granted_at: 0,
            apart_length: 0,
            probed_at: None,
            round_trip: 0,
        };
        match role {
            Role::Sender => lane.granted = terms.depth - 1,
            Role::Receiver => lane.replenish()?,
        }
        Ok(lane)
    }

    /// Posts receives in place of those that immediates have used.
    pub(super) fn replenish(&mut self) -> io::Result<()> {
        let granted = self.immediates.wrapping_add(self.terms.depth - 1);
        let missing = granted.wrapping_sub(std::mem::replace(&mut self.granted, granted));
        let id = self.id_for(Purpose::Receive);
        self.queue_pair.post_receives(id.into(), missing as usize)
    }

    pub(super) fn has_grant_in_flight(&self) -> bool {
        self.posted.wrapping_sub(self.granted_at) < self.posted.wrapping_sub(self.retired)
    }

    /// The free slots of its send queue; 0 if the lane is not working.
    #[inline]
    pub(super) fn room(&self) -> u32 {
        (self.capacity).saturating_sub(self.posted.wrapping_sub(self.retired))
    }

    #[inline]
    pub(super) fn control_write(&self, record: Record, purpose: Purpose) -> Write {
        let ((own, lkey), (peers, key)) = (self.terms.control, self.terms.peer_control);
        let (addr, length) = (own + u64::from(record.from), record.length);
        Write {
            source: ibv_sge { addr, length, lkey },
            target: peers.wrapping_add(record.to.into()),
            key,
            may_inline: true,
            immediate: None,
            purpose,
            is_signalled: true,
        }
    }

    /// Posts one or two writes with one doorbell. There is room for them.
    #[inline]
    pub(super) fn post<const N: usize>(&mut self, writes: [Write; N]) -> io::Result<()> {
        let (mut chain, before) = (null_mut(), self.posted);
        self.posted = before.wrapping_add(N as u32);
        for (nth, (request, write)) in self.requests.iter_mut().zip(&writes).enumerate().rev() {
            let (work, length) = (&mut request.work, write.source.length);
            let position = before.wrapping_add(nth as u32 + 1);
            work.wr_id = u64::from(position) << 32 | u64::from(self.id_bits | write.purpose as u32);
            work.opcode = IBV_WR_RDMA_WRITE;
            if let Some(immediate) = write.immediate {
                (work.opcode, work.imm_data) = (IBV_WR_RDMA_WRITE_WITH_IMM, immediate.to_be());
            }
            let is_inline = write.may_inline && (1..=self.terms.inline_limit).contains(&length);
            work.send_flags = if write.is_signalled {
                IBV_SEND_SIGNALED
            } else {
                0
            } | if is_inline { IBV_SEND_INLINE } else { 0 };
            // To some NICs an entry of length 0 means 2 GiB.
            work.num_sge = (length > 0).into();
            (work.remote_addr, work.rkey, work.next) = (write.target, write.key, chain);
            request.source = write.source;
            work.sg_list = &raw mut request.source;
            chain = &raw mut request.work;
        }
        // SAFETY: the list ends in null. A write names control memory or a span, which is valid
        // until its piece is delivered or the lane has stopped.
        unsafe { self.queue_pair.post_send(chain) }
    }

    /// The low half of the ids of its requests for this.
    #[inline]
    pub(super) fn id_for(&self, purpose: Purpose) -> u32 {
        self.id_bits | purpose as u32
    }

    pub(super) fn is_working(&self) -> bool {
        self.capacity > 0
    }

    pub(super) fn stop_working(&mut self) {
        self.capacity = 0;
    }

    /// It stops working, and no completion is taken for its own any more.
    pub(super) fn go_deaf(&mut self) {
        // No request has this purpose.
        (self.capacity, self.id_bits) = (0, self.id_bits | 0xff);
    }

    /// A completion may outlive the queue pair that it came from.
    #[inline]
    pub(super) fn owns(&self, id: RequestId) -> bool {
        id.0 as u32 & !0xff == self.id_bits
    }
}

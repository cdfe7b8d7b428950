//! A lane: one queue pair, and the count of what is in its queues.

use std::io;
use std::sync::Arc;

use braid_verbs::EmptyReceives;
use braid_verbs::sys::*;

use super::control::{Control, CreditRing, Transfer};
use super::end::{End, INLINE_BYTES, LaneAddress, Service, Wanted};
use super::resources::Resources;
use crate::clock::Nanos;
use crate::device::{LinkLayer, Port};
use crate::error::{Doing, Result};
use crate::limits::MAX_MEMBERS;
use crate::settings::Settings;
use crate::transport::LaneId;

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

/// A member's place among a buffer's keys. As an enum it needs no range check on each post.
#[derive(Clone, Copy)]
pub(super) enum KeyIndex {
    First,
    Second,
    Third,
    Fourth,
}

impl KeyIndex {
    const ALL: [Self; MAX_MEMBERS] = [Self::First, Self::Second, Self::Third, Self::Fourth];

    fn of(member: usize) -> Self {
        Self::ALL[member % MAX_MEMBERS]
    }
}

#[derive(Clone, Copy)]
pub(super) struct Write {
    pub source: ibv_sge,
    pub target: u64,
    pub key: u32,
    pub inline_limit: u32,
}

/// Work requests are large and mostly zero, so they are made once and only their few fields change.
pub(super) struct Request {
    pub work: ibv_send_wr,
    pub source: ibv_sge,
}

impl Request {
    pub fn write() -> Self {
        let mut work = ibv_send_wr::default();
        (work.opcode, work.num_sge) = (IBV_WR_RDMA_WRITE, 1);
        let source = ibv_sge::default();
        Self { work, source }
    }

    #[inline(always)]
    pub fn aim(&mut self, write: Write, flags: u32) {
        let is_inline = write.source.length.wrapping_sub(1) < write.inline_limit;
        self.work.send_flags = flags | if is_inline { IBV_SEND_INLINE } else { 0 };
        (self.work.remote_addr, self.work.rkey) = (write.target, write.key);
        self.source = write.source;
    }

    #[inline(always)]
    fn link(&mut self) -> *mut ibv_send_wr {
        self.work.sg_list = &raw mut self.source;
        &raw mut self.work
    }
}

// SAFETY: its pointers are set before each post, and lead only to what is being posted.
unsafe impl Send for Request {}
// SAFETY: nothing is read through a shared reference.
unsafe impl Sync for Request {}

pub struct Lane {
    pub(super) end: End,

    pub(super) epoch: u32,
    /// The lane and epoch bits of its requests' ids.
    id_bits: u32,
    pub(super) member: KeyIndex,
    pub(super) peer_member: KeyIndex,
    /// For host memory, and for a GPU's.
    pub(super) inline_limits: [u32; 2],
    /// A write longer than this goes apart from its immediate.
    pub(super) apart_above: u32,
    /// The address of our control memory with its local key, and of the peer's with its remote key.
    pub(super) control: (u64, u32),
    pub(super) peer_control: (u64, u32),

    /// Send requests that may be outstanding; 0 once it has failed.
    capacity: u32,
    /// One less than its batch.
    pub(super) batch_mask: u32,
    pub(super) retired: u32,
    /// The request that this half posts most often. Its id counts all requests, also the others.
    pub(super) usual: Request,
    /// A sender's write that goes ahead of the usual request.
    pub(super) payload: Request,
    /// Until the usual request's id is this, more can be posted without a look at the queue or the grant.
    checked_until: u64,
    /// The low half of the id of the completions that this half mostly waits for.
    awaited: u32,
    pub(super) receives: Option<EmptyReceives>,

    /// Requests that carried no immediate, so that a sender need not count those that did.
    pub(super) plain: u32,
    /// Immediates that a receiver has had, and how many it has posted receives for.
    pub(super) immediates: u32,
    pub(super) granted: u32,
    pub(super) probed_at: Option<Nanos>,
    pub(super) round_trip: Nanos,
}

impl Lane {
    /// A sender's, to be joined to the receiver's answer.
    pub fn for_sender(
        resources: &Arc<Resources>,
        id: LaneId,
        member: usize,
        service: Service,
    ) -> Result<Self> {
        let depth = resources.shape.depth as u32;
        let mut lane = Self::new(resources, id, member, service, [2 * depth, 1])?;
        lane.prefill(Purpose::Piece, Purpose::Piece, IBV_WR_RDMA_WRITE_WITH_IMM);
        Ok(lane)
    }

    /// A receiver's, which can take pieces as soon as it is joined to the offer.
    pub fn for_receiver(
        resources: &Arc<Resources>,
        id: LaneId,
        member: usize,
        settings: &Settings,
        offer: &LaneAddress,
    ) -> Result<Self> {
        let depth = resources.shape.depth as u32;
        let mut lane = Self::new(
            resources,
            id,
            member,
            Service::of_receiver(settings, offer),
            [depth, depth],
        )?;
        lane.prefill(Purpose::Control, Purpose::Receive, IBV_WR_RDMA_WRITE);
        let length = CreditRing::transfer_of(0, 1).length;
        (lane.usual.source.length, lane.usual.source.lkey) = (length, lane.control.1);
        if length <= lane.inline_limits[0] {
            lane.usual.work.send_flags = IBV_SEND_INLINE;
        }
        let receives = lane
            .receives
            .insert(EmptyReceives::new(lane.awaited.into()));
        lane.end
            .queue_pair
            .post_receives(receives, lane.granted as usize)
            .doing("post receives")?;
        Ok(lane)
    }

    fn new(
        resources: &Arc<Resources>,
        id: LaneId,
        member: usize,
        service: Service,
        [sends, receives]: [u32; 2],
    ) -> Result<Self> {
        let wanted = Wanted {
            sends,
            receives,
            access: IBV_ACCESS_REMOTE_WRITE,
        };
        let end = End::new(resources, member, None, wanted, service)?;
        let own = end.member();
        let (settings, depth) = (&own.port.settings, resources.shape.depth as u32);
        let adaptive_routing = settings
            .adaptive_routing
            .unwrap_or(own.port.link_layer == LinkLayer::InfiniBand);
        let inline_limit = end.queue_pair.granted().max_inline_data.min(INLINE_BYTES);
        own.on_lane_made();
        Ok(Self {
            epoch: id.epoch,
            id_bits: (id.lane as u32) << 8 | id.epoch << 16,
            member: KeyIndex::of(member),
            peer_member: KeyIndex::First,
            inline_limits: [if settings.inline { inline_limit } else { 0 }, 0],
            apart_above: if adaptive_routing {
                settings.adaptive_routing_threshold
            } else {
                u32::MAX
            },
            control: (resources.control.span().address(), own.control.local_key()),
            peer_control: (0, 0),
            capacity: sends,
            batch_mask: (depth / 2).min(LARGEST_BATCH) - 1,
            usual: Request::write(),
            payload: Request::write(),
            checked_until: 0,
            awaited: 0,
            receives: None,
            retired: 0,
            plain: 0,
            immediates: 0,
            granted: depth - 1,
            probed_at: None,
            round_trip: 0,
            end,
        })
    }

    fn prefill(&mut self, usual: Purpose, awaited: Purpose, opcode: u32) {
        let work = &mut self.usual.work;
        work.wr_id = u64::from(self.id_bits | usual as u32);
        work.opcode = opcode;
        self.awaited = self.id_bits | awaited as u32;
        self.allow(0);
    }

    pub fn address(&self) -> LaneAddress {
        self.end.address
    }

    pub fn port(&self) -> &Port {
        &self.end.member().port
    }

    /// If it times out, it can be tried again.
    pub fn join(&mut self, peer: &LaneAddress) -> io::Result<()> {
        self.peer_member = KeyIndex::of(peer.member.into());
        self.peer_control = (peer.control_address.get(), peer.control_key.get());
        self.usual.work.rkey = self.peer_control.1;
        self.end.join(peer)
    }

    #[inline(always)]
    pub(super) fn posted(&self) -> u32 {
        RequestId(self.usual.work.wr_id).position()
    }

    /// The free slots of its send queue; 0 if the lane is not working.
    #[inline(always)]
    pub(super) fn room(&self) -> u32 {
        self.capacity
            .saturating_sub(self.posted().wrapping_sub(self.retired))
    }

    /// So many more usual requests can be posted.
    #[inline(always)]
    pub(super) fn allow(&mut self, requests: u32) {
        self.checked_until = self
            .usual
            .work
            .wr_id
            .wrapping_add(u64::from(requests) << 32);
    }

    #[inline(always)]
    pub(super) fn may_post(&self) -> bool {
        self.usual.work.wr_id != self.checked_until
    }

    /// Counts a request that is not the usual one, and returns its id.
    #[inline(always)]
    fn next_id(&mut self, purpose: Purpose) -> u64 {
        self.plain = self.plain.wrapping_add(1);
        self.usual.work.wr_id = self.usual.work.wr_id.wrapping_add(1 << 32);
        self.usual.work.wr_id & !0xff | purpose as u64
    }

    #[inline(always)]
    fn link_usual(&mut self) -> *mut ibv_send_wr {
        self.usual.work.wr_id = self.usual.work.wr_id.wrapping_add(1 << 32);
        self.usual.link()
    }

    /// The memory that it names stays registered until it completes or the lane is gone.
    #[inline(always)]
    pub(super) fn post_usual(&mut self) -> io::Result<()> {
        let request = self.link_usual();
        // SAFETY: it is a list of one, and its memory is as said above.
        unsafe { self.end.queue_pair.post_send(request) }
    }

    /// As `post_usual`. The two count as one of those allowed.
    #[inline(always)]
    pub(super) fn post_payload_and_usual(&mut self) -> io::Result<()> {
        self.payload.work.wr_id = self.next_id(Purpose::Control);
        self.checked_until = self.checked_until.wrapping_add(1 << 32);
        self.payload.work.next = self.link_usual();
        // SAFETY: it is a list of two, and their memory is as said above.
        unsafe { self.end.queue_pair.post_send(self.payload.link()) }
    }

    #[inline(always)]
    pub(super) fn control_write(&self, Transfer { from, to, length }: Transfer) -> Write {
        let ((own, lkey), (peers, key)) = (self.control, self.peer_control);
        let addr = own + u64::from(from);
        Write {
            source: ibv_sge { addr, length, lkey },
            target: peers.wrapping_add(to.into()),
            key,
            inline_limit: self.inline_limits[0],
        }
    }

    /// There is room.
    #[inline(always)]
    pub(super) fn post_control(
        &mut self,
        request: &mut Request,
        purpose: Purpose,
        transfer: Transfer,
        signalled: bool,
    ) -> io::Result<()> {
        let signal = if signalled { IBV_SEND_SIGNALED } else { 0 };
        request.aim(self.control_write(transfer), signal);
        // To some NICs an entry of length 0 means 2 GiB.
        request.work.num_sge = (transfer.length > 0).into();
        request.work.wr_id = self.next_id(purpose);
        self.allow(0);
        // SAFETY: it is a list of one, and control memory outlives the lane.
        unsafe { self.end.queue_pair.post_send(request.link()) }
    }

    pub(super) fn is_working(&self) -> bool {
        self.capacity > 0
    }

    pub(super) fn leave_work(&mut self) {
        self.capacity = 0;
        self.allow(0);
    }

    pub(super) fn control_memory(&self) -> &Control {
        &self.end.resources.control
    }

    /// Whether it is a piece of this lane's: sent by a sender, or received.
    #[inline(always)]
    pub(super) fn awaits(&self, id: RequestId) -> bool {
        id.0 as u32 == self.awaited
    }

    /// A completion may outlive the queue pair that it came from.
    #[inline]
    pub(super) fn owns(&self, id: RequestId) -> bool {
        id.0 as u32 & !0xff == self.id_bits
    }
}

impl Drop for Lane {
    fn drop(&mut self) {
        self.end.member().on_lane_dropped();
    }
}

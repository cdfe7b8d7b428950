//! A lane: one queue pair, and the count of what is in its queues.

use std::io;
use std::sync::Arc;

use braid_verbs::sys::IBV_ACCESS_REMOTE_WRITE;

use super::control::Control;
use super::end::{End, INLINE_BYTES, LaneAddress, Service, Wanted};
use super::resources::Resources;
use crate::clock::Nanos;
use crate::device::{LinkLayer, Port};
use crate::error::{Doing, Result};
use crate::limits::MAX_MEMBERS;
use crate::settings::Settings;
use crate::transport::LaneId;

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

pub struct Lane {
    pub(super) end: End,

    pub(super) epoch: u32,
    /// The lane and epoch bits of its requests' ids.
    id_bits: u32,
    pub(super) member: usize,
    pub(super) peer_member: usize,
    pub(super) inline_limit: u32,
    /// A write longer than this goes apart from its immediate.
    pub(super) apart_above: u32,
    /// The address of our control memory with its local key, and of the peer's with its remote key.
    pub(super) control: (u64, u32),
    pub(super) peer_control: (u64, u32),

    /// Send requests that may be outstanding; 0 once it has failed.
    capacity: u32,
    /// One less than how many credits share a completion, and how many receives a doorbell.
    pub(super) batch_mask: u32,
    pub(super) posted: u32,
    pub(super) retired: u32,

    /// Immediates sent or received, and how many the receiver has posted receives for.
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
        Self::new(resources, id, member, service, [2 * depth, 1])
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
        let lane = Self::new(
            resources,
            id,
            member,
            Service::of_receiver(settings, offer),
            [depth, depth],
        )?;
        let receives = lane.request_id(Purpose::Receive).0;
        lane.end
            .queue_pair
            .post_empty_receives(receives, lane.granted as usize)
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
            member,
            peer_member: 0,
            inline_limit: if settings.inline { inline_limit } else { 0 },
            apart_above: if adaptive_routing {
                settings.adaptive_routing_threshold
            } else {
                u32::MAX
            },
            control: (resources.control.span().address(), own.control.local_key()),
            peer_control: (0, 0),
            capacity: sends,
            batch_mask: (depth / 4).min(32) - 1,
            posted: 0,
            retired: 0,
            immediates: 0,
            granted: depth - 1,
            probed_at: None,
            round_trip: 0,
            end,
        })
    }

    pub fn address(&self) -> LaneAddress {
        self.end.address
    }

    pub fn port(&self) -> &Port {
        &self.end.member().port
    }

    /// If it times out, it can be tried again.
    pub fn join(&mut self, peer: &LaneAddress) -> io::Result<()> {
        self.peer_member = usize::from(peer.member) % MAX_MEMBERS;
        self.peer_control = (peer.control_address.get(), peer.control_key.get());
        self.end.join(peer)
    }

    /// Whether the lane is working and its send queue has this many free slots.
    #[inline]
    pub(super) fn has_room(&self, slots: u32) -> bool {
        self.posted.wrapping_sub(self.retired) + slots <= self.capacity
    }

    pub(super) fn is_working(&self) -> bool {
        self.capacity > 0
    }

    pub(super) fn leave_work(&mut self) {
        self.capacity = 0;
    }

    pub(super) fn control_memory(&self) -> &Control {
        &self.end.resources.control
    }

    #[inline]
    pub(super) fn made(&self, id: RequestId, purpose: Purpose) -> bool {
        id.0 as u32 == self.id_bits | purpose as u32
    }

    #[inline]
    pub(super) fn request_id(&self, purpose: Purpose) -> RequestId {
        RequestId(u64::from(self.posted) << 32 | u64::from(self.id_bits) | purpose as u64)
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

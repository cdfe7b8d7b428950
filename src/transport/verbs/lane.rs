//! One queue pair: building it, and keeping count of its queues.

use std::io;
use std::net::Ipv6Addr;
use std::sync::Arc;

use braid_verbs::QueuePair;
use braid_verbs::sys::*;
use zerocopy::little_endian::{U16, U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use super::control::Control;
use super::resources::Resources;
use crate::clock::Nanos;
use crate::device::{LinkLayer, PortAddress};
use crate::error::{Doing, Result, error};
use crate::limits::MAX_MEMBERS;
use crate::random;
use crate::settings::Settings;
use crate::transport::LaneId;

/// Holds a credit for one buffer, and keeps a request within two cache lines.
const INLINE_BYTES: u32 = 64;

/// What one end of a lane tells the other.
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct LaneAddress {
    control_address: U64,
    control_key: U32,
    queue_pair: U32,
    first_packet: U32,
    flow_label: U32,
    gid: [u8; 16],
    lid: U16,
    mtu: u8,
    needs_global_route: u8,
    member: u8,
    traffic_class: u8,
    service_level: u8,
    reserved: u8,
}

impl std::fmt::Display for LaneAddress {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let (gid, mtu) = (Ipv6Addr::from(self.gid), mtu_bytes(self.mtu.into()));
        write!(
            f,
            "GID {gid}, LID {}, MTU {mtu}, traffic class {}",
            self.lid, self.traffic_class
        )
    }
}

fn mtu_bytes(code: u32) -> u32 {
    128 << code.min(IBV_MTU_4096)
}

/// The settings that reach every queue pair.
#[derive(Clone, Copy, Debug)]
pub struct LaneSettings {
    partition_index: u16,
    ack_timeout: u8,
    retry_count: u8,
    traffic_class: u8,
    credit_traffic_class: Option<u8>,
    service_level: u8,
    adaptive_routing: Option<bool>,
    adaptive_routing_threshold: u32,
}

impl LaneSettings {
    pub fn new(settings: &Settings) -> Self {
        Self {
            partition_index: settings.partition_index,
            ack_timeout: settings.ack_timeout,
            retry_count: settings.retry_count,
            traffic_class: settings.traffic_class.unwrap_or(0),
            credit_traffic_class: settings.credit_traffic_class,
            service_level: settings.service_level.unwrap_or(0),
            adaptive_routing: settings.adaptive_routing,
            adaptive_routing_threshold: settings.adaptive_routing_threshold,
        }
    }
}

/// What a request was for. It is read from the request's id, because most fields of a failed
/// completion are undefined.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u8)]
pub(super) enum Purpose {
    Piece,
    Receive,
    Control,
    Probe,
    Marker,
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

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum State {
    Working,
    Failed,
    Draining { markers: u8 },
    Drained,
}

pub struct Lane {
    // First, so that it is destroyed before what it uses.
    pub(super) queue_pair: QueuePair,
    pub(super) state: State,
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

    /// Send requests that may be outstanding; one more slot is kept for the marker.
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

    address: LaneAddress,
    port: PortAddress,
    settings: LaneSettings,
    resources: Arc<Resources>,
}

impl Lane {
    /// A sender's queue pair, to be joined to the receiver's answer.
    pub fn offer(
        resources: &Arc<Resources>,
        id: LaneId,
        member: usize,
        settings: LaneSettings,
    ) -> Result<Self> {
        let depth = resources.shape.depth as u32;
        Self::new(resources, id, member, settings, [2 * depth, 1])
    }

    /// A receiver's queue pair, joined to the sender's offer and ready for pieces.
    pub fn answer(
        resources: &Arc<Resources>,
        id: LaneId,
        member: usize,
        mut settings: LaneSettings,
        offer: &LaneAddress,
    ) -> Result<Self> {
        settings.traffic_class = settings.credit_traffic_class.unwrap_or(offer.traffic_class);
        settings.service_level = offer.service_level & 0xf;
        let depth = resources.shape.depth as u32;
        let mut lane = Self::new(resources, id, member, settings, [depth, depth])?;
        lane.address.flow_label = offer.flow_label;
        let receives = lane.request_id(Purpose::Receive).0;
        lane.queue_pair
            .post_empty_receives(receives, lane.granted as usize)
            .doing("post receives")?;
        lane.join(offer)?;
        Ok(lane)
    }

    fn new(
        resources: &Arc<Resources>,
        id: LaneId,
        member: usize,
        settings: LaneSettings,
        [sends, receives]: [u32; 2],
    ) -> Result<Self> {
        let own = resources.members.get(member);
        let own = own.ok_or_else(|| {
            error!(
                Remote,
                "the peer asks for member {member}, which is not there"
            )
        })?;
        let port = own.port.address()?;
        let create = |max_inline_data| {
            let capacities = ibv_qp_cap {
                max_send_wr: sends,
                max_recv_wr: receives,
                max_send_sge: 1,
                max_recv_sge: 1,
                max_inline_data,
            };
            QueuePair::new(&own.port.domain, &own.completions, capacities)
        };
        // No query says how much a device can inline.
        let queue_pair = create(INLINE_BYTES)
            .or_else(|_| create(INLINE_BYTES * 3 / 4))
            .or_else(|_| create(0))
            .doing(format_args!("create a queue pair on {}", own.port))?;
        let initial = ibv_qp_attr {
            qp_state: IBV_QPS_INIT,
            pkey_index: settings.partition_index,
            port_num: own.port.number,
            qp_access_flags: IBV_ACCESS_REMOTE_WRITE,
            ..Default::default()
        };
        queue_pair
            .modify(
                initial,
                IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS,
            )
            .doing(format_args!(
                "initialise a queue pair on {} with P_Key index {}",
                own.port, settings.partition_index
            ))?;

        let entropy = u64::from_le_bytes(random::bytes()?);
        let roce = own.port.link_layer == LinkLayer::Roce;
        let address = LaneAddress {
            control_address: resources.control.span().address().into(),
            control_key: own.control.remote_key().into(),
            queue_pair: queue_pair.number().into(),
            // Random, so that a late packet for an earlier owner of this number is out of sequence.
            first_packet: (entropy as u32 & 0xff_ffff).into(),
            // RoCE v2 derives the UDP source port, and so the path, from it.
            flow_label: if roce {
                ((entropy >> 32) as u32 % 0xf_ffff + 1).into()
            } else {
                U32::ZERO
            },
            gid: port.gid.gid,
            lid: port.lid.into(),
            mtu: port.mtu as u8,
            needs_global_route: port.needs_global_route.into(),
            member: member as u8,
            traffic_class: settings.traffic_class,
            service_level: settings.service_level,
            reserved: 0,
        };
        let adaptive_routing = settings.adaptive_routing.unwrap_or(!roce);
        Ok(Self {
            state: State::Working,
            epoch: id.epoch,
            id_bits: (id.lane as u32) << 8 | id.epoch << 16,
            member,
            peer_member: 0,
            inline_limit: queue_pair.granted().max_inline_data.min(INLINE_BYTES),
            apart_above: if adaptive_routing {
                settings.adaptive_routing_threshold
            } else {
                u32::MAX
            },
            control: (resources.control.span().address(), own.control.local_key()),
            peer_control: (0, 0),
            capacity: sends - 1,
            batch_mask: (resources.shape.depth as u32 / 4).min(32) - 1,
            posted: 0,
            retired: 0,

            immediates: 0,
            granted: resources.shape.depth as u32 - 1,
            probed_at: None,
            round_trip: 0,
            queue_pair,
            address,
            port,
            settings,
            resources: resources.clone(),
        })
    }

    pub fn address(&self) -> LaneAddress {
        self.address
    }

    /// The two ends' MTUs in bytes, if they differ.
    pub fn mtu_mismatch(&self, peer: &LaneAddress) -> Option<[u32; 2]> {
        (self.address.mtu != peer.mtu)
            .then(|| [self.address.mtu, peer.mtu].map(|code| mtu_bytes(code.into())))
    }

    pub fn join(&mut self, peer: &LaneAddress) -> Result<()> {
        if usize::from(peer.member) >= MAX_MEMBERS {
            return Err(error!(
                Remote,
                "the peer names member {} of its device", peer.member
            ));
        }
        self.peer_member = peer.member.into();
        self.peer_control = (peer.control_address.get(), peer.control_key.get());
        let port = &self.resources.members[self.member].port;
        self.transition(peer, port.number)
            .doing(format_args!("connect a queue pair on {port} to {peer}"))
    }

    fn transition(&self, peer: &LaneAddress, port_num: u8) -> io::Result<()> {
        let other_subnet = self.address.gid[..8] != peer.gid[..8];
        let is_global =
            self.port.needs_global_route || peer.needs_global_route != 0 || other_subnet;
        let grh = ibv_global_route {
            dgid: ibv_gid { raw: peer.gid },
            flow_label: self.address.flow_label.get() & 0xf_ffff,
            sgid_index: self.port.gid.index,
            hop_limit: 255,
            traffic_class: self.settings.traffic_class,
        };
        let ready_to_receive = ibv_qp_attr {
            qp_state: IBV_QPS_RTR,
            path_mtu: self.port.mtu.min(peer.mtu.into()),
            dest_qp_num: peer.queue_pair.get(),
            rq_psn: peer.first_packet.get(),
            max_dest_rd_atomic: 1,
            min_rnr_timer: 12,
            ah_attr: ibv_ah_attr {
                grh: if is_global { grh } else { Default::default() },
                dlid: peer.lid.get(),
                sl: self.settings.service_level,
                is_global: is_global.into(),
                port_num,
                ..Default::default()
            },
            ..Default::default()
        };
        let path = IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN;
        let responder = IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER;
        self.queue_pair
            .modify(ready_to_receive, IBV_QP_STATE | path | responder)?;

        let ready_to_send = ibv_qp_attr {
            qp_state: IBV_QPS_RTS,
            timeout: self.settings.ack_timeout,
            retry_cnt: self.settings.retry_count,
            rnr_retry: 7,
            sq_psn: self.address.first_packet.get(),
            max_rd_atomic: 1,
            ..Default::default()
        };
        let retries = IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY;
        self.queue_pair.modify(
            ready_to_send,
            IBV_QP_STATE | retries | IBV_QP_SQ_PSN | IBV_QP_MAX_QP_RD_ATOMIC,
        )
    }

    /// Whether the lane is working and its send queue has this many free slots.
    #[inline]
    pub(super) fn has_room(&self, slots: u32) -> bool {
        self.posted.wrapping_sub(self.retired) + slots <= self.capacity
    }

    pub(super) fn leave_work(&mut self, state: State) {
        (self.state, self.capacity) = (state, 0);
    }

    pub(super) fn control_memory(&self) -> &Control {
        &self.resources.control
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

//! One end of a pair of queue pairs: making it, describing it to the other, and joining the two.

use std::io;
use std::net::Ipv6Addr;
use std::sync::Arc;

use braid_verbs::sys::*;
use braid_verbs::{CompletionQueue, QueuePair};
use zerocopy::little_endian::{U16, U32, U64};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes, KnownLayout};

use super::resources::{Member, Resources};
use crate::builders::Destroy;
use crate::device::{LinkLayer, Port, PortAddress, Vendor, routable_lid};
use crate::error::{Doing, Result, error};
use crate::limits::NARROW_PACKET;
use crate::locks::lock;
use crate::random;
use crate::settings::Settings;

/// Holds a credit for one buffer, and keeps a request within two cache lines.
pub const INLINE_BYTES: u32 = 64;

/// How many of a half's last queue pairs a new one differs from, where the number decides the path.
const PAST_NUMBERS: usize = 8;

const PSNS: u32 = 1 << 24;
const FLOW_LABELS: u32 = 1 << 20;

/// What one end tells the other.
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct LaneAddress {
    pub(super) control_address: U64,
    pub(super) control_key: U32,
    queue_pair: U32,
    psn: U32,
    flow_label: U32,
    gid: [u8; 16],
    lid: U16,
    /// Its port's, and the most that it will use.
    mtu: u8,
    path_mtu: u8,
    needs_global_route: u8,
    member: u8,
    traffic_class: u8,
    service_level: u8,
    /// Whether `ece` holds the vendor, options and mask of enhanced connection establishment.
    has_ece: u8,
    ece: [U32; 3],
}

impl LaneAddress {
    pub fn mtu_bytes(&self) -> u32 {
        128 << u32::from(self.mtu).min(IBV_MTU_4096)
    }

    pub fn member(&self) -> usize {
        self.member.into()
    }

    pub fn flow_label(&self) -> u32 {
        self.flow_label.get()
    }

    fn ece(&self) -> Option<ibv_ece> {
        let [vendor_id, options, comp_mask] = self.ece.map(U32::get);
        (self.has_ece != 0).then_some(ibv_ece {
            vendor_id,
            options,
            comp_mask,
        })
    }

    fn set_ece(&mut self, options: Option<ibv_ece>) {
        let ibv_ece {
            vendor_id,
            options: bits,
            comp_mask,
        } = options.unwrap_or_default();
        (self.has_ece, self.ece) = (
            options.is_some().into(),
            [vendor_id, bits, comp_mask].map(U32::new),
        );
    }
}

impl std::fmt::Display for LaneAddress {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let (gid, mtu) = (Ipv6Addr::from(self.gid), self.mtu_bytes());
        write!(f, "GID {gid}")?;
        if self.lid.get() != 0 {
            write!(f, ", LID {}", self.lid)?;
        }
        // Only this tells a connection's lanes apart in a switch.
        if self.needs_global_route != 0 {
            write!(f, ", flow label {:#07x}", self.flow_label())?;
        }
        write!(f, ", MTU {mtu}, traffic class {}", self.traffic_class)
    }
}

/// What the sender decides for both ends.
#[derive(Clone, Copy, Debug, Default)]
pub struct Service {
    traffic_class: u8,
    level: u8,
    /// `None` for a fresh one.
    flow_label: Option<u32>,
    is_narrow: bool,
}

impl Service {
    /// `class` is the communicator's, which the settings override.
    pub fn of_sender(settings: &Settings, class: Option<u8>) -> Self {
        Self {
            traffic_class: settings.traffic_class.or(class).unwrap_or(0),
            level: settings
                .service_level
                .or(class.filter(|&class| class < 16))
                .unwrap_or(0),
            flow_label: None,
            is_narrow: false,
        }
    }

    /// Takes the path of an earlier queue pair.
    pub fn with_flow_label(self, label: Option<u32>) -> Self {
        Self {
            flow_label: label.map(|label| label % FLOW_LABELS),
            ..self
        }
    }

    /// With packets that get through where full-sized ones do not.
    pub fn narrow_if(self, is_narrow: bool) -> Self {
        Self { is_narrow, ..self }
    }

    pub fn of_receiver(settings: &Settings, offer: &LaneAddress) -> Self {
        Self {
            traffic_class: settings.credit_traffic_class.unwrap_or(offer.traffic_class),
            level: offer.service_level % 16,
            flow_label: Some(offer.flow_label.get() % FLOW_LABELS),
            is_narrow: false,
        }
    }
}

pub struct End {
    pub queue_pair: QueuePair,
    pub address: LaneAddress,
    pub resources: Arc<Resources>,
    /// The local one of its control memory.
    pub(super) control_key: u32,
    place: PortAddress,
}

impl Destroy for End {
    fn destroy(self) -> Result<()> {
        let port = self.member().port.clone();
        (self.queue_pair.destroy()).doing(format_args!("destroy a queue pair on {port}"))
    }
}

/// A queue pair's sizes, and what the other end may do.
pub struct Wanted {
    pub sends: u32,
    pub receives: u32,
    pub access: u32,
}

impl End {
    /// It reports to `completions`, or else to its member's queue.
    pub fn new(
        resources: &Arc<Resources>,
        member: usize,
        completions: Option<&Arc<CompletionQueue>>,
        wanted: Wanted,
        service: Service,
    ) -> Result<Self> {
        let own = resources.members.get(member).ok_or_else(|| {
            error!(
                Remote,
                "the peer asks for member {member}, which is not there"
            )
        })?;
        let port = &own.port;
        if let Some(why) = own.why_barred() {
            return Err(error!(System, "{why}"));
        }
        let (settings, place) = (&port.settings, port.address()?);
        let equipment = own.equip(&resources.control)?;
        let create = |max_inline_data| {
            let capacities = ibv_qp_cap {
                max_send_wr: wanted.sends,
                max_recv_wr: wanted.receives,
                max_send_sge: 1,
                max_recv_sge: 1,
                max_inline_data,
            };
            QueuePair::new(
                &port.domain,
                completions.unwrap_or(&equipment.completions),
                capacities,
            )
        };
        // No query says how much a device can inline.
        let sizes = [INLINE_BYTES, 48].into_iter().filter(|_| settings.inline);
        let make = || {
            let inlining = sizes.clone().map(create).find(io::Result::is_ok);
            inlining.unwrap_or_else(|| create(0))
        };
        let queue_pair =
            with_new_number(own, make).doing(format_args!("create a queue pair on {port}"))?;
        let initial = ibv_qp_attr {
            qp_state: IBV_QPS_INIT,
            pkey_index: settings.partition_index,
            port_num: port.number,
            qp_access_flags: wanted.access,
            ..Default::default()
        };
        queue_pair
            .modify(
                initial,
                IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS,
            )
            .doing(format_args!(
                "initialise a queue pair on {port} with P_Key index {}",
                settings.partition_index
            ))?;

        let [packet, label]: [u32; 2] = zerocopy::transmute!(random::bytes::<8>()?);
        // RoCE v2 derives the UDP source port, and so the path, from the label. 0 means none.
        let fresh_label = if port.link_layer == LinkLayer::Roce {
            label % (FLOW_LABELS - 1) + 1
        } else {
            0
        };
        let mut address = LaneAddress {
            control_address: resources.control.address().into(),
            control_key: equipment.control.remote_key().into(),
            queue_pair: queue_pair.number().into(),
            // Random, so that a late packet for an earlier owner of this number is out of sequence.
            psn: (packet % PSNS).into(),
            flow_label: service.flow_label.unwrap_or(fresh_label).into(),
            gid: place.gid.gid,
            lid: place.lid.into(),
            mtu: place.mtu as u8,
            path_mtu: match service.is_narrow {
                true => place.mtu.min((NARROW_PACKET / 128).ilog2()) as u8,
                false => place.mtu as u8,
            },
            needs_global_route: place.needs_global_route.into(),
            member: member as u8,
            traffic_class: service.traffic_class,
            service_level: service.level,
            ..LaneAddress::new_zeroed()
        };
        address.set_ece(
            settings
                .negotiate_options
                .then(|| queue_pair.ece())
                .flatten(),
        );
        Ok(Self {
            queue_pair,
            address,
            resources: resources.clone(),
            control_key: equipment.control.local_key(),
            place,
        })
    }

    pub(super) fn member(&self) -> &Member {
        &self.resources.members[usize::from(self.address.member)]
    }

    /// If it times out, it can be tried again. Afterwards `address` has the options that were agreed.
    pub fn join(&mut self, peer: &LaneAddress) -> io::Result<()> {
        let port = &self.member().port;
        let offered = peer.ece().filter(|_| self.address.ece().is_some());
        let negotiated = offered.is_some_and(|options| self.queue_pair.set_ece(options).is_ok());
        let ready_to_receive = ibv_qp_attr {
            qp_state: IBV_QPS_RTR,
            path_mtu: self.address.path_mtu.min(peer.path_mtu).into(),
            dest_qp_num: peer.queue_pair.get(),
            rq_psn: peer.psn.get() % PSNS,
            max_dest_rd_atomic: 1,
            min_rnr_timer: 12,
            ah_attr: self.route(port, peer),
            ..Default::default()
        };
        let path = IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN;
        let responder = IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER;
        let modify = || (self.queue_pair).modify(ready_to_receive, IBV_QP_STATE | path | responder);
        port.neighbours.resolve(peer.gid, modify)?;

        let ready_to_send = ibv_qp_attr {
            qp_state: IBV_QPS_RTS,
            timeout: port.settings.ack_timeout,
            retry_cnt: port.settings.retry_count,
            rnr_retry: 7,
            sq_psn: self.address.psn.get(),
            max_rd_atomic: 1,
            ..Default::default()
        };
        let retries = IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY;
        self.queue_pair.modify(
            ready_to_send,
            IBV_QP_STATE | retries | IBV_QP_SQ_PSN | IBV_QP_MAX_QP_RD_ATOMIC,
        )?;
        self.address
            .set_ece(negotiated.then(|| self.queue_pair.ece()).flatten());
        Ok(())
    }

    /// The flow label that decides its path. `None` where the driver ignores it.
    pub fn flow_label(&self) -> Option<u32> {
        let is_ignored = self.member().port.vendor == Vendor::Broadcom;
        (!is_ignored).then(|| self.address.flow_label())
    }

    /// The UDP source port on RoCE v2, once it is joined. It may wait for firmware.
    pub fn udp_port(&self) -> Option<u16> {
        // Broadcom's newer drivers report the port in the label's place, and older ones 0.
        let reported = || u16::try_from(self.queue_pair.flow_label().ok()?).ok();
        let port = self.flow_label().map(udp_port).or_else(reported);
        port.filter(|&port| port != 0 && self.member().port.is_roce_v2())
    }

    fn route(&self, port: &Port, peer: &LaneAddress) -> ibv_ah_attr {
        // On InfiniBand the last two bytes of the prefix name the subnet.
        let crosses_router =
            port.link_layer == LinkLayer::InfiniBand && self.address.gid[6..8] != peer.gid[6..8];
        let is_global =
            crosses_router || self.place.needs_global_route || peer.needs_global_route != 0;
        let grh = ibv_global_route {
            dgid: ibv_gid { raw: peer.gid },
            flow_label: self.address.flow_label.get(),
            sgid_index: self.place.gid.index,
            hop_limit: 255,
            traffic_class: self.address.traffic_class,
        };
        let routable = Some(routable_lid(&peer.gid)).filter(|&lid| crosses_router && lid != 0);
        ibv_ah_attr {
            grh: if is_global { grh } else { Default::default() },
            dlid: routable.unwrap_or(peer.lid.get()),
            sl: self.address.service_level,
            is_global: is_global.into(),
            port_num: port.number,
            ..Default::default()
        }
    }
}

/// Where the driver ignores flow labels, the number may be all that tells a replacement from the lane
/// that failed, and firmware gives a free number out again. So those are held until another comes.
fn with_new_number(
    member: &Member,
    make: impl Fn() -> io::Result<QueuePair>,
) -> io::Result<QueuePair> {
    let (mut made, mut held) = (make()?, Vec::new());
    if member.port.vendor != Vendor::Broadcom || !member.port.is_roce_v2() {
        return Ok(made);
    }
    let past = lock(&member.numbers).clone();
    while past.contains(&made.number()) {
        // On a NIC that is full, the old path is better than none.
        let Ok(other) = make() else { break };
        held.push(std::mem::replace(&mut made, other));
    }
    let mut numbers = lock(&member.numbers);
    numbers.push_front(made.number());
    numbers.truncate(PAST_NUMBERS);
    Ok(made)
}

/// The one that Linux derives from a flow label.
fn udp_port(label: u32) -> u16 {
    (label & 0x3fff ^ label >> 14 & 0x3f) as u16 | 0xc000
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_label_folds_into_the_top_quarter_of_the_udp_ports() {
        let ports = [1, 0x3fff, 0x4000, 0xfffff].map(super::udp_port);
        assert_eq!(ports, [0xc001, 0xffff, 0xc001, 0xffc0]);
    }
}

//! Lanes on a real NIC.

use std::io;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use braid_verbs::sys::*;
use braid_verbs::{CompletionQueue, EmptyReceives};

use super::control::ControlMemory;
use super::end::{End, INLINE_BYTES, LaneAddress, Service, Wanted};
use super::lane::{Lane, Role, Terms};
use super::lanes::QueuePairs;
use super::nic::{Nic, QueuePair, Shape};
use super::resources::{Member, Resources};
use crate::builders::{Deferred, Destroy};
use crate::device::{LinkLayer, Port, Vendor};
use crate::error::{Doing, Result};
use crate::proto::LaneId;

pub type VerbsLanes = QueuePairs<Hardware>;
pub type VerbsLane = Box<Lane<LaneEnd>>;

pub struct Hardware {
    /// The first member's, and those of the others.
    queue: Arc<CompletionQueue>,
    other_queues: Box<[Arc<CompletionQueue>]>,
    /// With room for all that the queues can hold, of which little is ever touched.
    completions: Vec<ibv_wc>,
    // Last, so that it is the one to destroy the queues.
    resources: Arc<Resources>,
}

impl VerbsLanes {
    pub fn on(resources: Arc<Resources>) -> Self {
        let (members, queue) = (&resources.members, |member: &Member| {
            member.completions.clone()
        });
        Self::new(Hardware {
            queue: queue(&members[0]),
            other_queues: members[1..].iter().map(queue).collect(),
            completions: Vec::with_capacity(members.len() * resources.shape.completions()),
            resources,
        })
    }
}

impl Hardware {
    fn ports(&self) -> impl Iterator<Item = &Port> {
        self.resources.members.iter().map(|member| &*member.port)
    }
}

/// ionic fails a poll when it gives up flushing a dead queue pair's receives, and the others lose
/// nothing. Elsewhere completions may be gone.
#[cold]
fn poll_again(
    resources: &Resources,
    member: usize,
    into: &mut Vec<ibv_wc>,
    cause: io::Error,
) -> io::Result<()> {
    let member = &resources.members[member];
    match member.port.vendor {
        Vendor::Pensando => member.completions.poll(into),
        _ => Err(cause),
    }
}

impl Nic for Hardware {
    type QueuePair = LaneEnd;

    fn shape(&self) -> Shape {
        self.resources.shape
    }

    fn control(&self) -> &ControlMemory {
        &self.resources.control
    }

    #[inline]
    fn poll(&mut self) -> io::Result<&[ibv_wc]> {
        self.completions.clear();
        let mut poll = |member, queue: &CompletionQueue| {
            let into = &mut self.completions;
            (queue.poll(into)).or_else(|cause| poll_again(&self.resources, member, into, cause))
        };
        poll(0, &self.queue)?;
        for (queue, member) in self.other_queues.iter().zip(1..) {
            poll(member, queue)?;
        }
        Ok(&self.completions)
    }

    fn port_changes(&self) -> u64 {
        self.ports()
            .map(|port| port.changes.load(Ordering::Relaxed))
            .sum()
    }

    fn has_died(&self) -> bool {
        self.ports()
            .all(|port| port.has_died.load(Ordering::Relaxed))
    }

    fn members_to_leave(&self) -> u8 {
        let is_down = |port: &Port| port.is_down.load(Ordering::Relaxed);
        // With nowhere else to go, a lane had better wait for its port.
        if self
            .ports()
            .all(|port| is_down(port) || !port.settings.failover)
        {
            return 0;
        }
        let bits = self.ports().enumerate();
        bits.map(|(member, port)| u8::from(is_down(port)) << member)
            .sum()
    }
}

/// An end whose member counts it, because flushes must cover every member that has had a lane.
struct Counted(End);

impl Destroy for Counted {
    fn destroy(self) -> Result<()> {
        let (resources, member) = (self.0.resources.clone(), self.0.address.member());
        let outcome = self.0.destroy();
        resources.members[member].on_lane_dropped();
        outcome
    }
}

/// A lane's queue pair. Making and joining it wait for firmware.
pub struct LaneEnd {
    end: Deferred<Counted>,
    role: Role,
    receives: Option<EmptyReceives>,
}

impl LaneEnd {
    pub fn new(
        resources: &Arc<Resources>,
        role: Role,
        member: usize,
        service: Service,
    ) -> Result<Self> {
        let [sends, receives] = role.queues(resources.shape.depth as u32);
        let wanted = Wanted {
            sends,
            receives,
            access: IBV_ACCESS_REMOTE_WRITE,
        };
        let end = End::new(resources, member, None, wanted, service)?;
        end.member().on_lane_made();
        Ok(Self {
            end: Deferred::new(Counted(end)),
            role,
            receives: None,
        })
    }

    pub fn address(&self) -> LaneAddress {
        self.end.0.address
    }

    /// Where the flow label does not tell it.
    pub fn odd_udp_port(&self) -> Option<u16> {
        let end = &self.end.0;
        end.flow_label().map_or_else(|| end.udp_port(), |_| None)
    }

    pub fn port(&self) -> &Port {
        &self.end.0.member().port
    }

    /// On RoCE it also resolves the peer's address. If it times out, it can be tried again.
    pub fn join(&mut self, peer: &LaneAddress) -> io::Result<()> {
        self.end.0.join(peer)
    }

    /// It has been joined to `peer`.
    pub fn into_lane(self, id: LaneId, peer: &LaneAddress) -> Result<VerbsLane> {
        let end = &self.end.0;
        let Member { port, control, .. } = end.member();
        let settings = &port.settings;
        let adaptive_routing =
            (settings.adaptive_routing).unwrap_or(port.link_layer == LinkLayer::InfiniBand);
        let terms = Terms {
            depth: end.resources.shape.depth as u32,
            member: end.address.member(),
            peer_member: peer.member(),
            inline_limit: match settings.inline {
                true => end.queue_pair.granted().max_inline_data.min(INLINE_BYTES),
                false => 0,
            },
            apart_above: match adaptive_routing {
                true => settings.adaptive_routing_threshold,
                false => u32::MAX,
            },
            control: (end.resources.control.address(), control.local_key()),
            peer_control: (peer.control_address.get(), peer.control_key.get()),
        };
        let role = self.role;
        Lane::new(self, id, role, terms)
            .map(Box::new)
            .doing("post receives")
    }
}

impl QueuePair for LaneEnd {
    #[inline]
    unsafe fn post_send(&mut self, chain: *mut ibv_send_wr) -> io::Result<()> {
        // SAFETY: the caller's promise, and the end holds its control memory.
        unsafe { self.end.0.queue_pair.post_send(chain) }
    }

    fn post_receives(&mut self, id: u64, count: usize) -> io::Result<()> {
        let list = self.receives.get_or_insert_with(|| EmptyReceives::new(id));
        self.end.0.queue_pair.post_receives(list, count)
    }
}

impl Lane<LaneEnd> {
    /// `done` runs on a builder.
    ///
    /// Destroying is the one way to stop a queue pair that providers agree on. In the error state
    /// ionic drops completions and rxe may never flush a marker.
    pub fn stop(self, done: impl FnOnce(Result<()>) + Send + 'static) {
        self.queue_pair.end.destroy_then(done);
    }
}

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
use crate::proto::{LaneId, Members};

pub type VerbsLanes = QueuePairs<Hardware>;
pub type VerbsLane = Box<Lane<LaneEnd>>;

/// With its member.
type Queue = (Arc<CompletionQueue>, usize);

pub struct Hardware {
    /// Those that are polled. There is nearly always one.
    queue: Option<Queue>,
    other_queues: Box<[Queue]>,
    /// With room for all that the queues can hold, of which little is ever touched.
    completions: Vec<ibv_wc>,
    /// One of this end's standbys has had a lane.
    has_borrowed: bool,
    // Last, so that it is the one to destroy the queues.
    resources: Arc<Resources>,
}

impl VerbsLanes {
    pub fn on(resources: Arc<Resources>) -> Self {
        let entries = resources.members.iter().map(|member| member.entries);
        Self::new(Hardware {
            queue: None,
            other_queues: Box::default(),
            completions: Vec::with_capacity(entries.sum()),
            has_borrowed: false,
            resources,
        })
    }

    #[inline]
    pub fn has_borrowed(&self) -> bool {
        self.nic.has_borrowed
    }
}

/// ionic fails a poll when it gives up flushing a dead queue pair's receives, and the others lose
/// nothing. Elsewhere completions may be gone.
#[cold]
fn poll_again(
    resources: &Resources,
    (queue, member): &Queue,
    into: &mut Vec<ibv_wc>,
    cause: io::Error,
) -> io::Result<()> {
    match resources.members[*member].port.vendor {
        Vendor::Pensando => queue.poll(into),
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
        let mut poll = |queue: &Queue| {
            let into = &mut self.completions;
            (queue.0.poll(into)).or_else(|cause| poll_again(&self.resources, queue, into, cause))
        };
        if let Some(queue) = &self.queue {
            poll(queue)?;
        }
        for queue in &self.other_queues {
            poll(queue)?;
        }
        Ok(&self.completions)
    }

    fn set_members_in_use(&mut self, members: Members) {
        let all = self.resources.members.iter().enumerate();
        let queue = |(index, member): (usize, &Member)| {
            let equipment = member.equipment().filter(|_| members >> index & 1 != 0)?;
            Some((equipment.completions.clone(), index))
        };
        let mut queues = Vec::from_iter(all.filter_map(queue));
        let is_standby = |&(_, member): &Queue| self.resources.members[member].is_standby;
        self.has_borrowed |= queues.iter().any(is_standby);
        (self.queue, self.other_queues) = (queues.pop(), queues.into());
    }

    fn port_changes(&self) -> u64 {
        let own = self.resources.members.iter().filter(|it| !it.is_standby);
        own.map(|member| member.port.changes.load(Ordering::Relaxed))
            .sum()
    }

    fn has_died(&self) -> bool {
        let is_lost = |it: &Member| it.port.has_died.load(Ordering::Relaxed) || it.is_barred();
        let members = &self.resources.members;
        members[0].port.settings.fatal_events_fail && members.iter().all(is_lost)
    }

    fn unfit_members(&self) -> Members {
        let members = self.resources.members.iter().enumerate();
        let bits = members.map(|(index, member)| u8::from(member.is_unfit()) << index);
        bits.sum()
    }

    fn why_barred(&self) -> Option<&str> {
        self.resources.members.iter().find_map(Member::why_barred)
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
        let port = &end.member().port;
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
            control: (end.resources.control.address(), end.control_key),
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

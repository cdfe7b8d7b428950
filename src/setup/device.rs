//! A device as set-up uses it: its members, and what it tells and learns of a peer.

use std::net::IpAddr;
use std::sync::Arc;

use arrayvec::ArrayVec;

use super::door::Invitation;
use super::link::Peer;
use super::port_events::PortEvents;
use super::wire::{Introduction, Medium};
use crate::clock::MICROSECOND;
use crate::connection::{Config, RebuildBudget};
use crate::device::{Interface, LinkLayer, Port, Properties, pair_members, same_subnet};
use crate::error::{Result, error};
use crate::memory::{Cache, Memory, Registered, Use};
use crate::schedule::LaneFacts;
use crate::settings::{Policy, Settings, Transport};
use crate::telemetry::{LaneWeights, WeightLog, host_name};
use crate::transport::tcp;
use crate::transport::verbs::Shape;

/// What all devices share.
pub struct Process {
    pub settings: Arc<Settings>,
    pub transport: Transport,
    weight_log: Option<WeightLog>,
    rebuilds: Arc<RebuildBudget>,
}

impl Process {
    pub fn new(settings: Arc<Settings>, transport: Transport) -> Self {
        let logs_weights = settings.policy() == Policy::Cast && settings.cast_enable;
        let directory = settings.cast_log_path.as_deref().filter(|_| logs_weights);
        let weight_log = directory.and_then(|directory| {
            WeightLog::create(directory)
                .inspect_err(|why| why.report())
                .ok()
        });
        Self {
            settings,
            transport,
            weight_log,
            rebuilds: Arc::default(),
        }
    }
}

/// One port or interface.
#[derive(Clone)]
pub struct Member {
    properties: Properties,
    /// Where its streams arrive: on verbs, only set-up sockets.
    pub interface: Interface,
    verbs: Option<(Arc<Port>, Arc<Cache>)>,
}

impl Member {
    /// `index` is its place among the devices.
    pub fn new(index: usize, interface: Interface, port: Option<Arc<Port>>) -> Self {
        let mut properties = port.as_ref().map_or_else(
            || interface.properties(index),
            |port| port.properties.clone(),
        );
        properties.members = vec![index];
        Self {
            properties,
            interface,
            verbs: port.map(|port| (port.clone(), Cache::new(port))),
        }
    }

    pub fn index(&self) -> usize {
        self.properties.members[0]
    }

    pub fn describe(&self) -> String {
        let Interface { name, address, .. } = &self.interface;
        match &self.verbs {
            Some((port, _)) => format!("{port} set up over {name} {}", address.ip()),
            None => format!("{name} {}", address.ip()),
        }
    }

    pub fn medium(&self) -> Medium {
        match self.verbs.as_ref().map(|(port, _)| port.link_layer) {
            None => Medium::Tcp,
            Some(LinkLayer::InfiniBand) => Medium::InfiniBand,
            Some(LinkLayer::Roce) => Medium::Roce,
        }
    }
}

/// For each lane, the sender's and the receiver's member.
pub type Plan = Vec<[usize; 2]>;

pub struct Device {
    pub process: Arc<Process>,
    pub properties: Properties,
    pub members: Vec<Member>,
}

impl Device {
    pub fn new(process: Arc<Process>, members: Vec<Member>) -> Arc<Self> {
        let properties = Properties::fused(
            &members
                .iter()
                .map(|member| &member.properties)
                .collect::<Vec<_>>(),
        );
        Arc::new(Self {
            process,
            properties,
            members,
        })
    }

    /// Empty on TCP.
    pub fn ports(&self) -> Vec<Arc<Port>> {
        self.members
            .iter()
            .filter_map(|member| Some(member.verbs.as_ref()?.0.clone()))
            .collect()
    }

    pub fn watch_ports(&self) -> Result<Vec<Arc<PortEvents>>> {
        self.ports().iter().map(PortEvents::of).collect()
    }

    pub fn interfaces(&self) -> impl Iterator<Item = &Interface> {
        self.members.iter().map(|member| &member.interface)
    }

    /// Where each member's lanes come from.
    pub fn addresses(&self) -> Vec<IpAddr> {
        let address = |member: &Member| {
            member
                .verbs
                .as_ref()
                .map_or(member.interface.address.ip(), |(port, _)| port.ip())
        };
        self.members.iter().map(address).collect()
    }

    pub fn name(&self) -> String {
        format!("{}/{}", host_name(), self.properties.name)
    }

    pub fn medium(&self) -> Medium {
        self.members[0].medium()
    }

    /// This device, unless it is off the peer's subnets and one of `others` is on them.
    pub fn or_nearer(self: Arc<Self>, others: &[Arc<Self>], peer: &[IpAddr]) -> Arc<Self> {
        let bits = self.process.settings.subnet_bits;
        let is_near = |device: &&Arc<Self>| {
            let reaches = |own: &IpAddr| peer.iter().any(|&theirs| same_subnet(*own, theirs, bits));
            device.medium() == Medium::Roce && device.addresses().iter().all(reaches)
        };
        let nearer = others
            .iter()
            .find(is_near)
            .filter(|_| self.medium() == Medium::Roce && !is_near(&&self));
        nearer
            .inspect(|nearer| {
                log::info!(
                    "using {} instead of {}, as it is on the peer's subnet",
                    nearer.properties.name,
                    self.properties.name
                )
            })
            .map_or(self, Arc::clone)
    }

    pub fn wanted_lanes(&self, peer_members: usize) -> usize {
        let Process {
            settings,
            transport,
            ..
        } = &*self.process;
        let capped = *transport == Transport::Tcp && self.interfaces().any(Interface::caps_flows);
        settings.lanes(*transport, self.members.len().max(peer_members), capped)
    }

    /// With the spare ones: as many as it would want if flows were known to be capped.
    pub fn most_lanes(&self, peer_members: usize) -> usize {
        let (settings, transport) = (&self.process.settings, self.process.transport);
        match settings.allows_spare_lanes(transport) {
            true => settings.lanes(transport, self.members.len().max(peer_members), true),
            false => self.wanted_lanes(peer_members),
        }
    }

    /// As much of `wanted` as this device can hold.
    pub fn fit(&self, wanted: Shape) -> Result<Shape> {
        match self.process.transport {
            Transport::Verbs => wanted.fit(&self.ports()),
            Transport::Tcp => Ok(wanted),
        }
    }

    pub fn plan(&self, sender: &Introduction, receiver: &Introduction) -> Plan {
        let pairs = pair_members(
            &sender.addresses(),
            &receiver.addresses(),
            self.process.settings.subnet_bits,
        );
        pairs
            .into_iter()
            .cycle()
            .take(receiver.all_lanes())
            .collect()
    }

    pub fn lane_facts(&self, plan: &Plan) -> LaneFacts {
        let megabits = plan
            .iter()
            .map(|&[own, _]| self.members[own].properties.megabits)
            .collect();
        match self.process.transport {
            Transport::Verbs => {
                let hashes_lanes = self.ports().iter().all(|port| port.is_roce_v2());
                LaneFacts {
                    megabits,
                    piece_cost: MICROSECOND,
                    smallest_piece: 0,
                    hashes_lanes,
                }
            }

            Transport::Tcp => {
                let smallest_piece = self
                    .process
                    .settings
                    .smallest_piece
                    .unwrap_or(0)
                    .max(tcp::SMALLEST_PIECE);
                LaneFacts {
                    megabits,
                    piece_cost: tcp::PIECE_COST,
                    smallest_piece,
                    hashes_lanes: true,
                }
            }
        }
    }

    pub fn introduce(&self, invitation: &Invitation, shape: Shape, failover: bool) -> Introduction {
        let mut introduction = Introduction::new(&self.name(), &self.addresses());
        introduction.medium = self.medium() as u8;
        introduction.failover = failover.into();
        (introduction.lanes, introduction.depth) = (shape.lanes as u8, (shape.depth as u16).into());
        introduction.token = invitation.token;
        introduction
            .doors
            .iter_mut()
            .zip(invitation.addresses())
            .for_each(|(door, address)| *door = address.into());
        introduction
    }

    pub fn peer(&self, introduction: &Introduction, version: u16) -> Peer {
        let doors = introduction
            .doors
            .iter()
            .take(introduction.members.into())
            .zip(self.members.iter().cycle());
        let doors = doors
            .map(|(&door, member)| member.interface.scoped(door.into()))
            .collect();
        Peer {
            version,
            token: introduction.token,
            doors,
        }
    }

    pub fn config(&self, name: String, failover: bool, spare_lanes: u8) -> Config {
        let Process {
            settings,
            transport,
            rebuilds,
            ..
        } = &*self.process;
        Config {
            name,
            failover,
            spare_lanes: spare_lanes.into(),
            outage_timeout: settings.outage_timeout(*transport),
            rebuilds: rebuilds.clone(),
        }
    }

    /// # Safety
    /// As for `Connection::register`.
    #[inline(always)]
    pub unsafe fn register(
        &self,
        address: u64,
        length: u64,
        memory: Memory,
        purpose: Use,
    ) -> Result<Registered> {
        if length > 0
            && (address == 0
                || address
                    .checked_add(length)
                    .is_none_or(|end| end > i64::MAX as u64))
        {
            return Err(error!(
                InvalidArgument,
                "cannot register {length} bytes at {address:#x}"
            ));
        } else if memory.is_on_gpu() && self.process.transport == Transport::Tcp {
            return Err(error!(InvalidArgument, "TCP carries only host memory"));
        }
        let mut leases = ArrayVec::new();
        for (_, cache) in self
            .members
            .iter()
            .filter_map(|member| member.verbs.as_ref())
            .filter(|_| length > 0)
        {
            // SAFETY: the caller's promise.
            leases.push(unsafe { cache.lease(address, length, memory, purpose) }?);
        }
        // SAFETY: the caller's promise.
        Ok(unsafe { Registered::new(address, length, memory.is_on_gpu(), leases) })
    }

    /// `lane_members` has each lane's member of this device.
    pub fn log_weights(&self, connection: u64, lane_members: &[usize], lanes: &[LaneWeights]) {
        if let Some(log) = &self.process.weight_log {
            let members: Vec<_> = self
                .members
                .iter()
                .map(|member| (member.properties.name.as_str(), member.index()))
                .collect();
            log.append(
                connection,
                &members,
                lane_members.iter().copied().zip(lanes),
            );
        }
    }
}

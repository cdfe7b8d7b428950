//! What a device tells and learns of a peer, and what follows from it for their connection.

use std::net::IpAddr;
use std::sync::Arc;

use super::acceptor::AcceptQueue;
use super::socket::Peer;
use super::wire::{Introduction, Medium};
use crate::device::{Interface, LinkLayer, pair_members, same_subnet};
use crate::error::Result;
use crate::proto::Config;
use crate::runtime::{Device, Member, Process};
use crate::schedule::LaneFacts;
use crate::settings::Transport;
use crate::tcp;
use crate::telemetry::Gauge;
use crate::telemetry::live::{Direction, Ends};
use crate::verbs::Shape;

/// For each lane, the sender's and the receiver's member.
pub type Plan = Vec<[usize; 2]>;

impl Member {
    pub fn medium(&self) -> Medium {
        match self.port().map(|port| port.link_layer) {
            None => Medium::Tcp,
            Some(LinkLayer::InfiniBand) => Medium::InfiniBand,
            Some(LinkLayer::Roce) => Medium::Roce,
        }
    }
}

impl Device {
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
                LaneFacts::of_queue_pairs(megabits, hashes_lanes)
            }
            Transport::Tcp => {
                let smallest_piece = self.process.settings.smallest_piece.unwrap_or(0);
                LaneFacts::of_streams(megabits, smallest_piece.max(tcp::SMALLEST_PIECE))
            }
        }
    }

    pub fn introduce(&self, arrivals: &AcceptQueue, shape: Shape, failover: bool) -> Introduction {
        let mut introduction = Introduction::new(&self.name(), &self.addresses());
        introduction.medium = self.medium() as u8;
        introduction.failover = failover.into();
        (introduction.lanes, introduction.depth) = (shape.lanes as u8, (shape.depth as u16).into());
        introduction.token = arrivals.token;
        introduction
            .listeners
            .iter_mut()
            .zip(arrivals.addresses())
            .for_each(|(listener, address)| *listener = address.into());
        introduction
    }

    pub fn peer(&self, introduction: &Introduction) -> Peer {
        let listeners = introduction
            .listeners
            .iter()
            .take(introduction.members.into())
            .zip(self.members.iter().cycle());
        let listeners = listeners
            .map(|(&listener, member)| member.interface.scoped(listener.into()))
            .collect();
        Peer {
            token: introduction.token,
            listeners,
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

    /// `lane_members` has each lane's member of this device. Those after `built` are spare.
    pub fn gauge(
        &self,
        direction: Direction,
        peer: &Introduction,
        lane_members: &[usize],
        built: usize,
    ) -> Option<Gauge> {
        let name = peer.name();
        let (peer, peer_device) = name.split_once('/').unwrap_or((&name, ""));
        let ends = Ends::new(direction, &self.properties.name, peer, peer_device);
        let ports = self.ports();
        let port = |&member: &usize| match ports.get(member) {
            Some(port) => port.properties.name.clone(),
            None => self.members[member].interface.name.clone(),
        };
        let ports = lane_members.iter().map(port).collect();
        Gauge::new(&self.process.settings, ends, ports, built)
    }
}

//! What a device tells and learns of a peer, and what follows from it for their connection.

use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use super::acceptor::AcceptQueue;
use super::dial::Route;
use super::wire::{Introduction, Medium, Size};
use crate::clock;
use crate::device::{Interface, LinkLayer, pair_members, same_subnet};
use crate::error::Result;
use crate::proto::{Config, Flows};
use crate::runtime::{Device, Member};
use crate::schedule::{LaneFacts, Widths};
use crate::settings::Transport;
use crate::tcp;
use crate::telemetry::Gauge;
use crate::telemetry::live::{Direction, Ends};
use crate::verbs::Shape;

/// For each lane, the sender's and the receiver's member.
pub type Plan = Vec<[usize; 2]>;

impl Introduction {
    pub fn reach_at(&mut self, arrivals: &AcceptQueue) {
        self.token = arrivals.token;
        // A set-up socket may have been opened by a device with fewer members.
        let listeners = self.listeners.iter_mut().zip(arrivals.addresses().cycle());
        listeners.for_each(|(listener, address)| *listener = address.into());
    }
}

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

    /// For a connection whose larger end has so many `members`, and that may use `limit` lanes.
    pub fn wanted_lanes(&self, members: usize, limit: usize) -> (Widths, Size) {
        let (settings, transport) = (&self.process.settings, self.process.transport);
        let is_tcp = transport == Transport::Tcp;
        let lanes = |are_capped| settings.lanes(transport, members, are_capped).min(limit);
        let usual = lanes(is_tcp && self.interfaces().any(Interface::caps_flows));
        let widths = match settings.has_lanes_on_demand(transport) {
            true => Widths::on_demand(members, usual, lanes(is_tcp && settings.rehash)),
            false => Widths::fixed(usual),
        };
        let (first, shape) = (widths.least, Shape::of(widths));
        (widths, Size { first, shape })
    }

    /// As much of `wanted` as this device can hold.
    pub fn fit(&self, wanted: Size) -> Result<Size> {
        // Later connections must get a lane too.
        let fair = self.members.len() + self.budget.room(clock::now()) / 2;
        let first = wanted.first.min(fair);
        let lanes = wanted.shape.lanes - (wanted.first - first);
        let shape = Shape {
            lanes,
            ..wanted.shape
        };
        let shape = shape.fit(&self.ports())?;
        let first = first.min(shape.lanes);
        Ok(Size { first, shape })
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

    pub fn introduce(&self, Size { first, shape }: Size, failover: bool) -> Introduction {
        let mut introduction = Introduction::new(&self.name(), &self.addresses());
        introduction.medium = self.medium() as u8;
        introduction.failover = failover.into();
        introduction.depth = (shape.depth as u16).into();
        (introduction.lanes, introduction.spare_lanes) = (first as u8, (shape.lanes - first) as u8);
        introduction
    }

    /// A stream leaves from its member's address, since routing rules go by that. A peer on the
    /// subnet of another interface could not answer there, and is reached from that one.
    pub fn route(&self, member: usize, to: SocketAddr) -> Route {
        let own = &self.members[member % self.members.len()].interface;
        let mut all = std::iter::once(own).chain(&self.process.interfaces);
        let from = all
            .find(|it| it.subnet.contains(&to.ip()))
            .unwrap_or(own)
            .address;
        let is_alike =
            from.is_ipv4() == to.is_ipv4() && from.ip().is_loopback() == to.ip().is_loopback();
        Route {
            from: is_alike.then_some(from),
            to: own.scoped(to),
        }
    }

    /// One to each member of the peer's device.
    pub fn routes_to(&self, peer: &Introduction) -> Vec<Route> {
        let members = 0..peer.members.into();
        members
            .map(|it| self.route(it, peer.listener(it)))
            .collect()
    }

    /// `welcome` has what was agreed.
    pub fn config(
        &self,
        name: String,
        direction: Direction,
        plan: &Plan,
        welcome: &Introduction,
    ) -> Config {
        let (process, own, theirs) = (&self.process, self.addresses(), welcome.addresses());
        let flows = |&[near, far]: &[usize; 2]| {
            process.flows_between(own[near], theirs[far], self.medium() == Medium::Roce)
        };
        let mut pairs = plan.iter().enumerate();
        let period = pairs.position(|(lane, pair)| lane > 0 && *pair == plan[0]);
        Config {
            name,
            failover: welcome.failover != 0,
            first_lanes: welcome.lanes.into(),
            outage_timeout: process.settings.outage_timeout(process.transport),
            rebuilds: process.rebuilds.clone(),
            budget: self.budget.clone(),
            flows: match direction {
                Direction::Send => plan[..period.unwrap_or(plan.len())]
                    .iter()
                    .map(flows)
                    .collect(),
                // It chooses no flows, and a fault is the sender's to look into.
                Direction::Receive => vec![Flows::new(false)],
            },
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

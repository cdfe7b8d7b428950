//! What a device tells and learns of a peer, and what follows from it for their connection.

use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use super::acceptor::AcceptQueue;
use super::dial::Route;
use super::socket::Circuit;
use super::wire::{Introduction, Medium, Size, WireAddress};
use crate::clock;
use crate::device::{Interface, LinkLayer, pair_members, same_subnet};
use crate::error::Result;
use crate::proto::{Config, Flows, Wiring};
use crate::runtime::{Desk, Device, Member, Seat, ports_of};
use crate::schedule::{LaneFacts, Widths};
use crate::settings::Transport;
use crate::tcp;
use crate::telemetry::Gauge;
use crate::telemetry::live::{Direction, Ends};
use crate::verbs::{Resources, Shape};
use crate::why::Link;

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
        self.members()[0].medium()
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
        let usual = lanes(is_tcp && self.members().iter().any(|it| it.interface.caps_flows()));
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
        let fair = self.members().len() + self.budget.room(clock::now()) / 2;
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

    pub fn wiring(&self, sender: &Introduction, receiver: &Introduction) -> Wiring {
        let pairs = pair_members(
            &sender.addresses(),
            &receiver.addresses(),
            self.process.settings.subnet_bits,
        );
        Wiring::new(
            [sender.nics(), receiver.nics()],
            &pairs,
            receiver.all_lanes(),
        )
    }

    /// `None` on TCP.
    pub fn resources(&self, shape: Shape, wiring: &Wiring) -> Result<Option<Arc<Resources>>> {
        let ports = [self.members(), self.standbys()].map(ports_of);
        let create =
            || Resources::with_standbys([&ports[0], &ports[1]], shape, wiring.places.len());
        (self.process.transport == Transport::Verbs)
            .then(create)
            .transpose()
    }

    pub fn lane_facts(&self, wiring: &Wiring) -> LaneFacts {
        let megabits = (wiring.places)
            .iter()
            .map(|&[own, _]| self.nics()[own].properties.megabits)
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
        for standby in self.standbys() {
            introduction.add_standby(&standby.properties.name, standby.address(), standby.index());
        }
        introduction.sign(&Desk::who());
        introduction.medium = self.medium() as u8;
        introduction.failover = failover.into();
        introduction.depth = (shape.depth as u16).into();
        (introduction.lanes, introduction.spare_lanes) = (first as u8, (shape.lanes - first) as u8);
        introduction
    }

    /// A stream leaves from its interface's address, since routing rules go by that. A peer on the
    /// subnet of another interface could not answer there, and is reached from that one.
    pub fn route(&self, interface: usize, to: SocketAddr) -> Route {
        let own = self.interface(interface);
        let mut all = std::iter::once(own).chain(&self.process.interfaces);
        let from = all.find(|it| it.subnet.contains(&to.ip())).unwrap_or(own);
        Route::new(from.address, own.scoped(to))
    }

    /// A standby's lane has to use the interface that it stands for.
    pub fn lane_routes(&self, wiring: &Wiring, welcome: &Introduction) -> Vec<Route> {
        let route = |(place, &[own, theirs]): (usize, &[usize; 2])| {
            let (from, to) = (self.interface(own), welcome.listener(theirs));
            match place < wiring.own_places() {
                true => self.route(own, to),
                false => Route::new(from.address, from.scoped(to)),
            }
        };
        wiring.places.iter().enumerate().map(route).collect()
    }

    fn interface(&self, nth: usize) -> &Interface {
        let mut all = self.interfaces().cycle();
        all.nth(nth).expect("a device has a member")
    }

    /// One to each of the peer's listeners. Machines may all have one private address, as for
    /// containers, so a later one that leads here is left out.
    pub fn routes_to(&self, listeners: impl IntoIterator<Item = WireAddress>) -> Vec<Route> {
        let is_here =
            |to: SocketAddr| (self.process.interfaces.iter()).any(|it| it.address.ip() == to.ip());
        let mut routes: Vec<Route> = Vec::new();
        for (nth, to) in listeners.into_iter().enumerate() {
            let route = self.route(nth, to.into());
            let is_astray = routes
                .first()
                .is_some_and(|first| is_here(route.to) && !is_here(first.to));
            if !is_astray && routes.iter().all(|other| other.to != route.to) {
                routes.push(route);
            }
        }
        routes
    }

    /// `welcome` has what was agreed.
    pub fn config(
        &self,
        name: String,
        peer: &Introduction,
        direction: Direction,
        wiring: &Wiring,
        welcome: &Introduction,
    ) -> Config {
        let (process, own, theirs) = (&self.process, self.addresses(), welcome.addresses());
        let flows = |&[near, far]: &[usize; 2]| {
            process.flows_between(own[near], theirs[far], self.medium() == Medium::Roce)
        };
        let plan = &wiring.places[..wiring.own_places()];
        let mut pairs = plan.iter().enumerate();
        let period = pairs.position(|(lane, pair)| lane > 0 && *pair == plan[0]);
        Config {
            name,
            peer: peer.who().to_string(),
            failover: welcome.failover != 0,
            first_lanes: welcome.lanes.into(),
            outage_timeout: process.settings.outage_timeout(process.transport),
            rebuilds: process.rebuilds.clone(),
            budget: self.budget.clone(),
            alarm: self.alarm.clone(),
            wiring: wiring.clone(),
            why_no_standby: self.why_no_standby(welcome.failover != 0),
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

    pub fn seat(
        &self,
        direction: Direction,
        peer: &Introduction,
        circuit: &Arc<Circuit>,
    ) -> Result<Arc<Seat>> {
        let (own, theirs) = (&self.properties.name, &peer.nics().device);
        let link = Link::new(
            Desk::who(),
            own,
            peer.who(),
            theirs,
            direction == Direction::Send,
        );
        Ok(Desk::of(&self.process.settings)?.seat(link, Arc::<Circuit>::downgrade(circuit)))
    }

    /// `lane_members` has each lane's member of this device. Those after `built` are spare.
    pub fn gauge(
        &self,
        direction: Direction,
        peer: &Introduction,
        lane_members: &[usize],
        built: usize,
    ) -> Option<Gauge> {
        let (peer_rank, peer) = (peer.who().rank, peer.nics());
        let ends = Ends::new(direction, &self.properties.name, &peer.host, &peer.device);
        let port = |&member: &usize| self.nics()[member].properties.name.clone();
        let ports = lane_members.iter().map(port).collect();
        Gauge::new(&self.process.settings, (ends, peer_rank), ports, built)
    }
}

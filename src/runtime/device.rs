//! A device as its connections use it: its members, and their registration caches.

use std::collections::HashMap;
use std::net::IpAddr;
use std::sync::atomic::AtomicUsize;
use std::sync::{Arc, Weak};

use super::desk::Desk;
use super::port_events::PortEvents;
use crate::clock::Stamp;
use crate::device::{Distance, Interface, Port, Properties};
use crate::error::{Error, Result};
use crate::locks::PerProcess;
use crate::machine::host_name;
use crate::memory::Cache;
use crate::proto::{Alarm, Budget, Flows, RebuildBudget};
use crate::settings::{Policy, Settings, Transport};
use crate::shortage::Limits;
use crate::telemetry::{LaneWeights, WeightLog};
use crate::verbs::Reach;

/// What all devices share.
pub struct Process {
    pub settings: Arc<Settings>,
    pub transport: Transport,
    weight_log: Option<WeightLog>,
    /// Those that the settings allow.
    pub interfaces: Vec<Interface>,
    pub limits: Limits,
    pub rebuilds: Arc<RebuildBudget>,
    /// For streams, be they lanes or set-up sockets.
    pub descriptors: Arc<Budget>,
    flows: PerProcess<HashMap<[IpAddr; 2], Weak<Flows>>>,
    /// A rank may hold up its job without ever having a connection.
    _desk: Option<Arc<Desk>>,
}

impl Process {
    pub fn new(settings: Arc<Settings>, transport: Transport, interfaces: Vec<Interface>) -> Self {
        Stamp::calibrate();
        let limits = Limits::read();
        let logs_weights = settings.policy() == Policy::Cast && settings.cast_enable;
        let directory = settings.cast_log_path.as_deref().filter(|_| logs_weights);
        let weight_log = directory.and_then(|directory| {
            WeightLog::create(directory)
                .inspect_err(|why| why.report())
                .ok()
        });
        Self {
            _desk: settings
                .telemetry
                .then(|| Desk::of(&settings).ok())
                .flatten(),
            settings,
            transport,
            weight_log,
            rebuilds: Arc::default(),
            descriptors: Budget::new(limits.streams(), interfaces.len()),
            interfaces,
            limits,
            flows: PerProcess::new(),
        }
    }

    /// It is kept for as long as a connection joins the two.
    pub fn flows_between(&self, own: IpAddr, peer: IpAddr, has_labels: bool) -> Arc<Flows> {
        let mut all = self.flows.lock();
        all.get(&[own, peer])
            .and_then(Weak::upgrade)
            .unwrap_or_else(|| {
                if all.len() == all.capacity() {
                    all.retain(|_, flows| flows.strong_count() > 0);
                }
                let flows = Flows::new(has_labels);
                all.insert([own, peer], Arc::downgrade(&flows));
                flows
            })
    }
}

pub(super) struct Verbs {
    pub port: Arc<Port>,
    pub cache: Arc<Cache>,
    pub reach: Reach,
}

/// One port or interface.
#[derive(Clone)]
pub struct Member {
    pub properties: Properties,
    /// Where its streams arrive: on verbs, only set-up sockets.
    pub interface: Interface,
    pub(super) verbs: Option<Arc<Verbs>>,
    /// Why it only holds a number, and carries nothing.
    pub obstacle: Option<Error>,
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
            verbs: port.map(|port| {
                let (cache, reach) = (Cache::new(port.clone()), Reach::new(port.clone()));
                Arc::new(Verbs { port, cache, reach })
            }),
            obstacle: None,
        }
    }

    /// For a port that net_ib would count.
    pub fn unusable(
        index: usize,
        interface: Interface,
        properties: Properties,
        why: Error,
    ) -> Self {
        Self {
            properties: Properties {
                members: vec![index],
                ..properties
            },
            interface,
            verbs: None,
            obstacle: Some(why),
        }
    }

    /// `None` on TCP.
    pub fn port(&self) -> Option<&Arc<Port>> {
        self.verbs.as_ref().map(|verbs| &verbs.port)
    }

    /// Where its lanes come from.
    pub fn address(&self) -> IpAddr {
        (self.port()).map_or(self.interface.address.ip(), |port| port.ip())
    }

    fn can_stand_in_for(&self, own: &Self) -> bool {
        let [ours, theirs] = [self, own].map(Self::address);
        self.obstacle.is_none()
            && self.index() != own.index()
            && match self.port().zip(own.port()) {
                Some((port, own)) => port.can_stand_in_for(own),
                None => {
                    (ours.is_ipv4(), ours.is_loopback()) == (theirs.is_ipv4(), theirs.is_loopback())
                }
            }
    }

    pub fn index(&self) -> usize {
        self.properties.members[0]
    }

    pub fn describe(&self) -> String {
        let Interface { name, address, .. } = &self.interface;
        match self.port() {
            Some(port) => format!("{port} set up over {name} {}", address.ip()),
            None if self.obstacle.is_some() => format!("{} (unusable)", self.properties.name),
            None => format!("{name} {}", address.ip()),
        }
    }
}

/// Those of `all` that could stand by for a device, nearest first.
pub fn neighbours(
    device: &[Member],
    all: &[Member],
    settings: &Settings,
) -> Vec<(Member, Distance)> {
    let own = Vec::from_iter(device.iter().map(|member| &member.properties));
    let may_stand_by =
        |other: &&Member| settings.standby && device.iter().all(|own| other.can_stand_in_for(own));
    let placed = |other: &Member| (other.clone(), Distance::farthest(&own, &other.properties));
    let mut neighbours = Vec::from_iter(all.iter().filter(may_stand_by).map(placed));
    neighbours.sort_by_key(|(_, distance)| *distance);
    neighbours
}

pub fn ports_of(members: &[Member]) -> Vec<Arc<Port>> {
    members.iter().filter_map(Member::port).cloned().collect()
}

/// As the host knows it, or as one connection has it, with standbys.
#[derive(Clone)]
pub struct Device {
    pub process: Arc<Process>,
    pub properties: Properties,
    /// Its own, then the standbys.
    nics: Vec<Member>,
    own: usize,
    /// Those that could stand by for it, nearest first.
    pub neighbours: Arc<[(Member, Distance)]>,
    /// Counts its connections, which take the neighbours in turn.
    pub turn: Arc<AtomicUsize>,
    pub budget: Arc<Budget>,
    pub alarm: Arc<Alarm>,
}

impl Device {
    /// `all` are the process's members.
    pub fn new(process: Arc<Process>, members: Vec<Member>, all: &[Member]) -> Arc<Self> {
        let own = Vec::from_iter(members.iter().map(|member| &member.properties));
        let ports = members.iter().filter_map(Member::port);
        let queue_pairs = ports.map(|port| port.queue_pairs()).sum();
        let neighbours = neighbours(&members, all, &process.settings);
        Arc::new(Self {
            properties: Properties::fused(&own),
            budget: match process.transport {
                Transport::Verbs => Budget::new(queue_pairs, members.len()),
                Transport::Tcp => process.descriptors.clone(),
            },
            process,
            own: members.len(),
            nics: members,
            neighbours: neighbours.into(),
            turn: Arc::default(),
            alarm: Arc::default(),
        })
    }

    pub fn with_standbys(self: &Arc<Self>, standbys: Vec<&Member>) -> Arc<Self> {
        if standbys.is_empty() {
            return self.clone();
        }
        let mut device = Self::clone(self);
        device.nics.extend(standbys.into_iter().cloned());
        Arc::new(device)
    }

    pub fn members(&self) -> &[Member] {
        &self.nics[..self.own]
    }

    pub fn standbys(&self) -> &[Member] {
        &self.nics[self.own..]
    }

    /// The members, then the standbys.
    pub fn nics(&self) -> &[Member] {
        &self.nics
    }

    pub fn lets_write_to_gpu(&self, standby: &Member) -> bool {
        let mut neighbours = self.neighbours.iter();
        let found = neighbours.find(|(other, _)| other.index() == standby.index());
        found.is_some_and(|(_, distance)| distance.suits_ll128())
            || self.process.settings.still_excludes_ll128()
    }

    /// The members'. Empty on TCP.
    pub fn ports(&self) -> Vec<Arc<Port>> {
        ports_of(self.members())
    }

    pub fn watch_ports(&self) -> Result<Vec<Arc<PortEvents>>> {
        ports_of(&self.nics).iter().map(PortEvents::of).collect()
    }

    /// Where streams arrive: on TCP at each NIC, and on verbs at the first interface or a second.
    pub fn interfaces(&self) -> impl Iterator<Item = &Interface> + Clone {
        let (nics, seconds) = match self.process.transport {
            Transport::Tcp => (self.nics.len(), 0),
            Transport::Verbs => (1, self.process.settings.standby.into()),
        };
        let second = self.process.interfaces.iter().skip(1).take(seconds);
        self.nics[..nics]
            .iter()
            .map(|it| &it.interface)
            .chain(second)
    }

    /// Where each member's lanes come from.
    pub fn addresses(&self) -> Vec<IpAddr> {
        self.members().iter().map(Member::address).collect()
    }

    pub fn name(&self) -> String {
        format!("{}/{}", host_name(), self.properties.name)
    }

    /// `lane_members` has each lane's member of this device.
    pub fn log_weights(&self, connection: u64, lane_members: &[usize], lanes: &[LaneWeights]) {
        if let Some(log) = &self.process.weight_log {
            let members: Vec<_> = self
                .members()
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

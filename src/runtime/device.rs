//! A device as its connections use it: its members, and their registration caches.

use std::collections::HashMap;
use std::net::IpAddr;
use std::sync::{Arc, Weak};

use arrayvec::ArrayVec;

use super::port_events::PortEvents;
use crate::device::{Interface, Port, Properties};
use crate::error::{Error, Result, error};
use crate::locks::PerProcess;
use crate::machine::host_name;
use crate::memory::{Cache, Memory, Registered, Use};
use crate::proto::{Budget, Flows, RebuildBudget};
use crate::settings::{Policy, Settings, Transport};
use crate::shortage::Limits;
use crate::telemetry::{LaneWeights, WeightLog};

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
}

impl Process {
    pub fn new(settings: Arc<Settings>, transport: Transport, interfaces: Vec<Interface>) -> Self {
        let limits = Limits::read();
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

/// One port or interface.
#[derive(Clone)]
pub struct Member {
    pub properties: Properties,
    /// Where its streams arrive: on verbs, only set-up sockets.
    pub interface: Interface,
    verbs: Option<(Arc<Port>, Arc<Cache>)>,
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
            verbs: port.map(|port| (port.clone(), Cache::new(port))),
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
        self.verbs.as_ref().map(|(port, _)| port)
    }

    pub fn index(&self) -> usize {
        self.properties.members[0]
    }

    pub fn describe(&self) -> String {
        let Interface { name, address, .. } = &self.interface;
        match &self.verbs {
            Some((port, _)) => format!("{port} set up over {name} {}", address.ip()),
            None if self.obstacle.is_some() => format!("{} (unusable)", self.properties.name),
            None => format!("{name} {}", address.ip()),
        }
    }
}

pub struct Device {
    pub process: Arc<Process>,
    pub properties: Properties,
    pub members: Vec<Member>,
    pub budget: Arc<Budget>,
}

impl Device {
    pub fn new(process: Arc<Process>, members: Vec<Member>) -> Arc<Self> {
        let properties = Properties::fused(
            &members
                .iter()
                .map(|member| &member.properties)
                .collect::<Vec<_>>(),
        );
        let ports = members.iter().filter_map(Member::port);
        let queue_pairs = ports.map(|port| port.queue_pairs()).sum();
        Arc::new(Self {
            budget: match process.transport {
                Transport::Verbs => Budget::new(queue_pairs, members.len()),
                Transport::Tcp => process.descriptors.clone(),
            },
            process,
            properties,
            members,
        })
    }

    /// Empty on TCP.
    pub fn ports(&self) -> Vec<Arc<Port>> {
        self.members
            .iter()
            .filter_map(|member| member.port().cloned())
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

    /// # Safety
    /// As for `Connection::register`.
    #[inline]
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

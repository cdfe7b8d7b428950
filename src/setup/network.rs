//! The process's devices and settings.

use std::sync::Arc;

use arrayvec::ArrayVec;

use super::connect::Connecting;
use super::door::Invitation;
use super::link::Peer;
use super::listen::Listener;
use super::port_events::PortEvents;
use super::wire::{Handle, Introduction, Medium};
use crate::clock::MICROSECOND;
use crate::connection::{Config, RebuildBudget};
use crate::device::{Interface, LinkLayer, Port, Properties, find_interfaces, find_ports};
use crate::error::{Result, error};
use crate::memory::{Cache, Registered, Use};
use crate::schedule::LaneFacts;
use crate::settings::{Policy, Settings, Transport};
use crate::telemetry::{LaneWeights, WeightLog, host_name};
use crate::transport::COPY_LIMIT;
use crate::transport::verbs::Shape;

/// What all devices share.
pub(super) struct Process {
    pub settings: Settings,
    pub transport: Transport,
    weight_log: Option<WeightLog>,
    rebuilds: Arc<RebuildBudget>,
}

/// One port or interface.
#[derive(Clone)]
pub(super) struct Member {
    pub properties: Properties,
    /// Its place among the devices.
    index: usize,
    /// Where its streams arrive: on verbs, only set-up sockets.
    pub interface: Interface,
    verbs: Option<(Arc<Port>, Arc<Cache>)>,
}

pub(super) struct Device {
    pub process: Arc<Process>,
    pub properties: Properties,
    pub members: Vec<Member>,
}

/// The devices that this process can use. Settings are read from the environment when it is opened.
pub struct Network {
    process: Arc<Process>,
    devices: Vec<Arc<Device>>,
}

impl Network {
    /// Finding no device is not an error. Warnings go to the `log` crate.
    pub fn open() -> Result<Self> {
        let (settings, warnings) = Settings::from_environment();
        let (transport, members) = find_members(&settings)?;
        for warning in warnings
            .iter()
            .chain(&settings.inherited_warnings(transport))
        {
            log::warn!("{warning}");
        }
        let logs_weights = settings.policy() == Policy::Cast && settings.cast_enable;
        let directory = settings.cast_log_path.as_deref().filter(|_| logs_weights);
        let weight_log = directory.and_then(|directory| {
            WeightLog::create(directory)
                .inspect_err(|why| why.report())
                .ok()
        });
        let process = Arc::new(Process {
            settings,
            transport,
            weight_log,
            rebuilds: Arc::default(),
        });

        let names: Vec<_> = members.iter().map(Member::describe).collect();
        log::info!(
            "version {}, {transport}, policy {}, {} lanes, on [{}]",
            env!("CARGO_PKG_VERSION"),
            format!("{:?}", process.settings.policy()).to_lowercase(),
            process.settings.lanes(transport, 1),
            names.join(", ")
        );
        let device = |member: Member| Device {
            process: process.clone(),
            properties: member.properties.clone(),
            members: vec![member],
        };
        Ok(Self {
            devices: members.into_iter().map(device).map(Arc::new).collect(),
            process,
        })
    }

    pub fn transport(&self) -> Transport {
        self.process.transport
    }

    pub fn device_count(&self) -> usize {
        self.devices.len()
    }

    pub fn properties(&self, device: usize) -> Result<Properties> {
        Ok(self.device(device)?.properties.clone())
    }

    /// Waits for senders, which need the handle.
    pub fn listen(&self, device: usize) -> Result<(Listener, Handle)> {
        Listener::new(self.device(device)?)
    }

    pub fn connect(&self, device: usize, handle: Handle) -> Result<Connecting> {
        Connecting::new(self.device(device)?, handle)
    }

    fn device(&self, index: usize) -> Result<Arc<Device>> {
        let count = self.devices.len();
        self.devices
            .get(index)
            .cloned()
            .ok_or_else(|| error!(InvalidArgument, "there is no device {index}, only {count}"))
    }
}

fn find_members(settings: &Settings) -> Result<(Transport, Vec<Member>)> {
    let interfaces = find_interfaces(settings)?;
    let tries_verbs = settings.transport != Some(Transport::Tcp) && !settings.verbs_disabled;
    let (ports, passed_over) = if tries_verbs {
        find_ports(settings)
    } else {
        Default::default()
    };
    let passed_over = passed_over.join("; ");
    let transport = settings.transport.unwrap_or(if ports.is_empty() {
        Transport::Tcp
    } else {
        Transport::Verbs
    });
    let Some(first) = interfaces.first().cloned() else {
        log::warn!(
            "no running IP interface fits NCCL_SOCKET_IFNAME and NCCL_SOCKET_FAMILY, so there are no devices"
        );
        return Ok((transport, Vec::new()));
    };

    if transport == Transport::Tcp {
        if !passed_over.is_empty() {
            // Whatever NCCL_DEBUG is: the job would run, many times slower, and nobody would know why.
            let line = format!(
                "braid: {} has RDMA hardware but is using TCP: {passed_over}\n",
                host_name()
            );
            let _ = std::io::Write::write_all(&mut std::io::stderr(), line.as_bytes());
        }
        let member = |(index, interface): (usize, Interface)| Member {
            properties: interface.properties(index),
            index,
            interface,
            verbs: None,
        };
        return Ok((
            transport,
            interfaces.into_iter().enumerate().map(member).collect(),
        ));
    }
    match (ports.is_empty(), passed_over.as_str()) {
        (true, _) if settings.verbs_disabled => {
            log::warn!("NCCL_BRAID_TRANSPORT is verbs, but NCCL_IB_DISABLE is set")
        }
        (true, "") => log::warn!(
            "NCCL_BRAID_TRANSPORT is verbs, but there is no RDMA device or no libibverbs"
        ),
        (true, why) => log::warn!("NCCL_BRAID_TRANSPORT is verbs, but no port is usable: {why}"),
        (false, "") => {}
        (false, why) => log::info!("passed over: {why}"),
    }
    let member = |(index, port): (usize, Arc<Port>)| Member {
        properties: port.properties.clone(),
        index,
        interface: first.clone(),
        verbs: Some((port.clone(), Cache::new(port, settings.relaxed_ordering))),
    };
    Ok((
        transport,
        ports.into_iter().enumerate().map(member).collect(),
    ))
}

impl Member {
    fn describe(&self) -> String {
        let Interface { name, address } = &self.interface;
        match &self.verbs {
            Some((port, _)) => format!("{port} set up over {name} {}", address.ip()),
            None => format!("{name} {}", address.ip()),
        }
    }
}

impl Device {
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

    pub fn name(&self) -> String {
        format!("{}/{}", host_name(), self.properties.name)
    }

    pub fn medium(&self) -> Medium {
        match self.members[0]
            .verbs
            .as_ref()
            .map(|(port, _)| port.link_layer)
        {
            None => Medium::Tcp,
            Some(LinkLayer::InfiniBand) => Medium::InfiniBand,
            Some(LinkLayer::Roce) => Medium::Roce,
        }
    }

    pub fn lane_facts(&self, lanes: usize) -> LaneFacts {
        let speeds = self.members.iter().map(|member| member.properties.megabits);
        let megabits = speeds.cycle().take(lanes).collect();
        match self.process.transport {
            Transport::Verbs => {
                let hashes_lanes = self.ports().iter().all(|port| port.is_roce_v2());
                LaneFacts {
                    megabits,
                    piece_cost: MICROSECOND,
                    smallest_cut: 0,
                    hashes_lanes,
                }
            }
            // A piece is a system call at each end, and a message that can be copied is not cut.
            Transport::Tcp => LaneFacts {
                megabits,
                piece_cost: 15 * MICROSECOND,
                smallest_cut: COPY_LIMIT + 1,
                hashes_lanes: true,
            },
        }
    }

    /// As much of `wanted` as this device can hold.
    pub fn fit(&self, wanted: Shape) -> Result<Shape> {
        match self.process.transport {
            Transport::Verbs => wanted.fit(&self.ports()),
            Transport::Tcp => Ok(wanted),
        }
    }

    pub fn introduce(&self, invitation: &Invitation, shape: Shape, failover: bool) -> Introduction {
        let mut introduction = Introduction::new(&self.name());
        introduction.medium = self.medium() as u8;
        introduction.failover = failover.into();
        introduction.members = self.members.len() as u8;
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

    pub fn config(&self, name: String, failover: bool) -> Config {
        let Process {
            settings,
            transport,
            rebuilds,
            ..
        } = &*self.process;
        Config {
            name,
            failover,
            outage_timeout: settings.outage_timeout(*transport),
            rebuilds: rebuilds.clone(),
        }
    }

    /// # Safety
    /// As for `Connection::register`.
    pub unsafe fn register(&self, address: u64, length: u64, purpose: Use) -> Result<Registered> {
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
        }
        let mut leases = ArrayVec::new();
        for (_, cache) in self
            .members
            .iter()
            .filter_map(|member| member.verbs.as_ref())
            .filter(|_| length > 0)
        {
            // SAFETY: the caller's promise.
            leases.push(unsafe { cache.lease(address, length, purpose) }?);
        }
        // SAFETY: the caller's promise.
        Ok(unsafe { Registered::new(address, length, leases) })
    }

    pub fn log_weights(&self, connection: u64, lanes: &[LaneWeights]) {
        if let Some(log) = &self.process.weight_log {
            let members: Vec<_> = self
                .members
                .iter()
                .map(|member| (member.properties.name.clone(), member.index))
                .collect();
            log.append(connection, &members, lanes);
        }
    }
}

//! Finds the process's devices, and fuses them.

use std::sync::Arc;
use std::task::Waker;

use super::connect::Connecting;
use super::listen::Listener;
use super::members::find_members;
use super::wire::Handle;
use crate::device::{Properties, find_interfaces};
use crate::error::{Result, error};
use crate::fork::Birth;
use crate::limits::{MAX_LANES, MAX_MEMBERS};
use crate::locks::Inherited;
use crate::runtime::{Device, Member, Process};
use crate::settings::{Settings, Transport};

/// The devices that this process can use. Settings are read from the environment when it is opened.
///
/// Ports or interfaces come first, then fused devices as they are made. A number never changes.
pub struct Network {
    process: Arc<Process>,
    members: Vec<Member>,
    devices: Inherited<Vec<Arc<Device>>>,
    birth: Birth,
}

impl Network {
    /// Finding no device is not an error. Warnings go to the `log` crate.
    pub fn open() -> Result<Self> {
        Self::open_for(None)
    }

    /// With the devices and numbers that net_ib has in this release of NCCL, given as in 22602.
    #[doc(hidden)]
    pub fn open_for(nccl_release: Option<u32>) -> Result<Self> {
        let (mut settings, warnings) = Settings::from_environment();
        settings.nccl_release = nccl_release;
        let settings = Arc::new(settings);
        let interfaces = find_interfaces(&settings)?;
        let (transport, members) = find_members(&settings, interfaces.clone());
        for warning in warnings
            .iter()
            .chain(&settings.inherited_warnings(transport))
        {
            log::warn!("{warning}");
        }
        let names: Vec<_> = members.iter().map(Member::describe).collect();
        let policy = format!("{:?}", settings.policy()).to_lowercase();
        log::info!(
            "version {}, {transport}, policy {policy}, on [{}]",
            env!("CARGO_PKG_VERSION"),
            names.join(", ")
        );

        let process = Arc::new(Process::new(settings, transport, interfaces));
        let devices: Vec<_> = members
            .iter()
            .map(|member| Device::new(process.clone(), vec![member.clone()], &members))
            .collect();
        Ok(Self {
            process,
            members,
            devices: Inherited::new(devices),
            birth: Birth::now(),
        })
    }

    /// What carries this process's lanes.
    pub fn transport(&self) -> Transport {
        self.process.transport
    }

    /// How many devices there are that are not fused.
    pub fn physical_devices(&self) -> usize {
        self.members.len()
    }

    /// Describes a device, fused or not.
    pub fn properties(&self, device: usize) -> Result<Properties> {
        Ok(self.device(device)?.properties.clone())
    }

    /// Returns a device whose lanes span all of these. The same ones give the same device again.
    /// `None` if the settings forbid fusing.
    pub fn fuse(&self, devices: &[usize]) -> Result<Option<usize>> {
        let mut members = Vec::new();
        for &device in devices {
            members.extend(self.device(device)?.members().iter().cloned());
        }
        members.sort_by_key(Member::index);
        members.dedup_by_key(|member| member.index());
        if !(1..=MAX_MEMBERS).contains(&members.len()) {
            return Err(error!(
                InvalidUsage,
                "a device has 1 to {MAX_MEMBERS} members, not {}",
                members.len()
            ));
        } else if members.len() > 1 && !self.process.settings.fuse {
            log::info!("not fusing devices, since NCCL_IB_MERGE_NICS=0");
            return Ok(None);
        } else if members.len() > 1 && members.iter().any(|it| it.obstacle.is_some()) {
            return Ok(None);
        } else if let Some(other) = members
            .iter()
            .find(|member| member.medium() != members[0].medium())
        {
            let [first, other] = [&members[0], other].map(Member::describe);
            return Err(error!(
                InvalidUsage,
                "cannot fuse {first} with {other}; choose ports of one kind with NCCL_IB_HCA"
            ));
        }
        let fused = Device::new(self.process.clone(), members, &self.members);
        let mut all = self.devices.lock();
        let known = all
            .iter()
            .position(|device| device.properties.members == fused.properties.members);
        let number = known.unwrap_or(all.len());
        if known.is_none() {
            all.push(fused.clone());
            drop(all);
            log::info!("fused {}", fused.properties.name);
        }
        Ok(Some(number))
    }

    /// One device for each RDMA card, with its ports fused, for hosts that cannot ask for that.
    pub fn cards(&self) -> Result<Vec<usize>> {
        let mut cards: Vec<Vec<usize>> = Vec::new();
        let all = self.devices.lock()[..self.members.len()].to_vec();
        let card_of = |device: usize| {
            let (properties, members) = (&all[device].properties, all[device].members());
            Some((
                properties.pci_path.as_ref()?,
                properties.guid,
                members[0].medium(),
            ))
            .filter(|_| self.process.settings.fuse && members[0].obstacle.is_none())
        };
        for device in 0..all.len() {
            let joins = |card: &&mut Vec<usize>| {
                card.len() < MAX_MEMBERS
                    && card_of(device).is_some()
                    && card_of(card[0]) == card_of(device)
            };
            match cards.iter_mut().find(joins) {
                Some(card) => card.push(device),
                None => cards.push(vec![device]),
            }
        }
        cards
            .iter()
            .filter_map(|card| self.fuse(card).transpose())
            .collect()
    }

    /// Waits for senders, which need the handle.
    pub fn listen(&self, device: usize) -> Result<(Listener, Handle)> {
        Listener::new(self.carrier(device)?, self.alternatives(), None)
    }

    /// As [`Self::listen`], for an owner that sleeps until `waker` says that a sender has arrived.
    pub(crate) fn listen_asleep(&self, device: usize, waker: Waker) -> Result<(Listener, Handle)> {
        Listener::new(self.carrier(device)?, self.alternatives(), Some(waker))
    }

    /// `traffic_class` serves both ends of a verbs connection, unless the settings give one.
    pub fn connect(
        &self,
        device: usize,
        handle: Handle,
        traffic_class: Option<u8>,
    ) -> Result<Connecting> {
        self.connect_within(device, handle, traffic_class, MAX_LANES)
    }

    /// As [`Self::connect`], with at most `lanes` lanes for each member.
    pub(crate) fn connect_within(
        &self,
        device: usize,
        handle: Handle,
        traffic_class: Option<u8>,
        lanes: usize,
    ) -> Result<Connecting> {
        let device = self
            .carrier(device)?
            .or_nearer(&self.alternatives(), &handle.addresses());
        Connecting::new(device, handle, traffic_class, lanes)
    }

    /// The devices that may stand in for one on the wrong subnet.
    fn alternatives(&self) -> Vec<Arc<Device>> {
        if self.process.settings.route_by_subnet {
            let mut all = self.devices.lock().clone();
            all.retain(|device| device.members()[0].obstacle.is_none());
            all
        } else {
            Vec::new()
        }
    }

    /// A forked child has no use of the devices that its parent opened, but may open sockets.
    fn carrier(&self, index: usize) -> Result<Arc<Device>> {
        if self.transport() == Transport::Verbs {
            self.birth.check("RDMA device")?;
        }
        let device = self.device(index)?;
        device.members()[0].obstacle.clone().map_or(Ok(device), Err)
    }

    fn device(&self, index: usize) -> Result<Arc<Device>> {
        let all = self.devices.lock();
        all.get(index).cloned().ok_or_else(|| {
            error!(
                InvalidArgument,
                "there is no device {index}: braid found {}",
                all.len()
            )
        })
    }
}

//! What the plugin would find on this machine, and why.

use std::fs;
use std::net::IpAddr;
use std::path::Path;
use std::sync::Arc;

use braid_verbs::sys::*;
use nix::net::if_::InterfaceFlags;
use nix::sys::resource::{Resource, getrlimit};
use serde::{Deserialize, Serialize};

use super::counters::{interface_of, read_number};
use super::{netdev, tcp, verbs};
use crate::device::{self, Distance, Found, Interface, Inventory, Loss, Port, Properties};
use crate::error::Result;
use crate::machine::{boot_id, host_name};
use crate::proto::{Budget, EXTRA_LANES};
use crate::runtime::{Member, neighbours};
use crate::settings::{Settings, Transport, UNUSED};
use crate::shortage::Limits;

/// About what NCCL registers for one communicator.
const TRIAL_REGISTRATION: usize = 128 << 20;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Survey {
    pub host: String,
    /// Equal for processes that share a kernel and a network namespace.
    pub machine: String,
    pub uses_verbs: bool,
    pub policy: String,
    /// Of a busy connection, and whether it starts with one.
    pub lanes: usize,
    pub lanes_on_demand: bool,
    pub limits: LaneLimits,
    /// What carries the lanes.
    pub nics: Vec<Nic>,
    /// The other RDMA ports, and the interfaces that the settings name but that are not running.
    pub idle: Vec<Nic>,
    /// The devices that the host is given.
    pub numbered: Vec<Numbered>,
    pub losses: Vec<Loss>,
    /// Where connections are set up.
    pub setup_interface: Option<String>,
    /// Why RDMA hardware could not be listed or opened.
    pub failures: Vec<String>,
    /// What the plugin would log, apart from the warnings in `settings`.
    pub warnings: Vec<String>,
    /// In bytes; `None` is unlimited.
    pub locked_memory_limit: Option<u64>,
    /// Why a trial registration failed.
    pub registration_failure: Option<String>,
    pub settings: Vec<Setting>,
    /// NCCL's settings that braid knows and ignores, each with the reason.
    pub unused_settings: Vec<(String, String)>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Numbered {
    pub name: String,
    /// Equal for the ports of a card. `None` if it cannot be fused.
    pub card: Option<String>,
    pub is_usable: bool,
}

/// What bounds the lanes of one process.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct LaneLimits {
    pub descriptors: usize,
    pub ports: usize,
    /// Of the NIC that has the fewest. `None` on TCP.
    pub queue_pairs: Option<usize>,
    /// Lanes beyond each connection's first are built only while there are fewer than this in all, and
    /// only so many for each NIC.
    pub lanes: usize,
    pub extra_lanes: usize,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Medium {
    #[default]
    Tcp,
    InfiniBand,
    Roce,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum LinkState {
    #[default]
    Up,
    Down,
    /// Down since the driver was loaded.
    NeverUp,
    /// InfiniBand that no subnet manager has made active.
    Unmanaged,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Nic {
    pub name: String,
    pub medium: Medium,
    pub link: LinkState,
    pub megabits: u32,
    pub mtu: Option<u32>,
    /// The interface's, or the chosen GID.
    pub address: Option<IpAddr>,
    pub lid: Option<u16>,
    pub gid: Option<Gid>,
    /// The Ethernet interface under a RoCE port.
    pub interface: Option<String>,
    pub peer_memory: bool,
    pub dma_buf: bool,
    /// The settings leave it out, or ask for it by its whole name.
    pub is_excluded: bool,
    pub is_named: bool,
    /// Why the plugin could not use it.
    pub obstacle: Option<String>,
    /// Those that could stand in for it, nearest first, or why there are none.
    pub standbys: Vec<Standby>,
    pub why_no_standby: Option<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Standby {
    pub name: String,
    /// If not, it serves only connections that send, or that receive into host memory.
    pub may_write_to_gpu: bool,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Gid {
    pub index: u8,
    pub reason: String,
    pub table: Vec<String>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Setting {
    /// The first that is set wins.
    pub names: Vec<String>,
    pub given_as: Option<String>,
    pub value: String,
    pub warning: Option<String>,
}

/// Runs trials on one NIC.
pub(super) enum Prober {
    Verbs(verbs::VerbsProber),
    Tcp(tcp::TcpProber),
}

pub(super) fn take(settings: &Arc<Settings>) -> Result<(Survey, Vec<Prober>)> {
    let interfaces = device::find_interfaces(settings)?;
    let inventory = device::take_inventory(settings);
    let uses_verbs = match settings.transport {
        Some(transport) => transport == Transport::Verbs,
        None => !settings.verbs_disabled && inventory.usable().next().is_some(),
    };
    let transport = if uses_verbs {
        Transport::Verbs
    } else {
        Transport::Tcp
    };
    let is_on = uses_verbs && !settings.verbs_disabled;
    // Hosts before v9 have RDMA cards fused for them, and later ones ask for any card.
    let may_fuse = settings.fuse && (is_on || settings.nccl_release >= Some(22_400));
    let number = |properties: &Properties, is_usable| Numbered {
        name: properties.name.clone(),
        card: properties.pci_path.clone().filter(|_| may_fuse),
        is_usable,
    };
    let (mut nics, mut probers, mut ports) = (Vec::new(), Vec::new(), Vec::new());
    let (mut places, mut numbered) = (Vec::new(), Vec::new());
    for listed in inventory.listed.iter().filter(|_| is_on) {
        numbered.push(number(&listed.offered(), listed.port.is_ok()));
        // With Data Direct a port can be listed twice.
        if let Ok(port) = &listed.port
            && !places.contains(&listed.found)
        {
            places.push(listed.found);
            nics.push(of_port(&inventory, listed.found, settings));
            probers.push(Prober::Verbs(verbs::VerbsProber::new(port.clone())));
            ports.push(port);
        }
    }
    let unused = (0..inventory.found.len()).filter(|place| !places.contains(place));
    let mut idle = Vec::from_iter(unused.map(|place| of_port(&inventory, place, settings)));
    if !uses_verbs {
        for interface in &interfaces {
            nics.push(of_interface(interface));
            numbered.push(number(&interface.properties(0), true));
            probers.push(Prober::Tcp(tcp::TcpProber::new(interface, &interfaces)));
        }
    }
    idle.extend(stopped_interfaces(settings));
    name_standbys(&mut nics, &ports, &interfaces, settings);

    let flows_are_capped = !uses_verbs && interfaces.iter().any(Interface::caps_flows);
    let limit = getrlimit(Resource::RLIMIT_MEMLOCK)
        .ok()
        .map(|(soft, _)| soft);
    let registration = ports
        .first()
        .map(|port| verbs::try_registering(port, TRIAL_REGISTRATION));
    let survey = Survey {
        host: host_name(),
        machine: machine(),
        uses_verbs,
        policy: format!("{:?}", settings.policy()).to_lowercase(),
        lanes: settings.lanes(transport, 1, flows_are_capped),
        lanes_on_demand: settings.has_lanes_on_demand(transport),
        limits: lane_limits(&ports),
        nics,
        idle,
        setup_interface: interfaces
            .first()
            .map(|first| format!("{} {}", first.name, first.address.ip())),
        losses: if ports.is_empty() {
            Vec::new()
        } else {
            inventory.losses(settings)
        },
        numbered,
        failures: inventory.failures.clone(),
        warnings: [
            inventory.warnings.clone(),
            settings.inherited_warnings(transport),
        ]
        .concat(),
        locked_memory_limit: limit.filter(|&limit| limit != libc::RLIM_INFINITY),
        registration_failure: registration
            .and_then(Result::err)
            .map(|why| why.to_string()),
        settings: of_settings(settings),
        unused_settings: UNUSED.map(|(name, why)| (name.into(), why.into())).into(),
    };
    Ok((survey, probers))
}

/// `nics` are the `ports`, or if there are none the `interfaces`.
fn name_standbys(
    nics: &mut [Nic],
    ports: &[&Arc<Port>],
    interfaces: &[Interface],
    settings: &Settings,
) {
    let member = |index: usize| match ports.get(index) {
        Some(&port) => Some(Member::new(
            index,
            interfaces.first()?.clone(),
            Some(port.clone()),
        )),
        None => Some(Member::new(index, interfaces.get(index)?.clone(), None)),
    };
    let all = Vec::from_iter((0..nics.len()).map_while(member));
    for (nic, own) in nics.iter_mut().zip(all.chunks(1)) {
        let found = neighbours(own, &all, settings).into_iter();
        let standby = |(other, distance): (Member, Distance)| Standby {
            may_write_to_gpu: other.port().is_some()
                && (distance.suits_ll128() || settings.excludes_ll128()),
            name: other.properties.name,
        };
        nic.standbys = found.filter(|_| settings.failover).map(standby).collect();
        let why = || settings.why_no_standby(settings.failover).into();
        nic.why_no_standby = nic.standbys.is_empty().then(why);
    }
}

fn lane_limits(ports: &[&Arc<Port>]) -> LaneLimits {
    let system = Limits::read();
    let queue_pairs = ports.iter().map(|port| port.queue_pairs()).min();
    LaneLimits {
        descriptors: system.descriptors,
        ports: system.ports,
        queue_pairs,
        lanes: Budget::new(queue_pairs.unwrap_or(system.streams()), 1).room(0),
        extra_lanes: EXTRA_LANES,
    }
}

fn machine() -> String {
    let namespace = fs::read_link("/proc/self/ns/net").unwrap_or_default();
    format!("{} {} {}", host_name(), boot_id(), namespace.display())
}

fn of_settings(settings: &Settings) -> Vec<Setting> {
    let each = settings.in_effect().iter().map(|setting| Setting {
        names: setting.names.iter().map(|&name| name.into()).collect(),
        given_as: setting.given.as_ref().map(|(name, _)| (*name).into()),
        value: setting.value.clone(),
        warning: setting.warning.clone(),
    });
    each.collect()
}

fn of_port(inventory: &Inventory, place: usize, settings: &Settings) -> Nic {
    let found: &Found = &inventory.found[place];
    let attributes = &found.attributes;
    let infiniband = attributes.link_layer == IBV_LINK_LAYER_INFINIBAND;
    let interface = interface_of(&found.sysfs, found.number).filter(|_| !infiniband);
    let losses = match &interface {
        Some(name) => Path::new("/sys/class/net")
            .join(name)
            .join("carrier_up_count"),
        None => found
            .sysfs
            .join(format!("ports/{}/counters/link_downed", found.number)),
    };
    let link = match attributes.state {
        IBV_PORT_ACTIVE => LinkState::Up,
        IBV_PORT_INIT | IBV_PORT_ARMED if infiniband => LinkState::Unmanaged,
        _ if read_number(&losses) == Some(0) => LinkState::NeverUp,
        _ => LinkState::Down,
    };
    let listed = inventory.listed.iter().find(|it| it.found == place);
    let passed_over = inventory.passed_over.iter().find(|it| it.0 == place);
    let port = listed.and_then(|it| it.port.as_ref().ok());
    let gid = port.map(|port| port.gid());
    let filter = &settings.hca;
    let item = filter.matching_item(&found.device, Some(found.number));
    Nic {
        name: found.name(),
        medium: if infiniband {
            Medium::InfiniBand
        } else {
            Medium::Roce
        },
        link,
        megabits: found.megabits(),
        mtu: Some(128 << attributes.active_mtu.min(IBV_MTU_4096)),
        address: gid.map(|gid| std::net::Ipv6Addr::from(gid.gid).to_canonical()),
        lid: infiniband.then_some(attributes.lid),
        gid: gid.map(|gid| Gid {
            index: gid.index,
            reason: device::explain_gid(&gid, infiniband, settings),
            table: found.gids.iter().map(device::describe_gid).collect(),
        }),
        interface,
        is_excluded: found.is_iwarp || !filter.admits(&found.device, Some(found.number)),
        is_named: !filter.excludes && item.is_some_and(|item| item.name == found.device),
        obstacle: match listed {
            Some(listed) => listed.port.as_ref().err().map(ToString::to_string),
            None => passed_over.map(|(_, why)| why.clone()),
        },
        peer_memory: port.is_some_and(|port| port.properties.peer_memory),
        dma_buf: port.is_some_and(|port| port.properties.dma_buf),
        ..Nic::default()
    }
}

fn of_interface(interface: &Interface) -> Nic {
    Nic {
        name: interface.name.clone(),
        megabits: interface.properties(0).megabits,
        mtu: netdev::mtu(&interface.name),
        address: Some(interface.address.ip()),
        ..Nic::default()
    }
}

/// Those that `NCCL_SOCKET_IFNAME` asks for, that have an IP address, and that are not running.
fn stopped_interfaces(settings: &Settings) -> Vec<Nic> {
    let filter = &settings.interfaces;
    let mut stopped: Vec<Nic> = Vec::new();
    for entry in nix::ifaddrs::getifaddrs().into_iter().flatten() {
        let name = entry.interface_name;
        let address = entry.address.and_then(|raw| {
            let v4 = raw.as_sockaddr_in().map(|v4| IpAddr::from(v4.ip()));
            v4.or_else(|| raw.as_sockaddr_in6().map(|v6| v6.ip().into()))
        });
        let is_wanted = !filter.excludes && filter.matching_item(&name, None).is_some();
        let is_new = stopped.iter().all(|known| known.name != name);
        let is_running = entry.flags.contains(InterfaceFlags::IFF_RUNNING);
        if is_wanted && is_new && !is_running && address.is_some() {
            stopped.push(Nic {
                link: LinkState::Down,
                mtu: netdev::mtu(&name),
                address,
                obstacle: Some(format!("{name} is down")),
                name,
                ..Nic::default()
            });
        }
    }
    stopped
}

//! IP interfaces, chosen as NCCL chooses them.

use std::net::{SocketAddr, SocketAddrV6, ToSocketAddrs};
use std::path::Path;

use ipnet::IpNet;
use nix::net::if_::InterfaceFlags;
use nix::sys::socket::SockaddrStorage;

use super::ip::{family, is_link_local};
use super::properties::{Properties, UNKNOWN_MEGABITS, pci_path};
use crate::error::{Doing, Result};
use crate::settings::Settings;

const MAX_INTERFACES: usize = 16;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Interface {
    pub name: String,
    /// With port 0, and a scope if it is link-local.
    pub address: SocketAddr,
    pub subnet: IpNet,
}

impl Interface {
    fn is_link_local(&self) -> bool {
        is_link_local(self.address.ip())
    }

    /// A peer's address as seen from here: a link-local one means nothing without our own scope.
    pub fn scoped(&self, peer: SocketAddr) -> SocketAddr {
        match (self.address, peer) {
            (SocketAddr::V6(own), SocketAddr::V6(peer)) if peer.ip().is_unicast_link_local() => {
                SocketAddrV6::new(*peer.ip(), peer.port(), 0, own.scope_id()).into()
            }
            _ => peer,
        }
    }

    pub fn properties(&self, index: usize) -> Properties {
        let directory = Path::new("/sys/class/net").join(&self.name);
        let speed = std::fs::read_to_string(directory.join("speed")).unwrap_or_default();
        let function_path = pci_path(&directory);
        Properties {
            name: self.name.clone(),
            pci_path: function_path.clone(),
            function_path,
            guid: index as u64,
            port: 0,
            megabits: speed
                .trim()
                .parse()
                .ok()
                .filter(|&s| s > 0)
                .unwrap_or(UNKNOWN_MEGABITS),
            ..Properties::default()
        }
    }

    /// Clouds cap each flow, and AWS's cap is the lowest.
    pub fn caps_flows(&self) -> bool {
        let vendor = std::fs::read_to_string(format!("/sys/class/net/{}/device/vendor", self.name));
        vendor.is_ok_and(|vendor| vendor.trim() == "0x1d0f")
    }
}

pub fn find_interfaces(settings: &Settings) -> Result<Vec<Interface>> {
    let socket_address = |raw: SockaddrStorage| {
        let v4 = raw.as_sockaddr_in().map(|&v4| SocketAddr::from(v4));
        v4.or_else(|| raw.as_sockaddr_in6().map(|&v6| SocketAddr::from(v6)))
    };
    let all = nix::ifaddrs::getifaddrs().doing("list network interfaces")?;
    let running = all
        .filter(|entry| entry.flags.contains(InterfaceFlags::IFF_RUNNING))
        .filter_map(|entry| {
            let address = socket_address(entry.address?)?;
            let mask = entry.netmask.and_then(socket_address);
            let subnet = mask.and_then(|mask| IpNet::with_netmask(address.ip(), mask.ip()).ok());
            Some(Interface {
                name: entry.interface_name,
                address,
                subnet: subnet.unwrap_or(address.ip().into()),
            })
        });
    Ok(choose(running.collect(), settings))
}

/// `addresses` has an entry for each address of each running interface.
pub(super) fn choose(mut addresses: Vec<Interface>, settings: &Settings) -> Vec<Interface> {
    addresses.retain(|interface| {
        settings
            .socket_family
            .is_none_or(|wanted| wanted == family(interface.address.ip()))
            && settings.interfaces.admits(&interface.name, None)
    });
    // An interface named on purpose is used whatever it is. Otherwise only the best kind is.
    let named = !settings.interfaces.items.is_empty() && !settings.interfaces.excludes;
    // The root is looked up only if it can matter, as that may take a name server.
    let root = settings
        .root_address
        .as_ref()
        .filter(|_| settings.interfaces.items.is_empty());
    let root = root.and_then(|root| root.to_socket_addrs().ok()?.next());
    let rank = |interface: &Interface| match &interface.name {
        name if name.starts_with("ib")
            && settings.interfaces.items.is_empty()
            && !interface.is_link_local() =>
        {
            -1
        }
        _ if root.is_some_and(|root| interface.subnet.contains(&root.ip())) => 0,
        name if name.starts_with("virbr") => 5,
        _ if interface.address.ip().is_loopback() => 4,
        name if name.starts_with("docker") => 3,
        _ if interface.is_link_local() => 2,
        _ => 1,
    };
    if named {
        addresses.sort_by_key(Interface::is_link_local);
    } else {
        let best = addresses.iter().map(rank).min();
        addresses.retain(|interface| Some(rank(interface)) == best);
    }
    let mut chosen: Vec<Interface> = Vec::new();
    for interface in addresses {
        if chosen.iter().all(|other| other.name != interface.name) {
            chosen.push(interface);
        }
    }
    for Interface { name, .. } in chosen.drain(chosen.len().min(MAX_INTERFACES)..) {
        log::info!(
            "{name} is beyond the first {MAX_INTERFACES} interfaces; choose with NCCL_SOCKET_IFNAME"
        );
    }
    chosen
}

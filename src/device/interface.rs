//! IP interfaces, chosen as NCCL chooses them.

use std::net::{IpAddr, SocketAddr, SocketAddrV6};
use std::path::Path;

use nix::net::if_::InterfaceFlags;

use super::{Properties, UNKNOWN_MEGABITS, pci_path};
use crate::error::{Doing, Result};
use crate::settings::{Family, Settings};

const MAX_INTERFACES: usize = 16;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Interface {
    pub name: String,
    /// With port 0, and a scope if it is link-local.
    pub address: SocketAddr,
}

impl Interface {
    fn is_link_local(&self) -> bool {
        match self.address.ip() {
            IpAddr::V4(ip) => ip.is_link_local(),
            IpAddr::V6(ip) => ip.is_unicast_link_local(),
        }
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
        Properties {
            name: self.name.clone(),
            pci_path: pci_path(&directory),
            guid: index as u64,
            port: 0,
            megabits: speed
                .trim()
                .parse()
                .ok()
                .filter(|&s| s > 0)
                .unwrap_or(UNKNOWN_MEGABITS),
        }
    }
}

pub fn find_interfaces(settings: &Settings) -> Result<Vec<Interface>> {
    let running = nix::ifaddrs::getifaddrs()
        .doing("list network interfaces")?
        .filter_map(|entry| {
            let address = entry
                .address
                .filter(|_| entry.flags.contains(InterfaceFlags::IFF_RUNNING))?;
            let v4 = address.as_sockaddr_in().map(|&v4| SocketAddr::from(v4));
            let address =
                v4.or_else(|| address.as_sockaddr_in6().map(|&v6| SocketAddr::from(v6)))?;
            Some(Interface {
                name: entry.interface_name,
                address,
            })
        });
    Ok(choose(running.collect(), settings))
}

/// `addresses` has an entry for each address of each running interface.
fn choose(mut addresses: Vec<Interface>, settings: &Settings) -> Vec<Interface> {
    addresses.retain(|interface| {
        let family = if interface.address.is_ipv4() {
            Family::V4
        } else {
            Family::V6
        };
        settings.socket_family.is_none_or(|wanted| wanted == family)
            && settings.interfaces.admits(&interface.name, None)
    });
    // An interface named on purpose is used whatever it is. Otherwise only the best kind is.
    let named = !settings.interfaces.items.is_empty() && !settings.interfaces.excludes;
    let rank = |interface: &Interface| match &interface.name {
        name if name.starts_with("virbr") => 5,
        _ if interface.address.ip().is_loopback() => 4,
        name if name.starts_with("docker") => 3,
        _ if interface.is_link_local() => 2,
        name if name.starts_with("ib") && settings.interfaces.items.is_empty() => 0,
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
    chosen.truncate(MAX_INTERFACES);
    chosen
}

#[cfg(test)]
mod tests {
    use super::*;

    fn chosen(machine: &[(&str, &str)], settings: &[(&str, &str)]) -> Vec<String> {
        let addresses = machine.iter().map(|&(name, ip)| Interface {
            name: name.into(),
            address: SocketAddr::new(ip.parse().unwrap(), 0),
        });
        let chosen = choose(addresses.collect(), &Settings::with(settings).0);
        chosen
            .iter()
            .map(|found| format!("{} {}", found.name, found.address.ip()))
            .collect()
    }

    const MACHINE: [(&str, &str); 7] = [
        ("lo", "127.0.0.1"),
        ("docker0", "198.51.100.1"),
        ("veth0", "fe80::1"),
        ("eth0", "fe80::2"),
        ("eth0", "192.0.2.1"),
        ("eth0", "2001:db8::1"),
        ("lo", "::1"),
    ];

    #[test]
    fn routable_interfaces_come_before_bridges_and_loopback() {
        assert_eq!(chosen(&MACHINE, &[]), ["eth0 192.0.2.1"]);
        assert_eq!(
            chosen(&MACHINE, &[("NCCL_SOCKET_IFNAME", "^docker0")]),
            ["eth0 192.0.2.1"]
        );
        assert_eq!(chosen(&MACHINE[..1], &[]), ["lo 127.0.0.1"]);
    }

    #[test]
    fn names_and_families_are_obeyed_without_fallback() {
        let v6 = [
            ("NCCL_SOCKET_FAMILY", "AF_INET6"),
            ("NCCL_SOCKET_IFNAME", "lo,eth"),
        ];
        assert_eq!(chosen(&MACHINE, &v6), ["eth0 2001:db8::1", "lo ::1"]);
        assert_eq!(chosen(&MACHINE, &[("NCCL_SOCKET_IFNAME", "=eth")]), [""; 0]);
    }
}

//! IP and socket addresses, at one width for both families.

use std::net::{IpAddr, Ipv6Addr, SocketAddr};

use zerocopy::little_endian::U16;
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

/// IPv4 is mapped, as in a GID.
pub type WireIp = [u8; 16];

fn to_wire(ip: IpAddr) -> WireIp {
    match ip {
        IpAddr::V4(v4) => v4.to_ipv6_mapped().octets(),
        IpAddr::V6(v6) => v6.octets(),
    }
}

fn from_wire(ip: WireIp) -> IpAddr {
    Ipv6Addr::from(ip).to_canonical()
}

/// As many as fit.
pub fn all_to_wire<const N: usize>(addresses: &[IpAddr]) -> [WireIp; N] {
    std::array::from_fn(|index| {
        addresses
            .get(index)
            .copied()
            .map(to_wire)
            .unwrap_or_default()
    })
}

pub fn all_from_wire(addresses: &[WireIp], count: u8) -> Vec<IpAddr> {
    addresses
        .iter()
        .take(count.into())
        .copied()
        .map(from_wire)
        .collect()
}

#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct WireAddress {
    ip: WireIp,
    port: U16,
}

impl From<SocketAddr> for WireAddress {
    fn from(address: SocketAddr) -> Self {
        Self {
            ip: to_wire(address.ip()),
            port: address.port().into(),
        }
    }
}

impl From<WireAddress> for SocketAddr {
    fn from(address: WireAddress) -> Self {
        Self::new(from_wire(address.ip), address.port.get())
    }
}

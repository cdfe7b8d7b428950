//! What the two ends tell each other before they build lanes.

use std::net::{IpAddr, SocketAddr};

use zerocopy::little_endian::{U16, U32};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes, KnownLayout};

use super::address::{WireAddress, WireIp, all_from_wire, all_to_wire};
use super::handle::Token;
use crate::limits::{MAX_LANES, MAX_MEMBERS};
use crate::proto::Nics;
use crate::telemetry::who::{Who, shortened};
use crate::text::printable;
use crate::verbs::Shape;

/// What lanes are made of. Both ends must have the same.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Medium {
    Tcp = 1,
    InfiniBand = 2,
    Roce = 3,
}

impl Medium {
    pub fn name(code: u8) -> &'static str {
        let names = [
            (Self::Tcp, "TCP"),
            (Self::InfiniBand, "InfiniBand"),
            (Self::Roce, "RoCE"),
        ];
        let known = names.into_iter().find(|&(medium, _)| medium as u8 == code);
        known.map_or("an unknown transport", |(_, name)| name)
    }
}

/// How large a connection is. Its shape has a place for every lane that it could come to have.
#[derive(Clone, Copy, Debug)]
pub struct Size {
    /// The lanes that it starts with.
    pub first: usize,
    pub shape: Shape,
}

/// What each end says of itself: the sender with what it wants, the receiver with what is agreed.
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct Introduction {
    pub medium: u8,
    pub failover: u8,
    pub members: u8,
    pub lanes: u8,
    pub depth: U16,
    /// For streams to this end: to the sender's set-up socket, or to the receive half.
    pub token: Token,
    /// Its interfaces, going round. On TCP those are its members, then its standbys.
    pub listeners: [WireAddress; MAX_MEMBERS],
    addresses: [WireIp; MAX_MEMBERS],
    name: [u8; 128],
    /// More lanes that the sender may build later.
    pub spare_lanes: u8,
    /// Their addresses follow the members'. Each has its number among the devices, and its name.
    standbys: u8,
    standby_numbers: [u8; MAX_MEMBERS - 1],
    standby_names: [[u8; 32]; MAX_MEMBERS - 1],
    /// One more than its launcher's number for it, or 0.
    rank: U32,
    pid: U32,
}

/// As much as fits.
fn store_text(field: &mut [u8], text: &str) {
    (field.iter_mut().zip(text.bytes())).for_each(|(to, byte)| *to = byte);
}

fn read_text(field: &[u8]) -> String {
    printable(String::from_utf8_lossy(field).trim_end_matches('\0'))
}

impl Introduction {
    pub fn new(name: &str, members: &[IpAddr]) -> Self {
        let mut introduction = Self {
            members: members.len() as u8,
            addresses: all_to_wire(members),
            ..Self::new_zeroed()
        };
        store_text(&mut introduction.name, name);
        introduction
    }

    pub fn add_standby(&mut self, name: &str, address: IpAddr, number: usize) {
        let nth = usize::from(self.standbys);
        [self.addresses[usize::from(self.members) + nth]] = all_to_wire(&[address]);
        self.standby_numbers[nth] = number as u8;
        store_text(&mut self.standby_names[nth], name);
        self.standbys += 1;
    }

    /// Each one's address and number.
    pub fn standbys(&self) -> impl Iterator<Item = (IpAddr, usize)> {
        let all = all_from_wire(&self.addresses, self.members + self.standbys);
        let addresses = all.into_iter().skip(self.members.into());
        addresses.zip(self.standby_numbers.map(usize::from))
    }

    pub fn sign(&mut self, who: &Who) {
        self.rank = who.rank.map_or(0, |rank| rank.wrapping_add(1)).into();
        self.pid = who.pid.into();
    }

    pub fn who(&self) -> Who {
        Who {
            rank: self.rank.get().checked_sub(1),
            host: shortened(&self.nics().host),
            pid: self.pid.get(),
        }
    }

    /// For log lines: its name, and its rank if it has one.
    pub fn title(&self) -> String {
        let rank = self.who().rank.map(|rank| format!(" (rank {rank})"));
        self.name() + &rank.unwrap_or_default()
    }

    pub fn nics(&self) -> Nics {
        let name = self.name();
        let (host, device) = name.split_once('/').unwrap_or((&name, ""));
        let standbys = self.standby_names.iter().take(self.standbys.into());
        Nics {
            host: host.into(),
            device: device.into(),
            own: self.members.into(),
            standbys: standbys.map(|name| read_text(name)).collect(),
        }
    }

    /// Where each member's lanes come from.
    pub fn addresses(&self) -> Vec<IpAddr> {
        all_from_wire(&self.addresses, self.members)
    }

    /// The end's host and device.
    pub fn name(&self) -> String {
        read_text(&self.name)
    }

    pub fn listener(&self, member: usize) -> SocketAddr {
        self.listeners[member].into()
    }

    pub fn size(&self) -> Size {
        let (lanes, depth) = (self.all_lanes(), self.depth.get().into());
        Size {
            first: self.lanes.into(),
            shape: Shape { lanes, depth },
        }
    }

    pub fn all_lanes(&self) -> usize {
        usize::from(self.lanes) + usize::from(self.spare_lanes)
    }

    pub(super) fn decode(body: &[u8]) -> Option<Self> {
        Self::read_from_bytes(body).ok().filter(Self::is_valid)
    }

    fn is_valid(&self) -> bool {
        self.members > 0
            && usize::from(self.members) + usize::from(self.standbys) <= MAX_MEMBERS
            && self.lanes > 0
            && self.all_lanes() <= MAX_LANES
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_introduction_is_whole_and_within_the_limits() {
        let mut hello = Introduction::new("a", &[IpAddr::from([127, 0, 0, 1])]);
        (hello.lanes, hello.spare_lanes) = (4, 12);
        let lanes = |body: &[u8]| Introduction::decode(body).map(|hello| hello.all_lanes());
        let decoded =
            [0, 1].map(|short| lanes(&hello.as_bytes()[..size_of::<Introduction>() - short]));
        assert_eq!(decoded, [Some(16), None]);
        hello.spare_lanes = 125;
        assert_eq!(lanes(hello.as_bytes()), None);
    }
}

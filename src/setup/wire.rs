//! What set-up puts on the wire. Numbers are little-endian.
//!
//! The handle, the greeting, the frame header and `Refusal` never change, so that any two versions
//! can find out whether they can talk. Here a frame of an unknown kind is skipped, and one that does
//! not end in text may grow. Any change to what lanes carry needs a new version.

use std::net::{IpAddr, Ipv6Addr, SocketAddr};

use zerocopy::little_endian::{U16, U32};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes, KnownLayout};

use crate::error::{Result, error};
use crate::limits::{MAX_LANES, MAX_MEMBERS};
use crate::transport::verbs::LaneAddress;
use crate::transport::{LaneId, Note};

const MAGIC: [u8; 8] = *b"braid\r\n\0";

/// The wire versions that this build speaks.
pub const VERSIONS: std::ops::RangeInclusive<u16> = 1..=1;

/// Whoever holds it may reach one listener or one half of a connection.
pub type Token = [u8; 16];

/// IPv4 is mapped, as in a GID.
type WireIp = [u8; 16];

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
fn all_to_wire<const N: usize>(addresses: &[IpAddr]) -> [WireIp; N] {
    std::array::from_fn(|index| {
        addresses
            .get(index)
            .copied()
            .map(to_wire)
            .unwrap_or_default()
    })
}

fn all_from_wire(addresses: &[WireIp], count: u8) -> Vec<IpAddr> {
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

/// What a sender needs to reach a listener. Carry its bytes by any private means.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct Handle {
    magic: [u8; 8],
    pub(super) newest_version: U16,
    pub(super) door: WireAddress,
    pub(super) members: u8,
    reserved: [u8; 3],
    pub(super) token: Token,
    /// Always zero: NCCL's socket transport, given this handle by mistake, resumes from here.
    zero: [u8; 16],
    /// Of the first members.
    addresses: [WireIp; 2],
}

impl Handle {
    pub const BYTES: usize = 96;

    pub(super) fn new(door: SocketAddr, members: &[IpAddr], token: Token) -> Self {
        let newest_version = (*VERSIONS.end()).into();
        Self {
            magic: MAGIC,
            newest_version,
            door: door.into(),
            members: members.len() as u8,
            addresses: all_to_wire(members),
            token,
            ..Self::new_zeroed()
        }
    }

    pub(super) fn addresses(&self) -> Vec<IpAddr> {
        all_from_wire(&self.addresses, self.members)
    }

    pub fn to_bytes(self) -> [u8; Self::BYTES] {
        zerocopy::transmute!(self)
    }

    pub fn from_bytes(bytes: [u8; Self::BYTES]) -> Result<Self> {
        let handle: Self = zerocopy::transmute!(bytes);
        if handle.magic != MAGIC {
            return Err(error!(
                InvalidArgument,
                "the peer's handle is not braid's: the peer may have fallen back to another transport; \
                 check NCCL_NET_PLUGIN and the library's path on its machine"
            ));
        }
        Ok(handle)
    }
}

/// Why a stream was opened.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Purpose {
    /// The set-up socket of a new connection.
    Connect,
    /// In place of a set-up socket that was lost.
    Relink,
    Lane(LaneId),
}

/// The first bytes of every stream.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct Greeting {
    magic: [u8; 8],
    pub version: U16,
    purpose: u8,
    lane: u8,
    epoch: U32,
    pub token: Token,
}

impl Greeting {
    pub fn new(version: u16, token: Token, purpose: Purpose) -> Self {
        let (purpose, id) = match purpose {
            Purpose::Connect => (0, None),
            Purpose::Relink => (1, None),
            Purpose::Lane(id) => (2, Some(id)),
        };
        let (lane, epoch) = id.map_or((0, 0), |id| (id.lane as u8, id.epoch));
        Self {
            magic: MAGIC,
            version: version.into(),
            purpose,
            lane,
            epoch: epoch.into(),
            token,
        }
    }

    /// Whether a greeting can begin with these bytes.
    pub fn may_begin(bytes: &[u8]) -> bool {
        bytes
            .iter()
            .zip(MAGIC)
            .all(|(&byte, expected)| byte == expected)
    }

    pub fn purpose(&self) -> Option<Purpose> {
        match self.purpose {
            0 => Some(Purpose::Connect),
            1 => Some(Purpose::Relink),
            2 => Some(Purpose::Lane(LaneId {
                lane: self.lane.into(),
                epoch: self.epoch.get(),
            })),
            _ => None,
        }
    }
}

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

/// What each end says of itself: the sender with what it wants, the receiver with what is agreed.
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct Introduction {
    pub medium: u8,
    pub failover: u8,
    pub members: u8,
    pub lanes: u8,
    pub depth: U16,
    /// For streams to this end.
    pub token: Token,
    /// One for each member.
    pub doors: [WireAddress; MAX_MEMBERS],
    addresses: [WireIp; MAX_MEMBERS],
    name: [u8; 128],
    /// More lanes that the sender may build later. The first release ends before it, which means 0.
    pub spare_lanes: u8,
}

impl Introduction {
    pub fn new(name: &str, members: &[IpAddr]) -> Self {
        let mut introduction = Self {
            members: members.len() as u8,
            addresses: all_to_wire(members),
            ..Self::new_zeroed()
        };
        introduction
            .name
            .iter_mut()
            .zip(name.bytes())
            .for_each(|(to, byte)| *to = byte);
        introduction
    }

    /// Where each member's lanes come from.
    pub fn addresses(&self) -> Vec<IpAddr> {
        all_from_wire(&self.addresses, self.members)
    }

    /// The end's host and device.
    pub fn name(&self) -> String {
        printable(&self.name)
    }

    pub fn all_lanes(&self) -> usize {
        usize::from(self.lanes) + usize::from(self.spare_lanes)
    }

    fn decode(body: &[u8]) -> Option<Self> {
        prefix(&[body, &[0]].concat()).filter(Self::is_valid)
    }

    fn is_valid(&self) -> bool {
        (1..=MAX_MEMBERS).contains(&self.members.into())
            && self.lanes > 0
            && self.all_lanes() <= MAX_LANES
    }
}

/// A peer's text goes into our log, where it must stay on one line.
fn printable(bytes: &[u8]) -> String {
    String::from_utf8_lossy(bytes)
        .chars()
        .filter(|c| !c.is_control())
        .collect()
}

/// One end of a verbs lane.
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct LaneEnd {
    id: WireLaneId,
    /// The member of the other end's device that it is meant for.
    pub for_member: U32,
    pub address: LaneAddress,
}

impl LaneEnd {
    pub fn new(id: LaneId, for_member: usize, address: LaneAddress) -> Self {
        Self {
            id: id.into(),
            for_member: (for_member as u32).into(),
            address,
        }
    }

    pub fn id(&self) -> LaneId {
        self.id.into()
    }
}

#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
struct WireLaneId {
    lane: U32,
    epoch: U32,
}

impl From<LaneId> for WireLaneId {
    fn from(id: LaneId) -> Self {
        Self {
            lane: (id.lane as u32).into(),
            epoch: id.epoch.into(),
        }
    }
}

impl From<WireLaneId> for LaneId {
    fn from(id: WireLaneId) -> Self {
        Self {
            lane: id.lane.get() as usize,
            epoch: id.epoch.get(),
        }
    }
}

/// What a set-up socket carries after its greeting: a length, a kind, and a body.
#[derive(Clone, Debug)]
pub enum Frame {
    Hello(Introduction),
    Welcome(Introduction),
    /// The receiver will not have this connection, and why.
    Refusal(String),
    /// Nobody here has the greeting's token.
    Unknown,
    /// Answers a stream that replaces the set-up socket.
    Adopted,
    Offer(LaneEnd),
    Answer(LaneEnd),
    /// The receiver cannot build this lane. If the cause is `passing`, the offer may be made again.
    Decline {
        id: LaneId,
        passing: bool,
        why: String,
    },
    /// The sender has the lanes that it will start with.
    Established,
    Note(Note),
}

const FRAME_HEADER: usize = 4;
const MAX_BODY: usize = 2048;

impl Frame {
    pub fn encode(&self, into: &mut Vec<u8>) {
        let (kind, mut body): (u16, Vec<u8>) = match self {
            Self::Hello(introduction) => (1, introduction.as_bytes().into()),
            Self::Welcome(introduction) => (2, introduction.as_bytes().into()),
            Self::Refusal(why) => (3, why.as_bytes().into()),
            Self::Unknown => (4, Vec::new()),
            Self::Adopted => (5, Vec::new()),
            Self::Offer(end) => (6, end.as_bytes().into()),
            Self::Answer(end) => (7, end.as_bytes().into()),
            Self::Decline { id, passing, why } => (
                8,
                [
                    WireLaneId::from(*id).as_bytes(),
                    passing.as_bytes(),
                    why.as_bytes(),
                ]
                .concat(),
            ),
            Self::Established => (9, Vec::new()),
            Self::Note(note) => (10, note.encode().into()),
        };
        body.truncate(MAX_BODY);
        into.extend(
            [body.len() as u16, kind]
                .map(u16::to_le_bytes)
                .as_flattened(),
        );
        into.extend(body);
    }

    /// Takes the whole frames from the front of `bytes`. `None` if they cannot be frames.
    pub fn decode_all(bytes: &mut &[u8], into: &mut Vec<Self>) -> Option<()> {
        while let Ok(([length, kind], rest)) = <[U16; FRAME_HEADER / 2]>::read_from_prefix(bytes) {
            let length = Some(usize::from(length.get())).filter(|&length| length <= MAX_BODY)?;
            let Some((body, rest)) = rest.split_at_checked(length) else {
                break;
            };
            *bytes = rest;
            let introduction = || Introduction::decode(body);
            into.push(match kind.get() {
                1 => Self::Hello(introduction()?),
                2 => Self::Welcome(introduction()?),
                3 => Self::Refusal(printable(body)),
                4 => Self::Unknown,
                5 => Self::Adopted,
                6 => Self::Offer(prefix(body)?),
                7 => Self::Answer(prefix(body)?),
                8 => {
                    let (id, rest) = WireLaneId::read_from_prefix(body).ok()?;
                    let (&passing, why) = rest.split_first()?;
                    Self::Decline {
                        id: id.into(),
                        passing: passing != 0,
                        why: printable(why),
                    }
                }
                9 => Self::Established,
                10 => match Note::decode(body) {
                    Some(note) => Self::Note(note),
                    None => continue,
                },
                _ => continue,
            });
        }
        Some(())
    }
}

fn prefix<T: FromBytes>(body: &[u8]) -> Option<T> {
    T::read_from_prefix(body).ok().map(|(value, _)| value)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_frozen_layouts_have_not_moved() {
        let door: SocketAddr = "192.0.2.1:4660".parse().unwrap();
        let handle = Handle::new(door, &[door.ip(); 2], [7; 16]).to_bytes();
        assert_eq!(handle[..10], *b"braid\r\n\0\x01\0");
        assert_eq!(handle[20..29], [0xff, 0xff, 192, 0, 2, 1, 0x34, 0x12, 2]);
        assert_eq!(handle[32..48], [7; 16]);
        assert_eq!(
            SocketAddr::from(Handle::from_bytes(handle).unwrap().door),
            door
        );
        let greeting = Greeting::new(1, [7; 16], Purpose::Lane(LaneId { lane: 3, epoch: 4 }));
        assert_eq!(
            greeting.as_bytes()[8..],
            [&[1, 0, 2, 3, 4, 0, 0, 0][..], &[7; 16]].concat()
        );
    }

    /// Both ends must agree on these, and they are never exchanged.
    #[test]
    fn version_1_has_not_changed() {
        use std::mem::offset_of;

        use crate::limits::{MAX_GROUP, MAX_REQUESTS};
        use crate::transport::{FIRST_CREDIT, WINDOW_BYTES, WINDOW_MESSAGES};

        assert_eq!(
            [
                MAX_LANES,
                MAX_MEMBERS,
                MAX_GROUP,
                MAX_REQUESTS,
                WINDOW_MESSAGES
            ],
            [128, 4, 8, 256, 256]
        );
        assert_eq!([FIRST_CREDIT, WINDOW_BYTES], [0xffff_fe0b, 131_072]);
        let offsets = [
            offset_of!(Introduction, token),
            offset_of!(Introduction, addresses),
            offset_of!(Introduction, name),
            offset_of!(Introduction, spare_lanes),
        ];
        assert_eq!(
            (offsets, size_of::<Introduction>(), size_of::<LaneEnd>()),
            ([6, 94, 158, 286], 287, 72)
        );
        let mut wire = Vec::new();
        Frame::Note(Note::Count(LaneId { lane: 3, epoch: 4 }, 9)).encode(&mut wire);
        assert_eq!(
            wire[..20],
            [80, 0, 10, 0, 5, 3, 0, 0, 4, 0, 0, 0, 9, 0, 0, 0, 0, 0, 0, 0]
        );
    }

    #[test]
    fn an_introduction_of_the_first_release_has_no_spare_lanes() {
        let mut hello = Introduction::new("a", &[IpAddr::from([127, 0, 0, 1])]);
        (hello.lanes, hello.spare_lanes) = (4, 12);
        let lanes = |body: &[u8]| Introduction::decode(body).map(|hello| hello.all_lanes());
        let decoded = [287, 286, 285].map(|length| lanes(&hello.as_bytes()[..length]));
        assert_eq!(decoded, [Some(16), Some(4), None]);
        hello.spare_lanes = 125;
        assert_eq!(lanes(hello.as_bytes()), None);
    }

    #[test]
    fn another_transports_handle_is_named_as_such() {
        let why = Handle::from_bytes([2; Handle::BYTES]).err().unwrap();
        assert!(why.to_string().contains("not braid's"), "{why}");
    }

    #[test]
    fn frames_wait_for_their_end_and_unknown_ones_are_skipped() {
        let mut wire = vec![1, 0, 99, 0, 42];
        Frame::Refusal("no\nroom".into()).encode(&mut wire);
        let (mut frames, mut short) = (Vec::new(), &wire[..wire.len() - 1]);
        assert_eq!(Frame::decode_all(&mut short, &mut frames), Some(()));
        assert_eq!((frames.len(), short.len()), (0, wire.len() - 6));
        assert_eq!(Frame::decode_all(&mut &wire[..], &mut frames), Some(()));
        assert!(matches!(&frames[..], [Frame::Refusal(why)] if why == "noroom"));
        assert_eq!(
            Frame::decode_all(&mut &b"GET / HTTP/1.1"[..], &mut frames),
            None
        );
    }
}

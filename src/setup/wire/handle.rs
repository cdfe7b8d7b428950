//! How a stream finds a listener or a half, and says why it has come.

use std::net::{IpAddr, SocketAddr};

use zerocopy::little_endian::{U16, U32};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes, KnownLayout};

use super::address::{WireAddress, WireIp, all_from_wire, all_to_wire};
use crate::error::{Result, error};
use crate::proto::LaneId;

/// Both ends must speak the same.
pub const VERSION: u16 = 4;

/// Whoever holds it may reach one listener, set-up socket or half of a connection.
pub type Token = [u8; 16];

const MAGIC: [u8; 8] = *b"braid\r\n\0";

/// What a sender needs to reach a listener. Carry its bytes by any private means.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct Handle {
    magic: [u8; 8],
    version: U16,
    listener: WireAddress,
    pub(in crate::setup) members: u8,
    reserved: [u8; 3],
    pub(in crate::setup) token: Token,
    /// Always zero: NCCL's socket transport, given this handle by mistake, resumes from here.
    zero: [u8; 16],
    /// Of the first members.
    addresses: [WireIp; 2],
    /// On another interface. Port 0 if there is none.
    second_listener: WireAddress,
}

impl Handle {
    /// The length of [`Self::to_bytes`].
    pub const BYTES: usize = 114;

    pub(in crate::setup) fn new(
        listeners: &[SocketAddr],
        members: &[IpAddr],
        token: Token,
    ) -> Self {
        let listener = |nth: usize| {
            listeners
                .get(nth)
                .map_or(WireAddress::new_zeroed(), |&it| it.into())
        };
        Self {
            magic: MAGIC,
            version: VERSION.into(),
            listener: listener(0),
            second_listener: listener(1),
            members: members.len() as u8,
            addresses: all_to_wire(members),
            token,
            ..Self::new_zeroed()
        }
    }

    /// There is at least one.
    pub(in crate::setup) fn listeners(&self) -> impl Iterator<Item = WireAddress> {
        let second = Some(self.second_listener).filter(|&it| SocketAddr::from(it).port() != 0);
        std::iter::once(self.listener).chain(second)
    }

    pub(in crate::setup) fn addresses(&self) -> Vec<IpAddr> {
        all_from_wire(&self.addresses, self.members)
    }

    /// The form in which it travels to the sender.
    pub fn to_bytes(self) -> [u8; Self::BYTES] {
        zerocopy::transmute!(self)
    }

    /// Refuses bytes that are not a handle of braid's.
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
    /// A new set-up socket.
    Connect,
    /// In place of a set-up socket's stream that was lost.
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
    pub fn new(token: Token, purpose: Purpose) -> Self {
        let (purpose, id) = match purpose {
            Purpose::Connect => (0, None),
            Purpose::Relink => (1, None),
            Purpose::Lane(id) => (2, Some(id)),
        };
        let (lane, epoch) = id.map_or((0, 0), |id| (id.lane as u8, id.epoch));
        Self {
            magic: MAGIC,
            version: VERSION.into(),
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_frozen_layouts_have_not_moved() {
        let listener: SocketAddr = "192.0.2.1:4660".parse().unwrap();
        let handle = Handle::new(&[listener], &[listener.ip(); 2], [7; 16]).to_bytes();
        assert_eq!(handle[..10], *b"braid\r\n\0\x04\0");
        assert_eq!(handle[20..29], [0xff, 0xff, 192, 0, 2, 1, 0x34, 0x12, 2]);
        assert_eq!(handle[32..48], [7; 16]);
        assert_eq!(
            SocketAddr::from(Handle::from_bytes(handle).unwrap().listener),
            listener
        );
        let greeting = Greeting::new([7; 16], Purpose::Lane(LaneId { lane: 3, epoch: 4 }));
        assert_eq!(
            greeting.as_bytes()[8..],
            [&[4, 0, 2, 3, 4, 0, 0, 0][..], &[7; 16]].concat()
        );
    }

    #[test]
    fn another_transports_handle_is_named_as_such() {
        let why = Handle::from_bytes([2; Handle::BYTES]).err().unwrap();
        assert!(why.to_string().contains("not braid's"), "{why}");
    }
}

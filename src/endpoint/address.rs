//! Addresses, and the table that turns them into peers.

use std::collections::HashMap;
use std::fmt;

use zerocopy::little_endian::U16;
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use super::MAX_CONTEXTS;
use super::serial::next_serial;
use crate::error::{Result, error};
use crate::setup::Handle;

const MAGIC: [u8; 8] = *b"braid-ep";

/// Of all that endpoints say to each other. Each end of a connection reads the other's address,
/// and refuses any other version.
const VERSION: u16 = 2;

#[derive(Clone, Copy, PartialEq, Eq, Hash, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
struct Layout {
    magic: [u8; 8],
    /// In this place in every version, so that a refusal can name it.
    version: U16,
    contexts: U16,
    handle: [u8; Handle::BYTES],
}

/// What a peer needs to reach an endpoint. Whoever holds it may connect, so carry its bytes by a
/// private means.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Address(Layout);

impl Address {
    /// The length of [`Self::to_bytes`].
    pub const BYTES: usize = size_of::<Layout>();

    pub(super) fn new(handle: Handle, contexts: usize) -> Self {
        Self(Layout {
            magic: MAGIC,
            version: VERSION.into(),
            contexts: (contexts as u16).into(),
            handle: handle.to_bytes(),
        })
    }

    pub(super) fn handle(&self) -> Result<Handle> {
        Handle::from_bytes(self.0.handle)
    }

    /// How many contexts its endpoint has.
    pub fn contexts(&self) -> usize {
        self.0.contexts.get().into()
    }

    /// The form in which it travels to another process.
    pub fn to_bytes(self) -> [u8; Self::BYTES] {
        zerocopy::transmute!(self.0)
    }

    /// Refuses bytes that [`Self::to_bytes`] did not make, or made for another version of the protocol.
    pub fn from_bytes(bytes: &[u8]) -> Result<Self> {
        if let Some(&version) = bytes.strip_prefix(&MAGIC).and_then(<[u8]>::first_chunk)
            && let theirs = u16::from_le_bytes(version)
            && theirs != VERSION
        {
            return Err(error!(
                InvalidUsage,
                "the endpoint speaks version {theirs} of braid's protocol, and this process version {VERSION}; run one release on all ranks"
            ));
        }
        let address = Layout::read_from_bytes(bytes).map(Self).map_err(|_| {
            error!(
                InvalidArgument,
                "an endpoint's address has {} bytes, not {}",
                Self::BYTES,
                bytes.len()
            )
        })?;
        let is_whole = address.0.magic == MAGIC
            && (1..=MAX_CONTEXTS).contains(&address.contexts())
            && address.handle().is_ok();
        is_whole
            .then_some(address)
            .ok_or_else(|| error!(InvalidArgument, "the bytes are not an endpoint's address"))
    }
}

/// Leaves out the token.
impl fmt::Debug for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Address")
            .field("contexts", &self.contexts())
            .finish_non_exhaustive()
    }
}

/// An entry in one endpoint's address table.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Peer {
    table: u32,
    index: u32,
}

impl Peer {
    /// One of its contexts. The index is checked when it is used.
    pub fn context(self, context: usize) -> PeerContext {
        PeerContext {
            peer: self,
            context,
        }
    }

    pub(super) fn index(self) -> usize {
        self.index as usize
    }
}

/// Where an operation goes, or where a message came from.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct PeerContext {
    /// The endpoint.
    pub peer: Peer,
    /// The index of the context within it.
    pub context: usize,
}

impl fmt::Display for PeerContext {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "context {} of peer {}", self.context, self.peer.index)
    }
}

pub(super) struct Table {
    serial: u32,
    addresses: Vec<Address>,
    peers: HashMap<Address, Peer>,
}

impl Table {
    pub fn new() -> Self {
        Self {
            serial: next_serial(),
            addresses: Vec::new(),
            peers: HashMap::new(),
        }
    }

    pub fn insert(&mut self, address: &Address) -> Peer {
        *self.peers.entry(*address).or_insert_with(|| {
            self.addresses.push(*address);
            Peer {
                table: self.serial,
                index: self.addresses.len() as u32 - 1,
            }
        })
    }

    pub fn resolve(&self, to: PeerContext) -> Result<Address> {
        let address = self.addresses.get(to.peer.index());
        match address.filter(|_| to.peer.table == self.serial) {
            Some(address) if to.context < address.contexts() => Ok(*address),
            Some(address) => Err(error!(
                InvalidArgument,
                "there is no {to}, which has {} contexts",
                address.contexts()
            )),
            None => Err(error!(
                InvalidArgument,
                "the peer is from another endpoint's address table"
            )),
        }
    }
}

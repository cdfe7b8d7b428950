//! Regions that peers may reach, and the keys that name them.

use std::fmt;

use super::Region;
use super::region::Part;
use super::wire::Refusal;
use crate::error::{Result, error};

/// What peers may do to an exposed region. A fetching atomic that changes it needs both rights.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Access {
    /// Get from it.
    Read,
    /// Put into it, and change it by atomics that fetch nothing.
    Write,
    /// Everything.
    ReadWrite,
}

/// Lets a peer reach one exposed region of one endpoint. It is random, so it cannot be guessed.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Key {
    pub(super) secret: u64,
    pub(super) on_gpu: bool,
}

impl Key {
    /// The length of [`Self::to_bytes`].
    pub const BYTES: usize = 16;

    const MAGIC: [u8; 7] = *b"braid-k";

    /// A place in its region. The offset is checked by the region's endpoint.
    pub fn at(self, offset: usize) -> Place {
        Place { key: self, offset }
    }

    /// The form in which it travels to another process.
    pub fn to_bytes(self) -> [u8; Self::BYTES] {
        let mut bytes = [self.on_gpu.into(); Self::BYTES];
        bytes[..7].copy_from_slice(&Self::MAGIC);
        bytes[8..].copy_from_slice(&self.secret.to_le_bytes());
        bytes
    }

    /// Refuses bytes that do not have the form of [`Self::to_bytes`].
    pub fn from_bytes(bytes: &[u8]) -> Result<Self> {
        let read = || {
            let (&on_gpu, secret) = bytes.strip_prefix(&Self::MAGIC)?.split_first()?;
            Some(Self {
                secret: u64::from_le_bytes(secret.try_into().ok()?),
                on_gpu: on_gpu != 0,
            })
        };
        let length = bytes.len();
        read().ok_or_else(|| error!(InvalidArgument, "the {length} bytes are not a region's key"))
    }
}

/// Leaves out the secret.
impl fmt::Debug for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Key").finish_non_exhaustive()
    }
}

/// Where a put, a get or an atomic begins in a peer's region; see [`Key::at`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Place {
    pub(super) key: Key,
    pub(super) offset: usize,
}

/// Each context has a copy, so that serving takes no lock that another needs.
#[derive(Default)]
pub(super) struct Exposures(std::collections::BTreeMap<u64, (Region, Access)>);

impl Exposures {
    pub fn insert(&mut self, secret: u64, region: Region, access: Access) {
        self.0.insert(secret, (region, access));
    }

    pub fn remove(&mut self, secret: u64) {
        self.0.remove(&secret);
    }

    pub fn open(
        &self,
        secret: u64,
        offset: u64,
        length: u64,
        needed: Access,
    ) -> std::result::Result<Part, Refusal> {
        let (region, access) = self.0.get(&secret).ok_or(Refusal::UnknownKey)?;
        if ![needed, Access::ReadWrite].contains(access) {
            return Err(Refusal::Forbidden);
        }
        Part::within(region, offset, length).ok_or(Refusal::OutOfRange)
    }
}

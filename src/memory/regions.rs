//! The registrations of one connection.

use std::num::NonZeroU64;
use std::sync::atomic::{AtomicU32, Ordering};

use arrayvec::ArrayVec;

use super::{Lease, Span};
use crate::error::{Error, Result, error};
use crate::limits::{MAX_MEMBERS, MAX_MESSAGE};

/// A memory key for each member of a device: local keys on a send half, remote on a receive half.
pub type Keys = [u32; MAX_MEMBERS];

/// Names a registration on the connection that made it. Any other value is refused.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RegionId(pub NonZeroU64);

/// A range of the host's that has been checked against its registration.
#[derive(Clone, Copy, Debug, Default)]
pub struct Buffer {
    pub span: Span,
    pub keys: Keys,
    /// `None` if the buffer is empty.
    pub region: Option<RegionId>,
}

pub struct Registered {
    start: u64,
    length: u64,
    on_gpu: bool,
    keys: Keys,
    _leases: ArrayVec<Lease, MAX_MEMBERS>,
}

impl Registered {
    /// `leases` has one entry for each member of a verbs device, and none on TCP.
    ///
    /// # Safety
    /// The range stays valid until it is deregistered, and transfers may use it meanwhile.
    pub unsafe fn new(
        start: u64,
        length: u64,
        on_gpu: bool,
        leases: ArrayVec<Lease, MAX_MEMBERS>,
    ) -> Self {
        let keys = std::array::from_fn(|member| leases.get(member).map_or(0, Lease::key));
        Self {
            start,
            length,
            on_gpu,
            keys,
            _leases: leases,
        }
    }
}

/// An id is a slot below a serial number that is unique in the process, so neither a stale id nor
/// another connection's passes for a live one.
#[derive(Default)]
pub struct Regions {
    slots: Vec<Option<(RegionId, Registered)>>,
    free: Vec<u32>,
}

impl Regions {
    pub fn insert(&mut self, registered: Registered) -> RegionId {
        static SERIAL: AtomicU32 = AtomicU32::new(0);
        const MARK: NonZeroU64 = NonZeroU64::new(1 << 62).unwrap();
        let slot = self.free.pop().unwrap_or_else(|| {
            self.slots.push(None);
            self.slots.len() as u32 - 1
        });
        let serial = u64::from(SERIAL.fetch_add(1, Ordering::Relaxed) % (1 << 30));
        let id = RegionId(MARK | serial << 32 | u64::from(slot));
        self.slots[slot as usize] = Some((id, registered));
        id
    }

    #[inline]
    fn get(&self, id: RegionId) -> Result<&Registered> {
        match self.slots.get(id.0.get() as u32 as usize) {
            Some(Some((current, registered))) if *current == id => Ok(registered),
            _ => Err(unknown_region()),
        }
    }

    pub fn remove(&mut self, id: RegionId) -> Result<Registered> {
        let slot = id.0.get() as u32;
        let entry = self
            .slots
            .get_mut(slot as usize)
            .and_then(|e| e.take_if(|e| e.0 == id));
        let (_, registered) = entry.ok_or_else(unknown_region)?;
        self.free.push(slot);
        Ok(registered)
    }

    /// An empty buffer needs no registration.
    #[inline(always)]
    pub fn check(&self, id: Option<RegionId>, address: u64, length: usize) -> Result<Buffer> {
        let registered = id.map(|id| self.get(id)).transpose()?;
        if length == 0 {
            return Ok(Buffer::default());
        }
        let covers = |region: &&Registered| {
            let offset = address.wrapping_sub(region.start);
            length <= MAX_MESSAGE
                && offset <= region.length
                && length as u64 <= region.length - offset
        };
        match registered.filter(covers) {
            Some(region) => {
                // SAFETY: the range is within one that `Registered::new` was promised, and a
                // connection stops its lanes before it gives up a region that a transfer uses.
                let span = unsafe { Span::new(address, length as u32) }.placed(region.on_gpu);
                Ok(Buffer {
                    span,
                    keys: region.keys,
                    region: id,
                })
            }
            None => Err(not_covered(registered, address, length)),
        }
    }
}

#[cold]
fn unknown_region() -> Error {
    error!(
        InvalidArgument,
        "the memory handle is stale or belongs to another connection"
    )
}

#[cold]
fn not_covered(region: Option<&Registered>, address: u64, length: usize) -> Error {
    match region {
        _ if length > MAX_MESSAGE => {
            error!(
                InvalidArgument,
                "a message of {length} bytes is over the limit of {MAX_MESSAGE}"
            )
        }
        None => error!(
            InvalidArgument,
            "a buffer of {length} bytes has no memory handle"
        ),
        Some(Registered {
            start,
            length: registered,
            ..
        }) => error!(
            InvalidArgument,
            "{length} bytes at {address:#x} are not within the {registered} registered at {start:#x}"
        ),
    }
}

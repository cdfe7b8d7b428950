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

#[derive(Default)]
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
    slots: Vec<Slot>,
    free: Vec<u32>,
}

struct Slot {
    /// 0 while it is vacant, and then its range is empty.
    id: u64,
    registered: Registered,
}

impl Regions {
    #[inline(always)]
    pub fn insert(&mut self, registered: Registered) -> RegionId {
        static SERIAL: AtomicU32 = AtomicU32::new(0);
        const MARK: NonZeroU64 = NonZeroU64::new(1 << 62).unwrap();
        let index = self.free.pop().unwrap_or(self.slots.len() as u32);
        let serial = u64::from(SERIAL.fetch_add(1, Ordering::Relaxed) % (1 << 30));
        let id = RegionId(MARK | serial << 32 | u64::from(index));
        let slot = Slot {
            id: id.0.get(),
            registered,
        };
        match self.slots.get_mut(index as usize) {
            Some(vacant) => *vacant = slot,
            None => self.slots.push(slot),
        }
        id
    }

    #[inline(always)]
    fn get(&self, id: u64) -> Option<&Registered> {
        let slot = self.slots.get(id as u32 as usize)?;
        (slot.id == id).then_some(&slot.registered)
    }

    #[inline]
    pub fn remove(&mut self, id: RegionId) -> Result<Registered> {
        let index = id.0.get() as u32;
        let slot = self
            .slots
            .get_mut(index as usize)
            .filter(|slot| slot.id == id.0.get());
        let slot = slot.ok_or_else(unknown_region)?;
        slot.id = 0;
        self.free.push(index);
        Ok(std::mem::take(&mut slot.registered))
    }

    /// A buffer that is not empty and is covered by its registration.
    #[inline(always)]
    pub fn find(&self, id: Option<RegionId>, address: u64, length: usize) -> Option<Buffer> {
        let region = self.get(id.map_or(0, |id| id.0.get()))?;
        let room = region
            .length
            .checked_sub(address.wrapping_sub(region.start))?;
        (length.wrapping_sub(1) < MAX_MESSAGE && length as u64 <= room).then(|| Buffer {
            // SAFETY: the range is within one that `Registered::new` was promised, and a
            // connection stops its lanes before it gives up a region that a transfer uses.
            span: unsafe { Span::new(address, length as u32) }.placed(region.on_gpu),
            keys: region.keys,
            region: id,
        })
    }

    /// An empty buffer needs no registration.
    #[inline(always)]
    pub fn check(&self, id: Option<RegionId>, address: u64, length: usize) -> Result<Buffer> {
        if let Some(buffer) = self.find(id, address, length) {
            return Ok(buffer);
        }
        let registered = id
            .map(|id| self.get(id.0.get()).ok_or_else(unknown_region))
            .transpose()?;
        match length {
            0 => Ok(Buffer::default()),
            _ => Err(not_covered(registered, address, length)),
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

//! The registrations of one connection.

use std::num::NonZeroU64;
use std::sync::atomic::{AtomicU32, Ordering};

use arrayvec::ArrayVec;

use super::cache::Lease;
use super::span::{Kind, Span};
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
    kind: Kind,
    keys: Keys,
    leases: ArrayVec<Lease, MAX_MEMBERS>,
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
            kind: if on_gpu { Kind::Gpu } else { Kind::Plain },
            keys,
            leases,
        }
    }

    /// Waits for firmware. After an error a NIC may still reach the range.
    #[inline]
    pub fn release(&mut self) -> Result<()> {
        let mut outcome = Ok(());
        while let Some(mut lease) = self.leases.pop() {
            outcome = outcome.and(lease.release());
        }
        outcome
    }
}

/// An id is a slot below a serial number that is unique in the process, so neither a stale id nor
/// another connection's passes for a live one.
#[derive(Default)]
pub struct Regions {
    slots: Vec<Slot>,
    free: Vec<u32>,
    /// Other threads may write the host memory that is registered from now on.
    pub are_shared: bool,
}

struct Slot {
    /// 0 while it is vacant, and then its range is empty.
    id: u64,
    registered: Registered,
}

impl Regions {
    #[inline]
    pub fn insert(&mut self, mut registered: Registered) -> RegionId {
        static SERIAL: AtomicU32 = AtomicU32::new(0);
        const MARK: NonZeroU64 = NonZeroU64::new(1 << 62).unwrap();
        if self.are_shared && registered.kind == Kind::Plain {
            registered.kind = Kind::Shared;
        }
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

    #[inline]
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

    /// An empty buffer needs no registration.
    ///
    /// # Safety
    /// The buffer is not used after its registration is released.
    #[inline]
    pub unsafe fn check(
        &self,
        id: Option<RegionId>,
        address: u64,
        length: usize,
    ) -> Result<Buffer> {
        let region = id.and_then(|id| self.get(id.0.get()));
        let covers = |region: &&Registered| {
            let room = region
                .length
                .checked_sub(address.wrapping_sub(region.start));
            (1..=MAX_MESSAGE).contains(&length) && room.is_some_and(|room| length as u64 <= room)
        };
        match region.filter(covers) {
            Some(region) => Ok(Buffer {
                // SAFETY: the range is within one that `Registered::new` was promised.
                span: unsafe { Span::placed(address, length as u32, region.kind) },
                keys: region.keys,
                region: id,
            }),
            None if id.is_some() && region.is_none() => Err(unknown_region()),
            None if length == 0 => Ok(Buffer::default()),
            None => Err(not_covered(region, address, length)),
        }
    }

    /// Goes on after an error, and returns the first.
    pub fn release(self) -> Result<()> {
        let outcomes = self
            .slots
            .into_iter()
            .map(|mut slot| slot.registered.release());
        outcomes.fold(Ok(()), Result::and)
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

//! The slots of a half's requests.

use std::ops::{Index, IndexMut};

use crate::error::{Error, Result, error};
use crate::limits::MAX_REQUESTS;

/// Names a send or a receive on its connection until a test reports it finished. Any other value
/// is refused.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Request(pub u32);

const MAX_SLOTS: u32 = 1 << 9;

impl Request {
    #[inline]
    pub(crate) fn slot(self) -> u16 {
        (self.0 % MAX_SLOTS) as u16
    }

    /// No receive has this bit, since a receive half has only `MAX_REQUESTS` slots.
    const FLUSH: u32 = MAX_REQUESTS as u32;

    pub(crate) fn of_flush(number: u16) -> Self {
        Self(u32::from(number) << 16 | Self::FLUSH)
    }

    /// For a receive half's request: its number, if it is a flush.
    #[inline]
    pub(crate) fn flush(self) -> Option<u16> {
        (self.0 as u16 == Self::FLUSH as u16).then_some((self.0 >> 16) as u16)
    }
}

pub struct Entry<T> {
    pub value: T,
    /// While the host holds the request, its slot under a generation. Otherwise one more than it
    /// last was, which no request for this slot can equal.
    name: u32,
    /// While it is free, the slot that was freed before it.
    next_free: u16,
}

/// A free slot, which stays free unless it is opened. Its value is as its last user left it.
pub struct Vacancy<'a, T> {
    pub entry: &'a mut Entry<T>,
    free: &'a mut u16,
}

impl<'a, T> Vacancy<'a, T> {
    /// Gives the slot to the host.
    #[inline]
    pub fn open(self) -> (Request, &'a mut T) {
        *self.free = self.entry.next_free;
        self.entry.name = self.entry.name.wrapping_add(MAX_SLOTS - 1);
        (Request(self.entry.name), &mut self.entry.value)
    }
}

/// The slot that was freed last is used first, so a few stay in the cache and the rest untouched.
pub struct Pool<T> {
    entries: Vec<Entry<T>>,
    /// `NO_SLOT` if none is.
    free: u16,
    slots: usize,
}

pub const NO_SLOT: u16 = u16::MAX;

impl<T: Default> Pool<T> {
    pub fn new(slots: usize) -> Self {
        assert!(slots <= MAX_SLOTS as usize);
        Self {
            entries: Vec::with_capacity(slots),
            free: NO_SLOT,
            slots,
        }
    }

    #[inline]
    pub fn vacant(&mut self) -> Option<Vacancy<'_, T>> {
        if usize::from(self.free) >= self.entries.len() {
            self.grow();
        }
        Some(Vacancy {
            entry: self.entries.get_mut(usize::from(self.free))?,
            free: &mut self.free,
        })
    }

    #[cold]
    fn grow(&mut self) {
        if self.entries.len() < self.slots {
            self.free = self.entries.len() as u16;
            self.entries.push(Entry {
                value: T::default(),
                name: u32::from(self.free) + 1,
                next_free: NO_SLOT,
            });
        }
    }

    #[inline]
    pub fn get(&self, slot: u16) -> Option<&T> {
        Some(&self.entries.get(usize::from(slot))?.value)
    }

    #[inline]
    pub fn get_mut(&mut self, slot: u16) -> Option<&mut T> {
        Some(&mut self.entries.get_mut(usize::from(slot))?.value)
    }

    /// Refuses a request that the host does not hold.
    #[inline]
    pub fn find(&self, request: Request) -> Result<&T> {
        match self.entries.get(usize::from(request.slot())) {
            Some(entry) if entry.name == request.0 => Ok(&entry.value),
            _ => Err(stale()),
        }
    }

    /// The host is told that its request has finished, and the slot is free.
    #[inline]
    pub fn finish(&mut self, request: Request) {
        let entry = &mut self.entries[usize::from(request.slot())];
        entry.name = request.0.wrapping_add(1);
        entry.next_free = std::mem::replace(&mut self.free, request.slot());
    }

    /// As `finish`, but the slot stays taken until `free`.
    #[inline]
    pub fn report(&mut self, request: Request) {
        self.entries[usize::from(request.slot())].name = request.0.wrapping_add(1);
    }

    pub fn is_reported(&self, slot: u16) -> bool {
        Request(self.entries[usize::from(slot)].name).slot() != slot
    }

    /// For a slot that is reported.
    #[inline]
    pub fn free(&mut self, slot: u16) {
        self.entries[usize::from(slot)].next_free = std::mem::replace(&mut self.free, slot);
    }

    /// With what each slot last held.
    pub fn all(&self) -> impl Iterator<Item = &T> {
        self.entries.iter().map(|entry| &entry.value)
    }

    /// The requests that the host holds.
    pub fn held(&self) -> impl Iterator<Item = &T> {
        let slots = 0..self.entries.len() as u16;
        slots
            .filter(|&slot| !self.is_reported(slot))
            .map(|slot| &self[slot])
    }
}

#[cold]
fn stale() -> Error {
    error!(
        InvalidArgument,
        "the request is unknown, or has already been reported finished"
    )
}

impl<T> Index<u16> for Pool<T> {
    type Output = T;

    #[inline]
    fn index(&self, slot: u16) -> &T {
        &self.entries[usize::from(slot)].value
    }
}

impl<T> IndexMut<u16> for Pool<T> {
    #[inline]
    fn index_mut(&mut self, slot: u16) -> &mut T {
        &mut self.entries[usize::from(slot)].value
    }
}

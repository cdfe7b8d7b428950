//! The slots of a half's requests.

use std::ops::{Index, IndexMut};

use crate::error::{Error, Result, error};
use crate::limits::MAX_REQUESTS;

/// Names a send or a receive on its connection until a test reports it finished. Any other value
/// is refused.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Request(pub u32);

const SLOT_BITS: u32 = 9;
const MAX_SLOTS: usize = 1 << SLOT_BITS;

impl Request {
    /// No receive has this bit, since a receive half has only `MAX_REQUESTS` slots.
    const FLUSH: u32 = MAX_REQUESTS as u32;

    pub(crate) fn of_flush(number: u16) -> Self {
        Self(u32::from(number) << 16 | Self::FLUSH)
    }

    /// For a receive half's request: its number, if it is a flush.
    #[inline(always)]
    pub(crate) fn flush(self) -> Option<u16> {
        (self.0 as u16 == Self::FLUSH as u16).then_some((self.0 >> 16) as u16)
    }
}

struct Entry<T> {
    /// The slot, under a generation that is odd while the host holds the request.
    name: u32,
    /// While it is free, the slot that was freed before it.
    next_free: u16,
    value: T,
}

/// The slot that was freed last is used first, so a few stay in the cache and the rest untouched.
pub struct Pool<T> {
    entries: Vec<Entry<T>>,
    /// No slot at all, if none is free.
    free: u16,
    outstanding: usize,
}

impl<T: Default> Pool<T> {
    pub fn new(slots: usize) -> Self {
        assert!(slots <= MAX_SLOTS);
        Self {
            entries: Vec::with_capacity(slots),
            free: u16::MAX,
            outstanding: 0,
        }
    }

    #[inline]
    pub fn is_full(&self) -> bool {
        self.outstanding == MAX_REQUESTS
    }

    /// The value is as the slot's last user left it.
    #[inline(always)]
    pub fn open(&mut self) -> (u16, Request, &mut T) {
        let mut slot = self.free;
        if usize::from(slot) >= self.entries.len() {
            slot = self.grow();
        }
        let entry = &mut self.entries[usize::from(slot)];
        self.free = entry.next_free;
        entry.name = entry.name.wrapping_add(1 << SLOT_BITS);
        self.outstanding += 1;
        (slot, Request(entry.name), &mut entry.value)
    }

    #[cold]
    fn grow(&mut self) -> u16 {
        let slot = self.entries.len() as u16;
        self.entries.push(Entry {
            name: slot.into(),
            next_free: u16::MAX,
            value: T::default(),
        });
        slot
    }

    #[inline]
    pub fn slot_of(&self, request: Request) -> Result<u16> {
        let slot = request.0 as usize % MAX_SLOTS;
        match self.entries.get(slot) {
            Some(entry) if entry.name == request.0 && is_held(entry.name) => Ok(slot as u16),
            _ => Err(stale()),
        }
    }

    /// The host has been told that the request finished. Unless it `frees` the slot, `free` does.
    #[inline]
    pub fn report(&mut self, slot: u16, frees: bool) {
        let entry = &mut self.entries[usize::from(slot)];
        entry.name = entry.name.wrapping_add(1 << SLOT_BITS);
        if frees {
            entry.next_free = std::mem::replace(&mut self.free, slot);
        }
        self.outstanding -= 1;
    }

    #[inline]
    pub fn is_reported(&self, slot: u16) -> bool {
        !is_held(self.entries[usize::from(slot)].name)
    }

    /// For a slot that is reported.
    #[inline]
    pub fn free(&mut self, slot: u16) {
        self.entries[usize::from(slot)].next_free = std::mem::replace(&mut self.free, slot);
    }

    /// The requests that the host holds.
    pub fn held(&self) -> impl Iterator<Item = &T> {
        self.entries
            .iter()
            .filter(|entry| is_held(entry.name))
            .map(|entry| &entry.value)
    }
}

#[inline]
fn is_held(name: u32) -> bool {
    name >> SLOT_BITS & 1 != 0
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

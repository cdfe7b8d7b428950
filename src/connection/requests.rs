//! The slots of a half's requests.

use std::ops::{Deref, DerefMut, Index, IndexMut};

use crate::error::{Error, Result, error};
use crate::limits::MAX_REQUESTS;

/// Names a send or a receive on its connection until a test reports it finished. Any other value
/// is refused.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Request(pub u32);

const SLOT_BITS: u32 = 9;
const MAX_SLOTS: usize = 1 << SLOT_BITS;

impl Request {
    #[inline(always)]
    pub(crate) fn slot(self) -> u16 {
        (self.0 % MAX_SLOTS as u32) as u16
    }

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
    value: T,
    /// While the host holds the request, its slot under a generation. Otherwise one more than it
    /// last was, which no request for this slot can equal.
    name: u32,
    /// While it is free, the slot that was freed before it.
    next_free: u32,
}

/// The slot that was freed last is used first, so a few stay in the cache and the rest untouched.
pub struct Pool<T> {
    entries: Vec<Entry<T>>,
    /// No slot at all, if none is free.
    free: u32,
    slots: usize,
}

/// A slot, borrowed so that it is looked up only once.
pub struct Place<'a, T> {
    entry: &'a mut Entry<T>,
    free: &'a mut u32,
    pub slot: u16,
}

impl<T> Place<'_, T> {
    /// Gives a vacant slot to the host.
    #[inline(always)]
    pub fn open(&mut self) -> Request {
        *self.free = self.entry.next_free;
        self.entry.name = self.entry.name.wrapping_add(MAX_SLOTS as u32 - 1);
        Request(self.entry.name)
    }

    /// The host is told that the request has finished. Unless it `frees` the slot, `Pool::free` does.
    #[inline(always)]
    pub fn report(self, frees: bool) {
        let request = self.request();
        self.entry.name = request.0.wrapping_add(1);
        if frees {
            self.entry.next_free = std::mem::replace(self.free, request.slot().into());
        }
    }

    /// For a slot that the host holds.
    #[inline(always)]
    pub fn request(&self) -> Request {
        Request(self.entry.name)
    }
}

impl<T> Deref for Place<'_, T> {
    type Target = T;

    #[inline(always)]
    fn deref(&self) -> &T {
        &self.entry.value
    }
}

impl<T> DerefMut for Place<'_, T> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut T {
        &mut self.entry.value
    }
}

impl<T: Default> Pool<T> {
    pub fn new(slots: usize) -> Self {
        assert!(slots <= MAX_SLOTS);
        Self {
            entries: Vec::with_capacity(slots),
            free: u32::MAX,
            slots,
        }
    }

    /// Returns whether `vacant` will now find a slot.
    #[inline]
    pub fn make_room(&mut self) -> bool {
        if self.free == u32::MAX && self.entries.len() < self.slots {
            self.free = self.entries.len() as u32;
            self.entries.push(Entry {
                value: T::default(),
                name: self.free + 1,
                next_free: u32::MAX,
            });
        }
        self.free != u32::MAX
    }

    /// The value is as the slot's last user left it. The slot stays free unless it is opened.
    #[inline(always)]
    pub fn vacant(&mut self) -> Option<Place<'_, T>> {
        self.place(self.free)
    }

    /// `None` unless the host holds the request.
    #[inline(always)]
    pub fn find(&mut self, request: Request) -> Option<Place<'_, T>> {
        let place = self.place(request.slot().into())?;
        (place.entry.name == request.0).then_some(place)
    }

    #[inline]
    pub fn get(&mut self, request: Request) -> Result<Place<'_, T>> {
        self.find(request).ok_or_else(stale)
    }

    #[inline(always)]
    fn place(&mut self, slot: u32) -> Option<Place<'_, T>> {
        Some(Place {
            entry: self.entries.get_mut(slot as usize)?,
            free: &mut self.free,
            slot: slot as u16,
        })
    }

    #[inline(always)]
    pub fn get_slot(&mut self, slot: u16) -> Option<&mut T> {
        Some(&mut self.entries.get_mut(usize::from(slot))?.value)
    }

    #[inline]
    pub fn is_reported(&self, slot: u16) -> bool {
        self.entries[usize::from(slot)].name as usize % MAX_SLOTS != usize::from(slot)
    }

    /// For a slot that is reported.
    #[inline]
    pub fn free(&mut self, slot: u16) {
        self.entries[usize::from(slot)].next_free = std::mem::replace(&mut self.free, slot.into());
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

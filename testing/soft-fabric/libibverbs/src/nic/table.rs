//! Objects by handle.

use std::collections::VecDeque;
use std::ops::{Index, IndexMut};

use braid_soft_fabric::shared::MAX_OBJECTS;

use super::site::Result;

/// A handle is reused only after this many others, so that a stale one names nothing.
const QUARANTINE: usize = 1024;

pub struct Table<T> {
    slots: Vec<Option<Box<T>>>,
    free: VecDeque<u32>,
    pub reuses_at_once: bool,
}

impl<T> Default for Table<T> {
    fn default() -> Self {
        Self {
            slots: Vec::new(),
            free: VecDeque::new(),
            reuses_at_once: false,
        }
    }
}

impl<T> Table<T> {
    /// Fails if the table already holds `limit` objects, or all that the shared file can name.
    pub fn check_room(&self, limit: u32) -> Result<()> {
        let live = self.slots.len() - self.free.len();
        if live < MAX_OBJECTS.min(limit as usize) {
            Ok(())
        } else {
            Err(libc::ENOMEM)
        }
    }

    pub fn insert(&mut self, make: impl FnOnce(u32) -> T) -> u32 {
        let reuse =
            self.reuses_at_once || self.free.len() > QUARANTINE || self.slots.len() >= MAX_OBJECTS;
        let handle = reuse
            .then(|| self.free.pop_front())
            .flatten()
            .unwrap_or_else(|| {
                self.slots.push(None);
                self.slots.len() as u32 - 1
            });
        self.slots[handle as usize] = Some(Box::new(make(handle)));
        handle
    }

    pub fn remove(&mut self, handle: u32) -> T {
        self.free.push_back(handle);
        *self.slots[handle as usize]
            .take()
            .expect("the object was already destroyed")
    }

    pub fn get_mut(&mut self, handle: u32) -> Option<&mut T> {
        self.slots.get_mut(handle as usize)?.as_deref_mut()
    }

    pub fn handles(&self, wanted: impl Fn(&T) -> bool) -> Vec<u32> {
        let slots = (0..).zip(&self.slots);
        slots
            .filter(|(_, slot)| slot.as_deref().is_some_and(&wanted))
            .map(|(handle, _)| handle)
            .collect()
    }
}

impl<T> Index<u32> for Table<T> {
    type Output = T;

    fn index(&self, handle: u32) -> &T {
        self.slots[handle as usize]
            .as_deref()
            .expect("the object was destroyed")
    }
}

impl<T> IndexMut<u32> for Table<T> {
    fn index_mut(&mut self, handle: u32) -> &mut T {
        self.get_mut(handle).expect("the object was destroyed")
    }
}

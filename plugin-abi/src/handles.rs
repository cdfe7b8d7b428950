//! What the host holds are numbers, not addresses, so that a stale or foreign one is refused
//! instead of followed.

use std::cell::UnsafeCell;
use std::collections::BTreeMap;
use std::num::NonZeroU64;
use std::ptr::without_provenance_mut;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};

use braid::{Connection, Error, ErrorKind, RegionId, Request, Result, lock};
pub use braid_abi::slots::Opaque;

use crate::guard::invalid;

const SLOTS: usize = 1 << 16;
pub const MAX_COMMS: usize = SLOTS - 1;

/// The upper half of a comm. As the upper half of a request it would name generation 0.
const COMM_MARK: u64 = 0xb4a1;

#[inline(always)]
pub fn opaque(number: u64) -> Opaque {
    without_provenance_mut(number as usize)
}

#[repr(align(32))]
struct Slot {
    /// The comm, or 0 while the slot is empty. Its lower half is a generation above the slot's index.
    comm: AtomicU64,
    connection: UnsafeCell<Connection>,
}

// SAFETY: a slot is written only while its comm is 0, by whoever took it from `VACANT`.
unsafe impl Sync for Slot {}

/// Untouched slots cost no memory, and finding one takes no lock. The first stays empty, so a null
/// comm finds an absent connection.
static COMMS: [Slot; SLOTS] = [const {
    Slot {
        comm: AtomicU64::new(0),
        connection: UnsafeCell::new(Connection::ABSENT),
    }
}; SLOTS];

/// The last ids of slots that are empty again, and how many slots were ever used.
static VACANT: Mutex<(Vec<u32>, u32)> = Mutex::new((Vec::new(), 0));

#[derive(Clone, Copy)]
pub struct Comm(u64);

impl Comm {
    pub fn insert(connection: Connection) -> Result<Opaque> {
        let mut vacant = lock(&VACANT);
        let last = match vacant.0.pop() {
            Some(last) => last,
            None if vacant.1 as usize == MAX_COMMS => {
                return Err(Error::new(
                    ErrorKind::InvalidUsage,
                    format_args!("there are already {MAX_COMMS} connections"),
                ));
            }
            None => {
                vacant.1 += 1;
                vacant.1
            }
        };
        let id = last.checked_add(1 << 16).unwrap_or(last & 0xffff | 1 << 16);
        let comm = COMM_MARK << 32 | u64::from(id);
        connection.set_label(comm);
        let slot = slot(id);
        // SAFETY: the slot was vacant, so nobody else looks inside it.
        unsafe { *slot.connection.get() = connection };
        slot.comm.store(comm, Ordering::Release);
        Ok(opaque(comm))
    }

    #[inline(always)]
    pub fn new(comm: Opaque) -> Self {
        Self(comm.addr() as u64)
    }

    /// # Safety
    /// The host does not close the comm during the call that this serves.
    #[inline(always)]
    pub unsafe fn get<'a>(self) -> Result<&'a Connection> {
        // SAFETY: the caller's promise.
        let found = unsafe { self.find() };
        found.filter(|found| !found.is_absent()).ok_or_else(unknown)
    }

    /// For the usual calls, which turn down an absent connection at no cost.
    ///
    /// # Safety
    /// As for `get`.
    #[inline(always)]
    pub unsafe fn find<'a>(self) -> Option<&'a Connection> {
        // SAFETY: the caller's promise.
        unsafe { slot(self.0 as u32).get(|comm| comm == self.0) }
    }

    /// # Safety
    /// No other call on the comm is in progress.
    pub unsafe fn remove(self) -> Option<Connection> {
        let slot = slot(self.0 as u32);
        slot.comm
            .compare_exchange(self.0, 0, Ordering::Acquire, Ordering::Relaxed)
            .ok()
            .filter(|&comm| comm != 0)?;
        // SAFETY: the exchange made the slot ours alone.
        let connection = unsafe { slot.connection.get().replace(Connection::ABSENT) };
        lock(&VACANT).0.push(self.0 as u32);
        Some(connection)
    }

    #[inline(always)]
    pub fn request(self, request: Option<Request>) -> Opaque {
        opaque(request.map_or(0, |request| self.0 << 32 | u64::from(request.0)))
    }

    /// # Safety
    /// As for `get`.
    #[inline(always)]
    pub unsafe fn get_request<'a>(request: Opaque) -> Result<(&'a Connection, Request)> {
        // SAFETY: the caller's promise.
        let found = unsafe { Self::find_request(request) };
        found
            .filter(|(found, _)| !found.is_absent())
            .ok_or_else(unknown)
    }

    /// As `find`.
    ///
    /// # Safety
    /// As for `get`.
    #[inline(always)]
    pub unsafe fn find_request<'a>(request: Opaque) -> Option<(&'a Connection, Request)> {
        let number = request.addr() as u64;
        let id = (number >> 32) as u32;
        // SAFETY: the caller's promise.
        let connection = unsafe { slot(id).get(|comm| comm as u32 == id) }?;
        Some((connection, Request(number as u32)))
    }
}

#[inline(always)]
fn slot(id: u32) -> &'static Slot {
    &COMMS[id as usize % SLOTS]
}

impl Slot {
    /// # Safety
    /// The comm that `is_wanted` accepts is not closed while the result is in use.
    #[inline(always)]
    unsafe fn get<'a>(&self, is_wanted: impl FnOnce(u64) -> bool) -> Option<&'a Connection> {
        let is_filled = is_wanted(self.comm.load(Ordering::Acquire));
        // SAFETY: the comm shows that nobody writes the slot: it is filled, or it is the first.
        is_filled.then(|| unsafe { &*self.connection.get() })
    }
}

#[cold]
fn unknown() -> Error {
    invalid("the connection or request is null, closed or not braid's")
}

#[inline(always)]
pub fn region(mhandle: Opaque) -> Option<RegionId> {
    NonZeroU64::new(mhandle.addr() as u64).map(RegionId)
}

/// A number that is neither a comm nor a request, and has not been used.
pub fn new_id() -> u64 {
    static NEXT: AtomicU64 = AtomicU64::new((COMM_MARK + 1) << 32);
    NEXT.fetch_add(1, Ordering::Relaxed)
}

/// Listeners and half-made connections, which are off the data path.
pub struct Registry<T>(Mutex<BTreeMap<u64, Entry<T>>>);

/// With the context that it was made in.
type Entry<T> = (u64, Arc<Mutex<T>>);

impl<T> Registry<T> {
    pub const fn new() -> Self {
        Self(Mutex::new(BTreeMap::new()))
    }

    pub fn insert(&self, context: Opaque, value: T) -> u64 {
        let id = new_id();
        lock(&self.0).insert(id, (context.addr() as u64, Arc::new(Mutex::new(value))));
        id
    }

    pub fn get(&self, id: u64) -> Option<Arc<Mutex<T>>> {
        lock(&self.0).get(&id).map(|(_, value)| value.clone())
    }

    pub fn remove(&self, id: u64) -> Option<Arc<Mutex<T>>> {
        lock(&self.0).remove(&id).map(|(_, value)| value)
    }

    pub fn remove_all_of(&self, context: Opaque) {
        lock(&self.0).retain(|_, (owner, _)| *owner != context.addr() as u64);
    }
}

//! What the host holds are numbers, not addresses, so that a stale or foreign one is refused
//! instead of followed.

use std::collections::BTreeMap;
use std::num::NonZeroU64;
use std::ptr::{NonNull, null_mut, without_provenance_mut};
use std::sync::atomic::{AtomicPtr, AtomicU64, Ordering};
use std::sync::{Arc, Mutex};

use braid::{Birth, Connection, Error, ErrorKind, Inherited, RegionId, Request, Result};
pub use braid_abi::slots::Opaque;

use crate::guard::invalid;

const SLOTS: usize = 1 << 16;
pub const MAX_COMMS: usize = SLOTS - 1;

/// The upper half of a comm. As the upper half of a request it would name generation 0.
const COMM_MARK: u64 = 0xb4a1;

#[inline]
pub fn opaque(number: u64) -> Opaque {
    without_provenance_mut(number as usize)
}

struct Slot {
    /// The comm, or 0 while the slot is empty. Its lower half is a generation above the slot's index.
    comm: AtomicU64,
    /// A box, or null while the slot is empty.
    connection: AtomicPtr<Connection>,
}

/// Untouched slots cost no memory, and finding one takes no lock.
static COMMS: [Slot; SLOTS] = [const {
    Slot {
        comm: AtomicU64::new(0),
        connection: AtomicPtr::new(null_mut()),
    }
}; SLOTS];

/// The last ids of slots that are empty again, and how many slots were ever used.
static VACANT: Inherited<(Vec<u32>, u32)> = Inherited::new((Vec::new(), 0));

#[derive(Clone, Copy)]
pub struct Comm(u64);

impl Comm {
    pub fn insert(connection: Connection) -> Result<Opaque> {
        let mut vacant = VACANT.lock();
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
        (slot.connection).store(Box::into_raw(Box::new(connection)), Ordering::Relaxed);
        slot.comm.store(comm, Ordering::Release);
        Ok(opaque(comm))
    }

    #[inline]
    pub fn new(comm: Opaque) -> Self {
        Self(comm.addr() as u64)
    }

    /// # Safety
    /// The host does not close the comm during the call that this serves.
    #[inline]
    pub unsafe fn get<'a>(self) -> Result<&'a Connection> {
        // SAFETY: the caller's promise.
        unsafe { slot(self.0 as u32).get(|comm| comm == self.0) }
    }

    /// # Safety
    /// No other call on the comm is in progress.
    pub unsafe fn remove(self) -> Option<Box<Connection>> {
        let slot = slot(self.0 as u32);
        (slot
            .comm
            .compare_exchange(self.0, 0, Ordering::Acquire, Ordering::Relaxed))
        .ok()?;
        let connection = NonNull::new(slot.connection.swap(null_mut(), Ordering::Relaxed))?;
        VACANT.lock().0.push(self.0 as u32);
        // SAFETY: `insert` made it of a box, and the exchange made it ours alone.
        Some(unsafe { Box::from_raw(connection.as_ptr()) })
    }

    #[inline]
    pub fn request(self, request: Option<Request>) -> Opaque {
        opaque(request.map_or(0, |request| self.0 << 32 | u64::from(request.0)))
    }

    /// # Safety
    /// As for `get`.
    #[inline]
    pub unsafe fn get_request<'a>(request: Opaque) -> Result<(&'a Connection, Request)> {
        let number = request.addr() as u64;
        let id = (number >> 32) as u32;
        // SAFETY: the caller's promise.
        let connection = unsafe { slot(id).get(|comm| comm as u32 == id) }?;
        Ok((connection, Request(number as u32)))
    }
}

#[inline]
fn slot(id: u32) -> &'static Slot {
    &COMMS[id as usize % SLOTS]
}

impl Slot {
    /// # Safety
    /// The comm that `is_wanted` accepts is not closed while the result is in use.
    #[inline]
    unsafe fn get<'a>(&self, is_wanted: impl FnOnce(u64) -> bool) -> Result<&'a Connection> {
        if !is_wanted(self.comm.load(Ordering::Acquire)) {
            return Err(unknown());
        }
        // SAFETY: it is null or a box, which by the caller's promise is not removed.
        unsafe { self.connection.load(Ordering::Relaxed).as_ref() }.ok_or_else(unknown)
    }
}

#[cold]
#[inline(never)]
fn unknown() -> Error {
    invalid("the connection or request is null, closed or not braid's")
}

#[inline]
pub fn region(mhandle: Opaque) -> Option<RegionId> {
    NonZeroU64::new(mhandle.addr() as u64).map(RegionId)
}

/// A number that is neither a comm nor a request, and has not been used.
pub fn new_id() -> u64 {
    static NEXT: AtomicU64 = AtomicU64::new((COMM_MARK + 1) << 32);
    NEXT.fetch_add(1, Ordering::Relaxed)
}

/// Listeners and half-made connections, which are off the data path.
pub struct Registry<T>(Inherited<BTreeMap<u64, Entry<T>>>);

struct Entry<T> {
    /// The one that it was made in.
    context: u64,
    birth: Birth,
    value: Arc<Mutex<T>>,
}

impl<T> Registry<T> {
    pub const fn new() -> Self {
        Self(Inherited::new(BTreeMap::new()))
    }

    pub fn insert(&self, context: Opaque, value: T) -> u64 {
        let entry = Entry {
            context: context.addr() as u64,
            birth: Birth::now(),
            value: Arc::new(Mutex::new(value)),
        };
        let id = new_id();
        self.0.lock().insert(id, entry);
        id
    }

    /// `what` names it to a forked child, in which its lock may be held for ever.
    pub fn get(&self, id: u64, what: &str) -> Result<Option<Arc<Mutex<T>>>> {
        let entries = self.0.lock();
        let value = |entry: &Entry<T>| entry.birth.check(what).map(|()| entry.value.clone());
        entries.get(&id).map(value).transpose()
    }

    /// Returns whether it was there. It is dropped outside the lock, since that may be slow.
    pub fn remove(&self, id: u64) -> bool {
        let entry = self.0.lock().remove(&id);
        entry.is_some()
    }

    pub fn remove_all_of(&self, context: Opaque) {
        let is_its = |_: &u64, entry: &mut Entry<T>| entry.context == context.addr() as u64;
        let entries: Vec<_> = self.0.lock().extract_if(.., is_its).collect();
        drop(entries);
    }
}

//! What the host holds are numbers, not addresses, so that a stale or foreign one is refused
//! instead of followed.

use std::cell::UnsafeCell;
use std::collections::BTreeMap;

use std::mem::MaybeUninit;
use std::num::NonZeroU64;
use std::ptr::without_provenance_mut;
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use braid::{Connection, Error, ErrorKind, RegionId, Request, Result};

pub use braid_abi::slots::Opaque;

use crate::guard::invalid;

pub const MAX_COMMS: usize = 1 << 16;

/// The upper half of a comm. As the upper half of a request it would name generation 0.
const COMM_MARK: u64 = 0xb4a1;

pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

#[inline(always)]
pub fn opaque(number: u64) -> Opaque {
    without_provenance_mut(number as usize)
}

struct Slot {
    /// A generation other than 0 above the slot's index, or 0 while the slot is empty.
    id: AtomicU32,
    connection: UnsafeCell<MaybeUninit<Connection>>,
}

// SAFETY: a slot is written only while its id is 0, by whoever took it from `VACANT`.
unsafe impl Sync for Slot {}

/// Untouched slots cost no memory, and finding one takes no lock.
static COMMS: [Slot; MAX_COMMS] = [const {
    Slot {
        id: AtomicU32::new(0),
        connection: UnsafeCell::new(MaybeUninit::uninit()),
    }
}; MAX_COMMS];

/// The last ids of slots that are empty again, and how many slots were ever used.
static VACANT: Mutex<(Vec<u32>, u32)> = Mutex::new((Vec::new(), 0));

#[derive(Clone, Copy)]
pub struct Comm(u32);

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
                vacant.1 - 1
            }
        };
        let id = last.checked_add(1 << 16).unwrap_or(last & 0xffff | 1 << 16);
        let comm = COMM_MARK << 32 | u64::from(id);
        connection.set_label(comm);
        let slot = Self(id).slot();
        // SAFETY: the slot was vacant, so nobody else looks inside it.
        unsafe { (*slot.connection.get()).write(connection) };
        slot.id.store(id, Ordering::Release);
        Ok(opaque(comm))
    }

    #[inline(always)]
    pub fn new(comm: Opaque) -> Self {
        let number = comm.addr() as u64;
        Self(if number >> 32 == COMM_MARK {
            number as u32
        } else {
            0
        })
    }

    #[inline(always)]
    fn slot(self) -> &'static Slot {
        &COMMS[self.0 as usize % MAX_COMMS]
    }

    /// # Safety
    /// The host does not close the comm during the call that this serves.
    #[inline(always)]
    pub unsafe fn get<'a>(self) -> Result<&'a Connection> {
        let slot = self.slot();
        if self.0 == 0 || slot.id.load(Ordering::Acquire) != self.0 {
            return Err(invalid(
                "the connection or request is null, closed or not braid's",
            ));
        }
        // SAFETY: the id shows that the slot is filled, and the caller that it stays so.
        Ok(unsafe { (*slot.connection.get()).assume_init_ref() })
    }

    /// # Safety
    /// No other call on the comm is in progress.
    pub unsafe fn remove(self) -> Option<Connection> {
        let slot = self.slot();
        slot.id
            .compare_exchange(self.0, 0, Ordering::Acquire, Ordering::Relaxed)
            .ok()
            .filter(|&id| id != 0)?;
        // SAFETY: the slot was filled, and the exchange made it ours alone.
        let connection = unsafe { (*slot.connection.get()).assume_init_read() };
        lock(&VACANT).0.push(self.0);
        Some(connection)
    }

    #[inline(always)]
    pub fn request(self, request: Option<Request>) -> Opaque {
        opaque(request.map_or(0, |request| u64::from(self.0) << 32 | u64::from(request.0)))
    }

    #[inline(always)]
    pub fn of_request(request: Opaque) -> (Self, Request) {
        let number = request.addr() as u64;
        (Self((number >> 32) as u32), Request(number as u32))
    }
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

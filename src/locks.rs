//! Locks that outlive a panic or a fork.

use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::sync::{Mutex, MutexGuard, OnceLock, PoisonError, TryLockError};

/// A panic has been reported once, and must not be repeated by every later call.
#[inline]
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

#[inline]
pub fn try_lock<T>(mutex: &Mutex<T>) -> Option<MutexGuard<'_, T>> {
    match mutex.try_lock() {
        Ok(guard) => Some(guard),
        Err(TryLockError::Poisoned(poisoned)) => Some(poisoned.into_inner()),
        Err(TryLockError::WouldBlock) => None,
    }
}

/// A global that starts afresh in a forked child. The parent's value belongs to threads that the
/// child lacks, and a lock that one of them held is held for ever.
pub struct PerProcess<T> {
    /// The first process to lock it, or 0.
    owner: AtomicU32,
    value: OnceLock<Mutex<T>>,
    heir: OnceLock<Box<Self>>,
}

impl<T: Default> PerProcess<T> {
    pub const fn new() -> Self {
        Self {
            owner: AtomicU32::new(0),
            value: OnceLock::new(),
            heir: OnceLock::new(),
        }
    }

    /// Costs a system call.
    pub fn lock(&self) -> MutexGuard<'_, T> {
        let process = std::process::id();
        match self.owner.compare_exchange(0, process, Relaxed, Relaxed) {
            Err(owner) if owner != process => {
                self.heir.get_or_init(|| Box::new(Self::new())).lock()
            }
            _ => lock(self.value.get_or_init(Mutex::default)),
        }
    }
}

//! Locks that outlive a panic or a fork.

use std::ops::{Deref, DerefMut};
use std::sync::{Mutex, MutexGuard, PoisonError, TryLockError};

use once_cell::race::OnceBox;

use crate::fork::{Birth, ForkBarrier};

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

/// A value that a forked child inherits, and never locked. A fork waits for whoever holds the lock,
/// so nothing slow or foreign is done under it.
#[derive(Default)]
pub struct Inherited<T>(Mutex<T>);

pub struct InheritedGuard<'a, T> {
    // First, so that it is unlocked before a fork may go on.
    value: MutexGuard<'a, T>,
    _barrier: ForkBarrier,
}

impl<T> Inherited<T> {
    pub const fn new(value: T) -> Self {
        Self(Mutex::new(value))
    }

    pub fn lock(&self) -> InheritedGuard<'_, T> {
        let _barrier = ForkBarrier::raise();
        let value = lock(&self.0);
        InheritedGuard { value, _barrier }
    }
}

impl<T> Deref for InheritedGuard<'_, T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.value
    }
}

impl<T> DerefMut for InheritedGuard<'_, T> {
    fn deref_mut(&mut self) -> &mut T {
        &mut self.value
    }
}

/// A value that starts afresh in a forked child, because the parent's belongs to threads that the
/// child lacks.
#[derive(Default)]
pub struct PerProcess<T>(OnceBox<Owned<T>>);

struct Owned<T> {
    birth: Birth,
    value: Mutex<T>,
    childs: PerProcess<T>,
}

impl<T: Default> PerProcess<T> {
    pub const fn new() -> Self {
        Self(OnceBox::new())
    }

    pub fn lock(&self) -> MutexGuard<'_, T> {
        let owned = self.0.get_or_init(|| {
            Box::new(Owned {
                birth: Birth::now(),
                value: Mutex::default(),
                childs: Self::new(),
            })
        });
        match owned.birth.is_inherited() {
            true => owned.childs.lock(),
            false => lock(&owned.value),
        }
    }
}

impl<T> Drop for PerProcess<T> {
    /// The parent's may have been in the middle of a change.
    fn drop(&mut self) {
        if self.0.get().is_some_and(|owned| owned.birth.is_inherited()) {
            std::mem::forget(std::mem::take(&mut self.0));
        }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Barrier;
    use std::time::Duration;

    use super::*;
    use crate::fork::holds_in_child;

    #[test]
    fn a_child_inherits_a_value_whole_and_unlocked() {
        let (value, is_held) = (Inherited::new(0), Barrier::new(2));
        std::thread::scope(|scope| {
            scope.spawn(|| {
                let mut value = value.lock();
                is_held.wait();
                std::thread::sleep(Duration::from_millis(50));
                *value = 1;
            });
            is_held.wait();
            assert!(holds_in_child(|| *value.lock() == 1));
        });
    }
}

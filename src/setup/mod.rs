//! Listening, connecting and accepting; and the thread that answers for idle connections.

mod backstage;
mod build;
mod calls;
mod channel;
mod connect;
mod connection;
mod device;
mod dial;
mod door;
mod inspect;
mod link;
mod listen;
mod monitor;
mod network;
mod observe;
mod port_events;
mod turns;
mod wire;

use std::sync::{Mutex, MutexGuard, PoisonError};

pub use connect::Connecting;
pub use connection::{Connection, Transfer};
pub use inspect::Status;
pub use listen::Listener;
pub use network::Network;
pub use wire::Handle;

/// A panic has already been reported to the host, and must not be repeated by every later call.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

fn try_lock<T>(mutex: &Mutex<T>) -> Option<MutexGuard<'_, T>> {
    match mutex.try_lock() {
        Ok(guard) => Some(guard),
        Err(std::sync::TryLockError::Poisoned(poisoned)) => Some(poisoned.into_inner()),
        Err(std::sync::TryLockError::WouldBlock) => None,
    }
}

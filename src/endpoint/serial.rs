//! Numbers that are unique in a process.

use std::sync::atomic::{AtomicU32, Ordering};

/// Marks the handles that one table gives out, so that another refuses them.
pub fn next_serial() -> u32 {
    static SERIAL: AtomicU32 = AtomicU32::new(0);
    SERIAL.fetch_add(1, Ordering::Relaxed)
}

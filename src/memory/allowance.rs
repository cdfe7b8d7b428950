//! The locked memory that standbys may take. The kernel counts memory each time it is registered, and
//! nearly all of a limit is left to the job.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use nix::sys::resource::{Resource, getrlimit};

use crate::error::{Result, error};

/// Of `ulimit -l`.
const SHARE: u64 = 8;

static TAKEN: AtomicU64 = AtomicU64::new(0);

/// `None` if the kernel holds this process to none.
fn locked_memory_limit() -> Option<u64> {
    let (limit, _) = getrlimit(Resource::RLIMIT_MEMLOCK).ok()?;
    // Only trying shows whether CAP_IPC_LOCK counts: in a user namespace it does not.
    let can_exceed = || {
        let length = (limit as usize).saturating_add(super::page_size());
        let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_LOCKED;
        // SAFETY: it is a new mapping, which takes no memory since nothing may touch it.
        unsafe {
            let pages = libc::mmap(std::ptr::null_mut(), length, libc::PROT_NONE, flags, -1, 0);
            pages != libc::MAP_FAILED && libc::munmap(pages, length) == 0
        }
    };
    (limit != libc::RLIM_INFINITY && !can_exceed()).then_some(limit)
}

pub struct Charge(u64);

impl Charge {
    pub fn new(bytes: u64) -> Result<Self> {
        Self::within(bytes, &TAKEN, locked_memory_limit()).map(|()| Self(bytes))
    }

    fn within(bytes: u64, taken: &AtomicU64, limit: Option<u64>) -> Result<()> {
        let fits = |sum: &u64| limit.is_none_or(|limit| *sum <= limit / SHARE);
        let charged = taken.fetch_update(Relaxed, Relaxed, |sum| Some(sum + bytes).filter(fits));
        charged.map(drop).map_err(|_| {
            error!(
                System,
                "standbys may lock only 1/{SHARE} of `ulimit -l`, so make it unlimited"
            )
        })
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        TAKEN.fetch_sub(self.0, Relaxed);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn standbys_leave_most_of_a_limit_to_the_job() {
        let taken = AtomicU64::new(0);
        let charge = |bytes, limit| Charge::within(bytes, &taken, limit).is_ok();
        assert!(charge(60, Some(800)) && !charge(41, Some(800)) && charge(40, Some(800)));
        assert!(charge(1 << 40, None));
    }
}

//! The host's memory: what is registered, and checked ranges within it.

mod allowance;
mod cache;
pub mod gpu;
mod regions;
mod span;

pub use cache::{Cache, Duty, Lease, Memory, Range, Use};
pub use regions::{Buffer, Keys, RegionId, Regions, Registered};
pub use span::{Arena, Span};

/// Often 64 KiB on aarch64.
fn page_size() -> usize {
    // SAFETY: takes only an integer.
    unsafe { libc::sysconf(libc::_SC_PAGESIZE) as usize }
}

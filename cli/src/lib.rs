//! The measuring side of the `braid` command, shared with the comparison against NCCL.

pub mod bench;
pub mod doctor;
#[doc(hidden)]
pub mod job;
pub mod measure;
mod memory_flags;
pub mod metrics;
pub mod operations;
pub mod ranks;
pub mod top;
pub mod units;

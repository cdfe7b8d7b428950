//! The measuring side of the `braid` command, shared with the comparison against NCCL.

pub mod bench;
pub mod measure;
mod memory_flags;
pub mod ranks;
pub mod units;

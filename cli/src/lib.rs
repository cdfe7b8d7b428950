//! The measuring side of the `braid` command, shared with the comparison against NCCL.

pub mod bench;
pub mod measure;
pub mod ranks;
pub mod units;

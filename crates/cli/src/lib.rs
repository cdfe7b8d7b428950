//! The measuring side of the `braid` command, shared with the comparison against NCCL.

pub mod bench;
pub mod doctor;
#[doc(hidden)]
pub mod env;
#[cfg(any(test, feature = "fuzzing"))]
#[doc(hidden)]
pub mod fuzzing;
#[doc(hidden)]
pub mod job;
#[doc(hidden)]
pub mod manual;
pub mod measure;
mod memory_flags;
pub mod metrics;
pub mod operations;
pub mod ranks;
mod replace;
#[doc(hidden)]
pub mod report;
mod results;
#[doc(hidden)]
pub mod shakedown;
mod text;
pub mod top;
pub mod units;
#[doc(hidden)]
pub mod why;

//! The plugin's C interface. It only converts and guards; the work is the `braid` crate's.

mod calls;
mod guard;
mod handles;
mod inspect;
mod logger;
mod v8;

pub use inspect::*;
pub use v8::ncclNetPlugin_v8;

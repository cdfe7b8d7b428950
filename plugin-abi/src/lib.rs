//! The plugin's C interface. It only converts and guards; the work is the `braid` crate's.

mod attempts;
mod calls;
mod devices;
mod guard;
mod handles;
mod host;
mod inspect;
mod logger;
mod tables;
mod transfers;

pub use inspect::*;
pub use tables::*;

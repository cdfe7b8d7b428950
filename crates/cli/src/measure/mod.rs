//! The measurements, as each of two ranks carries them out.

mod carrier;
mod connection_pair;
mod flow;
mod memory;
mod style;
mod timings;
mod watch;
mod work;

pub use carrier::Carrier;
pub use connection_pair::{ConnectionPair, Role, progress};
pub(crate) use memory::STAGED;
pub use memory::{GpuChoice, GpuMemory};
pub(crate) use work::SLOT_ALIGN;
pub use work::{Amount, Flood, Latency, Work};
pub(crate) use {
    connection_pair::{Streams, end_pass},
    style::{Completion, Operation, Registering, Style},
    timings::Timings,
    watch::{Seen, Watching},
};

//! The measurements, as each of two ranks carries them out.

mod flow;
mod link;
mod memory;
mod style;
mod timings;
mod watch;
mod work;

pub use link::{Link, Role, progress};
pub use memory::{GpuChoice, GpuMemory};
pub(crate) use work::SLOT_ALIGN;
pub use work::{Amount, Flood, Latency, Work};
pub(crate) use {
    link::{Streams, end_pass},
    style::{Completion, Operation, Registering, Style},
    timings::Timings,
    watch::{Seen, Watching},
};

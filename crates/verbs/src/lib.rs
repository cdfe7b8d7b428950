//! libibverbs, opened at run time, and owners that release its objects in the right order.

mod context;
mod library;
mod memory;
mod mlx5;
mod queue;
pub mod sys;

pub use context::{Context, Event, GidEntry, GidType, Listed, list_devices};
pub use library::status_text;
pub use memory::{Domain, Region, Route};
pub use queue::{CompletionQueue, EmptyReceives, QueuePair};

//! Long checked traffic through a network that keeps breaking, between processes that keep dying.
//!
//! The director runs in the calling process. It starts the workers, which load the plugin, tells
//! them which connections to make, breaks things, and judges what they report.

mod arenas;
mod connections;
mod director;
mod faults;
mod flow;
mod ground;
mod plan;
mod pool;
mod protocol;
mod script;
mod usage;
mod worker;

pub use connections::Totals;
pub use director::run;
pub use plan::{Plan, Transport};
pub use worker::work;

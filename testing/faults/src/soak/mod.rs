//! Long checked traffic through a network that keeps breaking, between processes that keep dying.
//!
//! The director runs in the calling process. It starts the workers, which load the plugin, tells
//! them which connections to make, breaks things, and judges what they report.

mod books;
mod crew;
mod director;
mod flow;
mod ground;
mod plan;
mod protocol;
mod script;
mod shelf;
mod usage;
mod weather;
mod worker;

pub use books::Totals;
pub use director::run;
pub use plan::{Plan, Transport};
pub use worker::work;

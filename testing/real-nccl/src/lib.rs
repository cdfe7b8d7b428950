//! Jobs of real NCCL, over braid or over NCCL's own transports, with every element checked.
//!
//! A [`Plan`] says what a job runs on. A [`Job`] starts its ranks, by default each a machine of its own
//! to NCCL, and gives them their orders, so the caller can break the network between any two.
//!
//! ```no_run
//! let mut job = Plan::new("2.32.3", Ground::verbs("30,30,30,30")?).start()?;
//! job.begin(Operation::Allreduce.of(8 << 20))?;
//! job.fabric().set_fault(1, Fault::Silent);
//! let time = job.finish()?;
//! job.end()?;
//! ```

mod artifacts;
mod hosts;
mod job;
mod log;
mod machine;
pub mod mishaps;
mod nics;
mod plan;
mod protocol;
pub mod rank;
pub mod shapes;
mod site;
mod weather;
mod work;

pub use artifacts::Build;
pub use job::Job;
pub use log::Log;
pub use nics::Death;
pub use plan::{Gpu, GpuDirect, Ground, NEWEST, Net, Plan, parse_setting};
pub use protocol::Failure;
pub use weather::Weather;
pub use work::{Operation, Work};

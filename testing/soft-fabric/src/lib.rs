//! Creates, disturbs and inspects a modelled RDMA fabric.
//!
//! A fabric is one shared file. A process joins it by loading `libsoft_fabric.so` (package
//! `braid-soft-fabric-verbs`) in place of libibverbs, with `SOFT_FABRIC` naming the file. This
//! crate is the control side and exports no verbs symbol.
//!
//! ```no_run
//! use braid_soft_fabric::{Config, Fabric, Fault, Rate};
//!
//! let config: Config = "240,240,240,60".parse()?;
//! let fabric = Fabric::create(&config)?;
//! let mut rank = std::process::Command::new("my-rank")
//!     .envs(fabric.env("build/soft-fabric"))
//!     .spawn()?;
//!
//! // Here, or in the rank after `Fabric::attach()`:
//! fabric.set_rate(0, Rate::megabytes_per_second(60.0));
//! fabric.set_fault(1, Fault::Silent);
//!
//! rank.wait()?;
//! assert_eq!(fabric.counters().violations, 0);
//! # Ok::<(), std::io::Error>(())
//! ```

mod config;
mod congestion;
mod drivers;
mod fabric;
mod firmware;
mod nics;
mod report;
#[doc(hidden)]
pub mod shared;

pub use config::{Config, Fault, Gid, GidType, Limits, LinkLayer, PathConfig, Placement, Rate};
pub use drivers::{Vendor, alias_dma_buf, data_direct_path, pages_of_dma_buf, rewritten_udp_port};
pub use fabric::{FABRIC_VARIABLE, Fabric, PEER_MEMORY, install_library};
pub use firmware::{NEIGHBOUR_TIMEOUT, thread_firmware_commands};
pub use nics::GpuRoute;
pub use report::{Counters, MemoryRegion, PathCounters, QueuePair};

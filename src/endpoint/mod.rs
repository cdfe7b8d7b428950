//! Messages, puts, gets and atomics between processes, over braid's lanes.
//!
//! An [`Endpoint`] has one [`Address`] and many [`Context`]s, one for each thread that
//! communicates. Bytes move between [`Region`]s, which an operation keeps alive until it has
//! finished. A thread of the endpoint's own serves peers while its contexts are not being called.
//!
//! ```no_run
//! use braid::Network;
//! use braid::endpoint::{Access, Endpoint, Region};
//!
//! let target = Endpoint::open(Network::open()?, 0, 1)?;
//! let cache = Region::new(1 << 20)?;
//! let exposed = target.expose(&cache, Access::Write)?;
//!
//! // Usually in another process, which is given the bytes of the address and the key.
//! let source = Endpoint::open(Network::open()?, 0, 1)?;
//! let peer = source.insert(&target.address()).context(0);
//! let mut context = source.context(0)?;
//! let weights = Region::new(1 << 20)?;
//! let put = context.put(peer, exposed.key().at(0), &[weights.all()], None)?;
//! context.finish(put)?;
//! # Ok::<(), braid::Error>(())
//! ```

#![warn(missing_docs)]

mod address;
mod atomic;
mod completion;
mod context;
mod door;
mod engine;
mod exposure;
#[cfg(any(test, feature = "fuzzing"))]
pub(crate) mod fuzzing;
mod hub;
mod manners;
mod matching;
mod open;
mod pipe;
mod progress;
mod region;
mod rest;
mod shared_bytes;
mod wait;
mod wire;

use std::sync::atomic::{AtomicU32, Ordering};

pub use address::{Address, Peer, PeerContext};
pub use atomic::{Atomic, Value};
pub use completion::{Completion, Counter, Counts, Kind, Operation, Outcome};
pub use context::Context;
pub use exposure::{Access, Exposed, Key, Place};
pub use matching::{Envelope, Filter};
pub use open::Endpoint;
pub use region::{Region, Slice};

use crate::locks::lock;

/// Contexts of one endpoint.
pub const MAX_CONTEXTS: usize = 256;

/// Bytes of an injected send or put. Any transfer of host memory up to this size is copied, and
/// needs no answer before it leaves.
pub const MAX_INJECT: usize = 8192;

/// Slices in the list of one operation.
pub const MAX_PARTS: usize = 16;

/// Operations of one context that are unfinished, or finished and not yet waited for.
pub const MAX_PENDING: usize = 4096;

/// Bytes of the values of one atomic operation.
pub const MAX_ATOMIC_BYTES: usize = 4096;

/// What a context holds for each sending context, of messages that have no receive yet and of
/// puts' completion data that has not been taken. Each costs 64 bytes beyond what it carries.
/// Further ones wait at the sender.
pub const EARLY_BYTES: usize = 256 << 10;

/// Marks the handles that one table gives out, so that another refuses them.
fn next_serial() -> u32 {
    static SERIAL: AtomicU32 = AtomicU32::new(0);
    SERIAL.fetch_add(1, Ordering::Relaxed)
}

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

mod accept;
mod address;
mod atomic;
mod backoff;
mod completion;
mod context;
mod dial;
mod engine;
mod exposed;
mod exposure;
#[cfg(any(test, feature = "fuzzing"))]
pub(crate) mod fuzzing;
mod handshake;
mod limits;
mod local;
mod matching;
mod open;
mod pipe;
mod progress;
mod region;
mod serial;
mod shared;
mod shared_bytes;
mod sleep;
mod wait;
mod wire;

pub use address::{Address, Peer, PeerContext};
pub use atomic::{Atomic, Value};
pub use completion::{Completion, Counter, Counts, Kind, Operation, Outcome};
pub use context::Context;
pub use exposed::Exposed;
pub use exposure::{Access, Key, Place};
pub use limits::{EARLY_BYTES, MAX_ATOMIC_BYTES, MAX_CONTEXTS, MAX_INJECT, MAX_PARTS, MAX_PENDING};
pub use matching::{Envelope, Filter};
pub use open::Endpoint;
pub use region::{Region, Slice};

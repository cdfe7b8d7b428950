//! Messages, puts, gets and atomics between processes, over braid's lanes.
//!
//! Endpoints have the same policies, failover and settings as the plugin. They have run on TCP and
//! on the soft fabric, but not on RDMA hardware or a GPU. `cargo run --release --example transfer`
//! runs a whole program, and `braid bench --op put`, `get` or `atomic` measures them.
//!
//! In this example the target gives out its address and a key, and need call nothing more. A
//! [`Meeting`](crate::launch::Meeting) can carry both between the ranks of a job.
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
//!
//! # Objects
//!
//! | Type | What it is |
//! | --- | --- |
//! | [`Endpoint`] | One [`Address`] on one device, with an address table and a progress thread. It cannot close while a context is held. |
//! | [`Context`] | Transmits and receives for one thread, with its own connections, completions and counters. |
//! | [`Peer`] | An entry in the address table. Each of its contexts is connected on first use. |
//! | [`Region`] | Host memory, or by [`Region::from_raw`] any memory, a GPU's too. Operations keep it alive, and [`Region::get_mut`] lends its bytes when none does. |
//! | [`Key`] | Names an exposed region, with the right to read, write or both, until its [`Exposed`] is dropped. |
//!
//! Whoever has an address can connect and send messages, and whoever also has a key has its access.
//! Nothing is encrypted, so carry both by a private means.
//!
//! # Operations
//!
//! An operation moves bytes between regions and ends in a [`Completion`]. An *injected* one instead
//! copies a few bytes during the call, and is only counted. Messages and puts can carry 64 bits of
//! *completion data*, which the target gets in a completion of its own.
//!
//! | | From regions | Injected | Done when |
//! | --- | --- | --- | --- |
//! | Message, plain or tagged | [`send`](Context::send), [`receive`](Context::receive) | [`inject`](Context::inject) | A send's slices are free again, or a receive's are filled |
//! | Put | [`put`](Context::put) | [`inject_put`](Context::inject_put) | It has arrived. [`wait_reusable`](Context::wait_reusable) tells sooner that the source is free |
//! | Get | [`get`](Context::get) | | It has arrived |
//! | Atomic | [`atomic`](Context::atomic), [`fetch_atomic`](Context::fetch_atomic), [`compare_swap`](Context::compare_swap) | [`inject_atomic`](Context::inject_atomic) | It has been carried out |
//!
//! A receive's [`Filter`] takes a tag with a mask of ignored bits, from one source or from any.
//! Messages to one peer context are matched in order, and atomics are carried out in order. Nothing
//! else is ordered, so wait for a put before saying that it is there, or give it completion data.
//!
//! Atomics are sum, min, max, read, swap and compare-and-swap on 32- and 64-bit integers and floats,
//! and the bitwise operations on integers; see [`Atomic::supports`]. The target's processor carries
//! them all out, on aligned host memory. They are atomic with each other and with [`Region::load`],
//! through any context, but not with puts.
//!
//! | To | Call |
//! | --- | --- |
//! | Block | [`finish`](Context::finish) |
//! | Wait or test, with a timeout | [`wait`](Context::wait) or [`wait_any`](Context::wait_any) |
//! | Await many together | [`detach`](Context::detach) each, then [`wait_counts`](Context::wait_counts). A failed one still leaves a completion for `wait_any`. |
//! | Give up | [`cancel`](Context::cancel). What has had no effect yet completes as cancelled, and the rest as it would have. |
//! | Exit safely | [`flush`](Context::flush), or drop the endpoint and its contexts, which waits up to 5 s. |
//!
//! # Failures
//!
//! A wrong key, range or right fails that operation alone, and touches no memory. In
//! [`Endpoint::insert_all`], a bad address fails alone. An address of another wire version is refused
//! with an error that names both versions.
//!
//! A dead lane costs only time. Once it has been fenced, exactly the missing bytes are sent again, so
//! no atomic runs twice.
//!
//! When a peer dies or closes, what has arrived is delivered. Everything else that needs the peer
//! fails, then and later. A put that fails in this way may have been written in part, and an atomic's
//! error says that it ran once or not at all. A receive from any source stays posted. A peer that is
//! only slow or stopped is waited for.
//!
//! A forked child may drop the endpoints, contexts, regions, [`Exposed`] and
//! [jobs](crate::group::Job) that it inherited. It cannot use an inherited endpoint, context or job:
//! a call that needs the endpoint returns an error, or panics if it has no way to.
//!
//! # Limits
//!
//! | Of | At most | Beyond it |
//! | --- | --- | --- |
//! | [Contexts of an endpoint](MAX_CONTEXTS) | 256 | Refused |
//! | [Slices in a list](MAX_PARTS) | 16 | Refused |
//! | [An injected send or put](MAX_INJECT) | 8 KiB | Refused |
//! | [The values of an atomic](MAX_ATOMIC_BYTES) | 4 KiB | Refused |
//! | [Operations of a context](MAX_PENDING), until they are waited for | 4,096 | Refused, after 1 s if detached ones might make room |
//! | Puts, gets and atomics under way to one peer context | 256 | They wait at the sender |
//! | [Early messages](EARLY_BYTES) and untaken completion data from one peer context | 256 KiB, counting 64 bytes more for each | They wait at the sender, with all later messages |
//!
//! A context takes one file descriptor, and on TCP each connection takes one more than it has lanes.
//! An endpoint with no descriptors left cannot accept. It logs that, and its peers wait. Raise
//! `ulimit -n` for many contexts or peers.
//!
//! The address table keeps every peer that was inserted or has connected, until the endpoint closes.
//!
//! # How it works
//!
//! Two contexts talk over a control connection each way, which has two lanes and 258 KiB of buffers
//! at each end. It carries requests, answers and transfers of up to 8 KiB. Anything larger, or in GPU
//! memory, is not copied. The receiving end checks the range and asks for the bytes on a bulk
//! connection, which has the usual lanes and is made when first needed. GPU memory needs verbs.
//!
//! So the target's processor takes part in every operation, and a large put begins a round trip later
//! than a bare RDMA write would. In return, the target's NIC holds no key that outlives a check, and
//! puts survive a lane's death.
//!
//! A thread that waits drives its own context. It polls for 1 ms after the last progress, or for
//! 30 µs if it finds other threads computing on its processor, and then sleeps. The progress thread
//! takes over a context 1 to 8 ms after its last call, so a large transfer that is begun and left
//! alone starts then. On TCP both threads sleep until a socket wakes them. On verbs they sleep for an
//! eighth of the time that they have been idle, and at most 1 ms, so the first operation after a
//! pause may wait that long.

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

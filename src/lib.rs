//! braid spreads each connection over several lanes (RDMA queue pairs or TCP streams), measures
//! them, and moves traffic off slow and dead ones. The NCCL plugin is a thin layer over this crate,
//! which Rust programs can use without NCCL.
//!
//! The crate is not on crates.io, so depend on a checkout or on its git URL:
//!
//! ```toml
//! [dependencies]
//! braid = { path = "../braid" }
//! ```
//!
//! # Which layer to use
//!
//! | Layer | What it offers | Use it for |
//! | --- | --- | --- |
//! | [`Connection`] | One-way, tagged messages between registered buffers, which you poll | A transport under your own progress loop, as NCCL has |
//! | [`endpoint`] | Messages, puts, gets and atomics to any peer, with safe buffers and a progress thread | Most programs |
//! | [`group`] | Barrier and allreduce over endpoints | Coordinating ranks without MPI |
//! | [`launch`] | A rank's place in its job, and an exchange of bytes between ranks | Handing out addresses and keys |
//! | [`gpu`] | CUDA, HIP and Level Zero buffers | Tests and benchmarks in GPU memory |
//! | `live`, `probe` | The counters behind `braid top`, and the flows behind `braid doctor` | Monitoring tools; these may change in any release |
//!
//! All but connections and `live` need the cargo feature `full`, which is on by default. The plugin
//! is built without it.
//!
//! Every layer shares the plugin's policies, failover and telemetry, which the manual in `docs/`
//! describes. Start with [`Network::open`], which reads the settings from the environment and finds
//! the devices. It does not read `nccl.conf`, since NCCL does that. Warnings go to the `log` crate,
//! so install a logger to see them. All processes that talk to each other must run one release.
//!
//! # Connections
//!
//! No call waits for the peer: each says "not yet" and is made again. This program sends one message
//! to itself. Between two processes, carry [`Handle::to_bytes`] to the sender by any private means.
//!
//! ```no_run
//! use braid::{Memory, Network, Transfer};
//!
//! fn main() -> braid::Result<()> {
//!     let (message, mut buffer) = (*b"hello", [0u8; 64]);
//!
//!     let network = Network::open()?;
//!     let (mut listener, handle) = network.listen(0)?; // on device 0
//!     let mut connecting = network.connect(0, handle, None)?;
//!     let (mut sender, mut receiver) = (None, None);
//!     let (sender, receiver) = loop {
//!         match (sender, receiver) {
//!             (Some(sender), Some(receiver)) => break (sender, receiver),
//!             halves => (sender, receiver) = halves,
//!         }
//!         if sender.is_none() {
//!             sender = connecting.poll()?;
//!         }
//!         if receiver.is_none() {
//!             receiver = listener.accept()?;
//!         }
//!     };
//!
//!     let (from, to) = (message.as_ptr() as u64, buffer.as_mut_ptr() as u64);
//!     // SAFETY: both arrays outlive the connection, and are left alone until their requests finish.
//!     let source = unsafe { sender.register(from, message.len(), Memory::Host)? };
//!     let target = unsafe { receiver.register(to, buffer.len(), Memory::Host)? };
//!     let source = Transfer { address: from, length: message.len(), tag: 7, region: Some(source) };
//!     let target = Transfer { address: to, length: buffer.len(), tag: 7, region: Some(target) };
//!
//!     let receive = receiver.receive(&[target])?.expect("a new half has free requests");
//!     let (mut send, mut sent, mut received, mut length) = (None, false, false, 0);
//!     while !(sent && received) {
//!         match send {
//!             None => send = sender.send(source)?,
//!             Some(send) => sent = sent || sender.test(send, |_, _| {})?,
//!         }
//!         received = received || receiver.test(receive, |_, bytes| length = bytes as usize)?;
//!     }
//!     assert_eq!(buffer[..length], message);
//!     Ok(())
//! }
//! ```
//!
//! | Call | What to know |
//! | --- | --- |
//! | [`Connecting::poll`], [`Listener::accept`] | Each returns `None` until its half is ready, and both ends must keep calling. |
//! | [`Connection::register`] | Registering a range again is cheap. |
//! | [`Connection::deregister`] | Deregistering a range that a transfer still uses aborts the connection. |
//! | [`Connection::send`] | `None` means that the receive for this tag has not been posted, or that no request is free. The nth send with a tag goes to the nth buffer with that tag. |
//! | [`Connection::receive`] | It posts 1 to 8 buffers as one request. `None` means that no request is free. |
//! | [`Connection::test`] | It advances the whole connection. Once it returns `true` the request is forgotten, and must not be tested again. |
//! | [`Connection::flush`] | It makes received bytes visible to a GPU. |
//! | [`Connection::status`] | It gives each lane's counters. |
//! | [`Connection::kill_lane`] | It fails a lane, as a failover drill. |
//! | [`Connection::close`], or dropping it | It does not wait for the peer. Unfinished requests are abandoned, and it returns once their memory is no longer touched. |
//!
//! A half may be called from any thread. [`Network::fuse`] makes one device of several. The limits
//! are the plugin's: [`MAX_MESSAGE`], [`MAX_GROUP`], [`MAX_REQUESTS`] and [`MAX_LANES`].
//!
//! # Errors
//!
//! Calls that can fail return a [`Result`]. An error's text names the cause, and its [`ErrorKind`]
//! says whose fault it is. A connection that has failed repeats its error to every later call.

// The core has a few hooks that only `full` uses. What is dead there too is still reported.
#![cfg_attr(not(feature = "full"), allow(dead_code, unused_imports))]

mod bell;
mod builders;
mod clock;
mod error;
mod fork;
mod lane_set;
mod limits;
mod locks;
mod machine;
mod random;
mod shortage;
mod text;
mod threads;

// Each of these uses only those above it.
mod settings;

mod telemetry;

mod device;

mod memory;

mod schedule;

mod proto;

#[cfg(any(test, feature = "fuzzing"))]
mod harness;

mod tcp;
mod verbs;
pub mod why;

mod runtime;

mod setup;

#[cfg(feature = "full")]
pub mod probe;

#[cfg(feature = "full")]
pub mod endpoint;

#[cfg(feature = "full")]
pub mod launch;

#[cfg(feature = "full")]
pub mod group;

#[cfg(any(test, feature = "fuzzing"))]
#[doc(hidden)]
pub mod fuzzing;

#[cfg(test)]
mod simulator;

pub use device::Properties;
pub use error::{Error, ErrorKind, Result};
pub use limits::{MAX_GROUP, MAX_LANES, MAX_MESSAGE, MAX_REQUESTS, SLOW};
#[cfg(feature = "full")]
pub use memory::gpu;
pub use memory::{Memory, RegionId};
pub use proto::Request;
pub use runtime::{Connection, Status, Transfer};
pub use schedule::{CastParameters, CastState};
pub use settings::Transport;
pub use setup::{Connecting, Handle, Listener, Network};
pub use telemetry::{LaneStats, live};
#[doc(hidden)]
pub use {
    fork::Birth,
    locks::{Inherited, PerProcess, lock},
};

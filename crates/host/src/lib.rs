//! Drives any net plugin's table as NCCL's proxy does, behind a safe interface.
//!
//! Outputs reach the plugin holding garbage, as they do from NCCL, and one that it leaves
//! unwritten is an [`Error::Contract`]. Each object gives out its raw pointer, for calls that
//! this interface does not allow.
//!
//! ```no_run
//! use braid_host::{Buffer, Pattern, Plugin};
//! # fn main() -> braid_host::Result<()> {
//! let patience = std::time::Duration::from_secs(10);
//! // SAFETY: the library is a net plugin.
//! let plugin = unsafe { Plugin::load("build/lib/libnccl-net-braid.so") }?;
//! let (sender, receiver) = plugin.pair(0, patience)?;
//! let source = sender.register(&Buffer::new(4096))?;
//! let target = receiver.register(&Buffer::new(4096))?;
//! source.buffer().fill(.., Pattern(7));
//!
//! let (mut send, mut recv) = (None, None);
//! braid_host::retry("posting", patience, || {
//!     if recv.is_none() {
//!         recv = receiver.irecv(target.span(..), 0)?;
//!     }
//!     send = sender.isend(source.span(..), 0)?;
//!     Ok(send.as_ref().map(drop))
//! })?;
//! let (mut send, mut recv) = (send.unwrap(), recv.unwrap());
//! braid_host::retry("the transfer", patience, || {
//!     Ok((sender.test(&mut send)? & receiver.test(&mut recv)?).then_some(()))
//! })?;
//! assert_eq!(recv.sizes(), [4096]);
//! assert_eq!(target.buffer().check(.., Pattern(7)), Ok(()));
//! # Ok(()) }
//! ```

mod backing;
mod buffer;
mod built_in;
mod comm;
mod error;
mod ffi;
mod inspect;
mod lanes;
pub mod log;
mod owner;
mod plugin;
mod region;
mod request;
mod retry;
mod setup;
mod table;

pub use braid_abi as abi;
pub use buffer::{Buffer, Mismatch, Pattern};
pub use built_in::Nccl;
pub use comm::{Comm, RecvComm, SendComm};
pub use error::{Code, Error, Result};
pub use inspect::Inspect;
pub use lanes::SchedParms;
pub use plugin::{Plugin, Properties};
pub use region::{Region, Registrar, Registration, Span};
pub use request::{MAX_GROUP, Request};
pub use retry::retry;
pub use setup::{Handle, Listener};
pub use table::Table;

//! One process's NIC: its verbs objects, and the clock that moves its requests.

mod access;
mod collect;
mod completion;
mod connect;
mod deliver;
mod dma_buf;
mod events;
mod gpu;
mod memory;
mod notice;
mod objects;
mod qp;
mod receive;
mod request;
mod ring;
mod route;
mod send;
mod site;
mod state;
mod table;

pub use completion::may_have_completions;
pub use connect::{MAX_READS, PKEYS};
pub use dma_buf::DmaBuf;
pub use objects::About;
pub use qp::QpRequest;
pub use request::{MAX_MESSAGE, MAX_SGE, Payload, Request};
pub use site::{NEVER, Result, Site, now};
pub use state::Nic;

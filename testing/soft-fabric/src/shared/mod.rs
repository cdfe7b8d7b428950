//! The file that a fabric's processes share. Only this crate and the stand-in library use it.
//!
//! Each process keeps its send queues and completion queues to itself and acts as the NIC for
//! its own requests. It shares only what a requester must see of a responder: queue pair state,
//! keys and posted receives. The data path takes no lock between processes, so one that is
//! killed or stopped leaves nothing half done for the others to wait on.
//!
//! All zeroes is the empty state, so the file stays sparse.

mod clock;
mod firmware;
mod held;
mod layout;
mod mapping;
mod network;
mod process;
mod sizes;
mod word;

pub use clock::now;
pub use firmware::Firmware;
pub use held::HeldWrites;
pub use layout::{PortEvent, Shared, qp_number, split_qp_number};
pub use mapping::Mapping;
pub use network::{Address, Device, Direction, Path};
pub use process::{Inbox, MrSlot, Process, QpSlot, Totals};
pub use sizes::{
    GID_TABLE_LEN, INBOX_LEN, MAX_DEVICES, MAX_OBJECTS, MAX_PATHS, MAX_PROCESSES, PORT_LOG_LEN,
    PORT_NEWS, RECEIVE_WORDS,
};
pub use word::{U32, U64};

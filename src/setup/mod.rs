//! Listening, connecting and accepting; and the thread that answers for idle connections.

mod backstage;
mod build;
mod calls;
mod channel;
mod connect;
mod connection;
mod device;
mod dial;
mod door;
#[cfg(any(test, feature = "fuzzing"))]
pub(crate) mod fuzzing;
mod inspect;
mod link;
mod listen;
mod monitor;
mod network;
mod observe;
mod port_events;
mod turns;
mod wire;

use crate::locks::lock;

pub use connect::Connecting;
pub use connection::{Connection, Transfer};
pub use inspect::Status;
pub use listen::Listener;
pub use network::Network;
pub use wire::Handle;

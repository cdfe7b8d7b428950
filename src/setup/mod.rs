//! Listening, connecting and accepting, and the control plane that each half keeps afterwards.

mod acceptor;
mod build;
mod connect;
mod control;
mod dial;
#[cfg(any(test, feature = "fuzzing"))]
pub(crate) mod fuzzing;
mod listen;
mod members;
mod network;
mod opening;
mod socket;
mod standbys;
mod terms;
mod wire;

pub use connect::Connecting;
pub use listen::Listener;
pub use network::Network;
pub use wire::Handle;

//! Child processes that stream through the plugin while their parent breaks things: one connection
//! between two [`Rank`]s for the tests, and many for the [`soak`].
//!
//! MPI would not do here: it ends a job whose rank is killed, and needs the network under test.

mod clock;
mod holdings;
mod namespaces;
mod protocol;
mod rank;
mod resiliency;
mod serve;
mod settings;
pub mod soak;
mod stream;

pub use clock::now;
pub use holdings::Holdings;
pub use namespaces::{Cable, Cluster, Network, Treatment};
pub use protocol::{Cause, ENDLESS, End, Failure, IN_FLIGHT, Lane, Status, Work};
pub use rank::{Rank, connect};
pub use resiliency::{Calls, Resiliency};
pub use serve::{NOT_CONNECTED, serve};
pub use settings::forget_host_settings;

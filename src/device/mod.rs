//! Finds the ports and interfaces that braid may use.

mod distance;
mod gid;
mod gpu_direct;
mod interface;
mod ip;
mod losses;
mod neighbours;
mod pairing;
mod port;
mod properties;
mod survey;
#[cfg(test)]
mod tests;
mod vendor;

pub use distance::Distance;
pub use gid::{describe as describe_gid, explain as explain_gid, routable_lid};
pub use gpu_direct::Gpus;
pub use interface::{Interface, find_interfaces};
use losses::losses;
pub use losses::{Feature, Loss};
pub use pairing::{pair_members, same_subnet};
pub use port::{Inventory, Port, PortAddress, take_inventory};
pub use properties::Properties;
pub use survey::{Found, LinkLayer};
pub use vendor::Vendor;

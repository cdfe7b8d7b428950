//! Finds the ports and interfaces that braid may use.

mod gid;
mod interface;
mod ip;
mod pairing;
mod port;
mod properties;
mod survey;
#[cfg(test)]
mod tests;

pub use gid::{describe as describe_gid, explain as explain_gid, routable_lid};
pub use interface::{Interface, find_interfaces};
pub use pairing::{pair_members, same_subnet};
pub use port::{Port, PortAddress, find_ports, take_inventory};
pub use properties::Properties;
pub use survey::{Found, LinkLayer};

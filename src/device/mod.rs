//! Finds the ports and interfaces that braid may use.

mod gid;
mod interface;
mod port;

use std::path::Path;

pub use interface::{Interface, find_interfaces};
pub use port::{LinkLayer, Port, PortAddress, find_ports};

/// What a host wants to know of a device.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Properties {
    /// Unique in this process.
    pub name: String,
    /// The resolved sysfs path of the PCI function, if there is one.
    pub pci_path: Option<String>,
    /// Devices equal in `guid` and `port` share their bandwidth.
    pub guid: u64,
    pub port: u32,
    pub megabits: u32,
}

/// What NCCL assumes of a link that does not say.
const UNKNOWN_MEGABITS: u32 = 10_000;

/// The PCI function behind a sysfs device directory. A virtio NIC sits one level below it.
fn pci_path(device_directory: &Path) -> Option<String> {
    let resolved = device_directory.join("device").canonicalize().ok()?;
    let is_bus_id = |name: &str| {
        name.split([':', '.']).map(str::len).skip(1).eq([2, 2, 1])
            && name
                .chars()
                .all(|c| c.is_ascii_hexdigit() || c == ':' || c == '.')
    };
    let function = resolved.ancestors().find(|path| {
        path.file_name()
            .and_then(|name| name.to_str())
            .is_some_and(is_bus_id)
    })?;
    Some(function.to_str()?.to_owned())
}

//! How a port or an interface is described to the host.

use std::path::Path;

/// What a host wants to know of a device.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Properties {
    /// Unique in this process.
    pub name: String,
    /// The resolved sysfs path of the PCI function, if there is one. All RDMA ports of a card give
    /// that of its first function.
    pub pci_path: Option<String>,
    /// The same, but always of this port's own function.
    pub function_path: Option<String>,
    /// Devices equal in `guid` and `port` share their bandwidth.
    pub guid: u64,
    /// The port's number on its NIC.
    pub port: u32,
    /// Its speed, in Mb/s.
    pub megabits: u32,
    /// From `NCCL_IB_HCA`.
    pub rail: Option<u16>,
    /// From `NCCL_IB_HCA`.
    pub plane: Option<u16>,
    /// Whether GPU memory can be registered by its address.
    pub peer_memory: bool,
    /// Whether GPU memory can be registered by a dma-buf.
    pub dma_buf: bool,
    /// Whether received GPU memory must be flushed on any GPU, because completions take another PCI path.
    pub must_flush: bool,
    /// The devices that it is made of: itself, unless it is fused.
    pub members: Vec<usize>,
}

impl Properties {
    /// The first member gives its place in the machine, and it can do what all of them can.
    pub(crate) fn fused(members: &[&Self]) -> Self {
        let first = members[0];
        let shared = |field: fn(&Self) -> Option<u16>| {
            field(first).filter(|_| members.iter().all(|m| field(m) == field(first)))
        };
        Self {
            name: members
                .iter()
                .map(|member| member.name.as_str())
                .collect::<Vec<_>>()
                .join("+"),
            megabits: members.iter().map(|member| member.megabits).sum(),
            rail: shared(|member| member.rail),
            plane: shared(|member| member.plane),
            peer_memory: members.iter().all(|member| member.peer_memory),
            dma_buf: members.iter().all(|member| member.dma_buf),
            must_flush: members.iter().any(|member| member.must_flush),
            members: members
                .iter()
                .flat_map(|member| member.members.clone())
                .collect(),
            ..first.clone()
        }
    }
}

/// What NCCL assumes of a link that does not say.
pub const UNKNOWN_MEGABITS: u32 = 10_000;

pub fn is_bus_id(name: &str) -> bool {
    name.split([':', '.']).map(str::len).skip(1).eq([2, 2, 1])
        && (name.chars()).all(|c| c.is_ascii_hexdigit() || c == ':' || c == '.')
}

/// The PCI function behind a sysfs device directory. A virtio NIC sits one level below it.
pub fn pci_path(device_directory: &Path) -> Option<String> {
    let resolved = device_directory.join("device").canonicalize().ok()?;
    let function = resolved.ancestors().find(|path| {
        path.file_name()
            .and_then(|name| name.to_str())
            .is_some_and(is_bus_id)
    })?;
    Some(function.to_str()?.to_owned())
}

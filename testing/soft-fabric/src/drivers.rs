//! Ways in which particular drivers, firmware and containers differ from the plain model.

use std::fs::File;
use std::io;
use std::os::fd::{AsRawFd, RawFd};
use std::os::unix::fs::FileExt;

use crate::{Fabric, Gid};

/// Starts a file that stands for another.
const ALIAS: [u8; 12] = *b"dma-buf-of-\0";

/// By the id that a query of the device gives.
#[derive(Clone, Copy, Debug)]
pub enum Vendor {
    /// The flow label is ignored, and a query gives the UDP port in its place. The port and the path
    /// follow from the queue pairs' numbers, and a number is reused at once.
    Broadcom = 0x14e4,
    /// The flow label is kept, but a query gives 0.
    Pensando = 0x1dd8,
}

impl Fabric {
    /// Fills an entry with an address of another network namespace, as OFED shows it: queries return
    /// it, and a move to RTR from it fails with `ENODEV`. Only sysfs can tell, which is the caller's.
    pub fn set_foreign_gid(&self, device: usize, index: usize, gid: Gid) {
        let foreign = &self.shared.devices()[device].foreign_gids;
        foreign.set(foreign.get() | 1 << index);
        self.set_gid(device, index, Some(gid));
    }

    /// Has queue pairs that are connected to themselves go silent while the port is down.
    pub fn set_loopback_needs_port(&self, device: usize) {
        self.shared.devices()[device].loopback_needs_port.set(1);
    }

    /// The next `count` polls of a device's completion queues return `-EIO` and lose nothing, as
    /// ionic's can.
    pub fn fail_next_polls(&self, device: usize, count: u32) {
        self.shared.devices()[device].failing_polls.set(count);
    }

    pub fn set_vendor(&self, device: usize, vendor: Vendor) {
        self.shared.devices()[device].vendor.set(vendor as u32);
    }

    /// Makes it an mlx5 device with a Data Direct function at [`data_direct_path`].
    pub fn set_data_direct(&self, device: usize) {
        self.shared.devices()[device].has_data_direct.set(1);
    }
}

/// Below `/sys`.
pub fn data_direct_path(device: usize) -> String {
    format!("/class/data-direct/0000:d{device:x}:00.0")
}

/// The port of a queue pair of a [Broadcom](Vendor::Broadcom) device.
pub fn rewritten_udp_port(queue_pair: u32) -> u16 {
    0xc000 | (queue_pair.wrapping_mul(0x9e37_79b9) >> 18) as u16
}

/// Makes the empty file `alias` another dma-buf of the memory in `original`, which must stay open.
/// Each export by a GPU's driver is a file of its own, and two files cannot otherwise share pages.
pub fn alias_dma_buf(alias: &File, original: &File) -> io::Result<()> {
    alias.set_len(original.metadata()?.len())?;
    alias.write_all_at(
        &[&ALIAS[..], &original.as_raw_fd().to_ne_bytes()].concat(),
        0,
    )
}

/// The file that has a dma-buf's pages.
pub fn pages_of_dma_buf(fd: RawFd) -> RawFd {
    let mut start = [0; ALIAS.len() + size_of::<RawFd>()];
    // SAFETY: the buffer has that length, and the kernel checks the descriptor.
    unsafe { libc::pread(fd, start.as_mut_ptr().cast(), start.len(), 0) };
    let original = start.strip_prefix(&ALIAS).and_then(|it| it.try_into().ok());
    original.map_or(fd, RawFd::from_ne_bytes)
}

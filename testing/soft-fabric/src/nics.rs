//! Whole NICs: their ports' rates and rails, their deaths, and their routes to a GPU.

use crate::shared::{Device, PortEvent};
use crate::{Fabric, Rate};

/// How a device's writes get into a GPU's memory, which is a dma-buf or [`crate::PEER_MEMORY`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum GpuRoute {
    /// They are visible at once.
    #[default]
    Near,
    /// They are held until the device reads from a GPU, or destroys a queue pair or a registration.
    /// Under relaxed ordering the last 8 bytes of each 128, LL128's flag, go ahead at once.
    Delayed,
    /// As that, but the flags go ahead under any ordering, as they may through a processor.
    Tearing,
    /// Registering works, but writes vanish and reads fail.
    Blocked,
}

impl GpuRoute {
    pub(crate) const ALL: [Self; 4] = [Self::Near, Self::Delayed, Self::Tearing, Self::Blocked];
}

impl Fabric {
    /// What a port carries in each direction, whatever the paths have room for.
    pub fn set_port_rate(&self, device: usize, rate: Rate) {
        let link = &self.shared.devices()[device].link;
        link.bytes_per_second.set(rate.bytes_per_second);
    }

    /// No packet passes between two rails. All devices start on rail 0.
    pub fn set_rail(&self, device: usize, rail: u32) {
        self.shared.devices()[device].rail.set(rail);
    }

    /// No packet passes between these two any more, on any path.
    pub fn cut_link(&self, a: usize, b: usize) {
        for (near, far) in [(a, b), (b, a)] {
            let cut_off = &self.shared.devices()[near].cut_off;
            cut_off.set(cut_off.get() | 1 << far);
        }
    }

    pub fn set_gpu_route(&self, device: usize, route: GpuRoute) {
        self.shared.devices()[device].gpu_route.set(route as u32);
    }

    /// Sends `IBV_EVENT_DEVICE_FATAL`. From then on nothing passes, loopback included, and making or
    /// querying anything fails with `EIO`. Destroying works.
    pub fn fail_device(&self, device: usize) {
        self.shared.devices()[device].set_trouble(Device::DEAD, true);
        self.shared.announce(device, PortEvent::Fatal);
    }

    /// As [`Self::fail_device`], but destroying gives `EIO` too, as once a driver has been unbound.
    pub fn remove_device(&self, device: usize) {
        self.shared.devices()[device].set_trouble(Device::REMOVED, true);
        self.fail_device(device);
    }
}

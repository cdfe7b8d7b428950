//! Writes on their way from a device into a GPU's memory.

use braid_soft_fabric::shared::{Device, MAX_OBJECTS, MrSlot, Process, split_qp_number};
use braid_soft_fabric::{GpuRoute, PEER_MEMORY};
use braid_verbs::sys::IBV_ACCESS_RELAXED_ORDERING;

use super::access::Towards;
use super::route::Responder;
use super::site::Site;

const LINE: u64 = 128;
const FLAG: u64 = 8;

fn region(process: &Process, key: u32) -> &MrSlot {
    &process.mrs[key as usize % MAX_OBJECTS]
}

impl Site {
    /// To the memory of a key that has been checked.
    pub(super) fn gpu_route(&self, responder: &Responder, key: u32) -> GpuRoute {
        let region = region(responder.process, key);
        let is_on_gpu =
            region.is_dma_buf.get() != 0 || PEER_MEMORY.contains(&(region.iova.get() as usize));
        match is_on_gpu {
            true => self.device_of(responder.qp).gpu_route(),
            false => GpuRoute::Near,
        }
    }

    /// `address` has been checked against that key.
    pub(super) fn hold_write(&self, responder: &Responder, key: u32, address: u64, bytes: &[u8]) {
        let (device, process) = (self.device_of(responder.qp), responder.process);
        let (slot, _) = split_qp_number(responder.qp.number.get()).expect("it is connected");
        while !device.held.add(slot, address, bytes) {
            self.release_writes(device);
        }
        let is_relaxed = region(process, key).access.get() & IBV_ACCESS_RELAXED_ORDERING != 0;
        if is_relaxed || device.gpu_route() == GpuRoute::Tearing {
            let first = (address + FLAG).next_multiple_of(LINE) - FLAG - address;
            for at in (first as usize..bytes.len()).step_by(LINE as usize) {
                let flag = &bytes[at..bytes.len().min(at + FLAG as usize)];
                self.land(process, address + at as u64, flag);
            }
        }
    }

    pub fn release_writes(&self, device: &Device) {
        let processes = &self.shared.processes;
        (device.held).release(|slot, address, bytes| self.land(&processes[slot], address, bytes));
    }

    fn land(&self, process: &Process, address: u64, bytes: &[u8]) {
        if self.is_me(process) {
            // In rising order, as the bus has them. The C library's copy may store its first bytes last.
            for (at, &byte) in (address..).zip(bytes) {
                // SAFETY: the range was checked, and ending a registration releases its writes first.
                unsafe { (at as *mut u8).write_volatile(byte) };
            }
            return;
        }
        // SAFETY: as above, and the kernel checks it too.
        let _ = unsafe {
            self.copy(
                bytes.as_ptr() as u64,
                process,
                address,
                bytes.len(),
                Towards::Responder,
            )
        };
    }
}

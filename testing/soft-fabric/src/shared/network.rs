//! Devices and paths.

use std::net::Ipv6Addr;

use super::{Firmware, GID_TABLE_LEN, HeldWrites, U32, U64};
use crate::{Fault, Gid, GidType, GpuRoute};

/// A GID's 16 bytes.
#[repr(C)]
pub struct Address([U64; 2]);

impl Address {
    pub fn get(&self) -> Ipv6Addr {
        Ipv6Addr::from_bits(u128::from(self.0[0].get()) << 64 | u128::from(self.0[1].get()))
    }

    pub fn set(&self, address: Ipv6Addr) {
        self.0[0].set((address.to_bits() >> 64) as u64);
        self.0[1].set(address.to_bits() as u64);
    }
}

#[repr(C)]
struct GidSlot {
    /// The type plus one; zero while empty.
    kind: U32,
    interface: U32,
    address: Address,
}

#[repr(C)]
pub struct Device {
    /// [`Self::DOWN`] and the like. With any, no packet passes.
    pub troubles: U32,
    pub is_roce: U32,
    /// An `IBV_MTU_*` value.
    pub mtu: U32,
    pub has_dma_buf: U32,
    /// The ECE options that it supports; zero for a device without ECE.
    pub ece_options: U32,
    pub failing_reads: U32,
    pub failing_polls: U32,
    /// A bit for each entry of another network namespace.
    pub foreign_gids: U32,
    pub loopback_needs_port: U32,
    pub vendor: U32,
    pub has_data_direct: U32,
    pub reads: U64,
    /// The GUID that all ports of its card share.
    pub system_image: U64,
    /// One more than the time that a move to RTR towards it blocks for; zero if it resolves.
    pub unresolvable_ns: U64,
    pub unresolved_waits: U64,
    /// Flow control lets nothing leave it before this time.
    pub paused_until: U64,
    pub firmware: Firmware,
    gids: [GidSlot; GID_TABLE_LEN],
    /// A bit for each device that it has no route to.
    pub cut_off: U32,
    pub rail: U32,
    pub gpu_route: U32,
    /// Its cable: direction 0 leaves it. Only the rate and the counts are used.
    pub link: Path,
    pub held: HeldWrites,
}

impl Device {
    pub const DOWN: u32 = 1;
    pub const SILENT: u32 = 2;
    pub const DEAD: u32 = 4;
    pub const REMOVED: u32 = 8;

    pub fn has(&self, trouble: u32) -> bool {
        self.troubles.get() & trouble != 0
    }

    pub fn gpu_route(&self) -> GpuRoute {
        GpuRoute::ALL[self.gpu_route.get() as usize]
    }

    pub fn is_down(&self) -> bool {
        self.has(Self::DOWN)
    }

    /// Says whether that was a change.
    pub fn set_trouble(&self, trouble: u32, present: bool) -> bool {
        loop {
            let old = self.troubles.get();
            let new = if present {
                old | trouble
            } else {
                old & !trouble
            };
            if self.troubles.replace(old, new) {
                return old != new;
            }
        }
    }

    pub fn lid(index: usize) -> u16 {
        index as u16 + 1
    }

    pub fn guid(index: usize) -> u64 {
        // Locally administered, so that it is nobody's real one.
        0x0200_00ff_fe00_0001 + index as u64
    }

    pub fn gid(&self, index: usize) -> Option<Gid> {
        let slot = self.gids.get(index)?;
        let kinds = [GidType::InfiniBand, GidType::RoceV1, GidType::RoceV2];
        let kind = kinds[slot.kind.get().checked_sub(1)? as usize];
        Some(Gid {
            address: slot.address.get(),
            kind,
            interface: slot.interface.get(),
        })
    }

    pub fn set_gid(&self, index: usize, gid: Option<Gid>) {
        let slot = &self.gids[index];
        slot.kind.set(0);
        if let Some(gid) = gid {
            slot.address.set(gid.address);
            slot.interface.set(gid.interface);
            slot.kind.set(gid.kind as u32 + 1);
        }
    }
}

#[repr(C, align(64))]
pub struct Direction {
    free_at: U64,
    pub bytes: U64,
    pub messages: U64,
}

#[repr(C)]
pub struct Path {
    /// Zero for unlimited.
    pub bytes_per_second: U64,
    pub delay_ns: U64,
    fault: U32,
    pub pairs: U32,
    /// One more than the bytes of the next longer write that will land; zero for no cut.
    pub cut: U64,
    /// Packets with more payload than this are dropped.
    pub largest_packet: U32,
    pub directions: [Direction; 2],
}

impl Path {
    pub fn fault(&self) -> Fault {
        [Fault::None, Fault::Silent, Fault::LoseAcks][self.fault.get() as usize]
    }

    pub fn set_fault(&self, fault: Fault) {
        self.fault.set(fault as u32);
    }

    /// Books the first free time from `ready` on for `bytes`, and returns when they have left.
    pub fn reserve(&self, direction: usize, ready: u64, bytes: u64) -> u64 {
        let Some(duration) = (bytes * 1_000_000_000).checked_div(self.bytes_per_second.get())
        else {
            return ready;
        };
        let free_at = &self.directions[direction].free_at;
        loop {
            let free = free_at.get();
            let end = free.max(ready) + duration;
            if free_at.replace(free, end) {
                return end;
            }
        }
    }
}

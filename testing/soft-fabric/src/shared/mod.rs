//! The file that a fabric's processes share. Only this crate and the stand-in library use it.
//!
//! Each process keeps its send queues and completion queues to itself and acts as the NIC for
//! its own requests. It shares only what a requester must see of a responder: queue pair state,
//! keys and posted receives. The data path takes no lock between processes, so one that is
//! killed or stopped leaves nothing half done for the others to wait on.
//!
//! All zeroes is the empty state, so the file stays sparse.

mod firmware;
mod mapping;
mod network;
mod process;

use std::sync::atomic::{AtomicU32, AtomicU64, Ordering::SeqCst};

pub use firmware::Firmware;
pub use mapping::Mapping;
pub use network::{Address, Device, Direction, Path};
pub use process::{Inbox, MrSlot, Process, QpSlot, Totals};

use crate::Limits;

pub const MAX_PATHS: usize = 256;
pub const MAX_DEVICES: usize = 16;
pub const GID_TABLE_LEN: usize = 32;
/// One bit of [`Process::news`] each, beside [`PORT_NEWS`].
pub const MAX_PROCESSES: usize = 63;
pub const PORT_NEWS: u64 = 1 << MAX_PROCESSES;
/// Of each kind, in each process.
pub const MAX_OBJECTS: usize = 1 << 16;
pub const INBOX_LEN: usize = 1 << 14;
pub const RECEIVE_WORDS: usize = 1 << 24;
pub const PORT_LOG_LEN: usize = 1 << 10;

/// Defines a word of shared memory. All accesses are sequentially consistent, which the
/// "announce, then check" handshakes between processes rely on.
macro_rules! word {
    ($name:ident, $atomic:ty, $value:ty) => {
        #[repr(transparent)]
        pub struct $name($atomic);

        impl $name {
            #[inline]
            pub fn get(&self) -> $value {
                self.0.load(SeqCst)
            }

            #[inline]
            pub fn set(&self, value: $value) {
                self.0.store(value, SeqCst);
            }

            /// Returns the value before.
            #[inline]
            pub fn add(&self, value: $value) -> $value {
                self.0.fetch_add(value, SeqCst)
            }

            #[inline]
            pub fn swap(&self, value: $value) -> $value {
                self.0.swap(value, SeqCst)
            }

            /// Stores `new` only over `old`, and says whether it did.
            #[inline]
            pub fn replace(&self, old: $value, new: $value) -> bool {
                self.0.compare_exchange(old, new, SeqCst, SeqCst).is_ok()
            }
        }
    };
}
word!(U32, AtomicU32, u32);
word!(U64, AtomicU64, u64);

impl U32 {
    /// Counts down, and says whether there was anything left.
    pub fn take_one(&self) -> bool {
        self.0
            .fetch_update(SeqCst, SeqCst, |left| left.checked_sub(1))
            .is_ok()
    }
}

#[repr(C)]
pub struct Shared {
    /// Written last, and different for every layout.
    pub magic: U64,
    pub creator_pid: U32,
    pub places_by_hash: U32,
    pub hash_seed: U64,
    pub path_count: U32,
    pub device_count: U32,
    pub flush_delay_ns: U64,
    pub firmware_ns: U64,
    limits: [U32; 7],
    /// What each process may pin.
    pub locked_bytes: U64,
    pub has_peer_memory: U32,
    /// The next moves to RTR that fail, and their errno.
    pub failing_connects: U32,
    pub connect_errno: U32,
    pub violations: U64,
    /// Set while a process chooses a path.
    pub placing: U32,
    /// Where the search for a free process slot starts, so that slots are reused late.
    pub joins: U32,
    pub port_log_end: U64,
    /// A ring of `device << 8 | PortEvent`.
    pub port_log: [U32; PORT_LOG_LEN],
    pub devices: [Device; MAX_DEVICES],
    pub paths: [Path; MAX_PATHS],
    pub processes: [Process; MAX_PROCESSES],
}

#[derive(Clone, Copy)]
pub enum PortEvent {
    Down = 1,
    Up = 2,
    GidChange = 3,
}

pub fn qp_number(process: usize, index: usize) -> u32 {
    ((process + 1) * MAX_OBJECTS + index) as u32
}

/// The process slot and the index within it that a queue pair number names.
pub fn split_qp_number(number: u32) -> Option<(usize, usize)> {
    let process = (number as usize / MAX_OBJECTS).checked_sub(1)?;
    (process < MAX_PROCESSES).then_some((process, number as usize % MAX_OBJECTS))
}

impl Shared {
    pub const MAGIC: u64 = u64::from_be_bytes(*b"braidSF1") ^ size_of::<Self>() as u64;

    pub fn paths(&self) -> &[Path] {
        &self.paths[..self.path_count.get() as usize]
    }

    pub fn devices(&self) -> &[Device] {
        &self.devices[..self.device_count.get() as usize]
    }

    pub fn limits(&self) -> Limits {
        let [
            max_qp,
            max_qp_wr,
            max_cqe,
            max_mr,
            max_srq,
            max_srq_wr,
            max_inline_data,
        ] = self.limits.each_ref().map(U32::get);
        Limits {
            max_qp,
            max_qp_wr,
            max_cqe,
            max_mr,
            max_srq,
            max_srq_wr,
            max_inline_data,
        }
    }

    pub fn set_limits(&self, limits: Limits) {
        let Limits {
            max_qp,
            max_qp_wr,
            max_cqe,
            max_mr,
            max_srq,
            max_srq_wr,
            max_inline_data,
        } = limits;
        let values = [
            max_qp,
            max_qp_wr,
            max_cqe,
            max_mr,
            max_srq,
            max_srq_wr,
            max_inline_data,
        ];
        for (word, value) in self.limits.iter().zip(values) {
            // Devices report them as C ints.
            word.set(value.min(i32::MAX as u32));
        }
    }

    /// The other end of `qp`, if that is connected back to it.
    pub fn peer_of(&self, qp: &QpSlot) -> Option<&QpSlot> {
        let number = qp.peer.get();
        let (process, index) = split_qp_number(number)?;
        let peer = &self.processes[process].qps[index];
        (peer.number.get() == number && peer.peer.get() == qp.number.get()).then_some(peer)
    }

    /// Stops counting the pair that `qp` belongs to against its path.
    pub fn release_path(&self, qp: &QpSlot) {
        for end in [Some(qp), self.peer_of(qp)].into_iter().flatten() {
            if let Some(path) = end.counted_on.swap(0).checked_sub(1) {
                self.paths[path as usize].pairs.0.fetch_sub(1, SeqCst);
            }
        }
    }

    pub fn announce(&self, device: usize, event: PortEvent) {
        let entry = (device as u32) << 8 | event as u32;
        // Readers stop at an empty entry, so one that is still being written is not missed.
        let position = self.port_log_end.add(1) as usize;
        self.port_log[(position + PORT_LOG_LEN / 2) % PORT_LOG_LEN].set(0);
        self.port_log[position % PORT_LOG_LEN].set(entry);
        for process in self.live_processes() {
            process.tell(PORT_NEWS);
            process.ring();
        }
    }
}

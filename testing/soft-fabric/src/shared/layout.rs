//! The whole file.

use std::sync::atomic::Ordering::SeqCst;

use super::network::{Device, Path};
use super::process::{Process, QpSlot};
use super::sizes::{MAX_DEVICES, MAX_OBJECTS, MAX_PATHS, MAX_PROCESSES, PORT_LOG_LEN, PORT_NEWS};
use super::word::{U32, U64};
use crate::Limits;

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
    Fatal = 4,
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

    /// Takes a process slot for as long as the calling thread lives.
    pub fn join(&self) -> Option<usize> {
        let first = self.joins.add(1) as usize;
        let index = (first..first + MAX_PROCESSES)
            .map(|index| index % MAX_PROCESSES)
            .find(|&index| self.processes[index].pulse.try_take())?;
        let process = &self.processes[index];
        self.clear(process);
        for inbox in &process.inboxes {
            inbox.read.set(inbox.written.get());
        }
        process.pid.set(std::process::id());
        Some(index)
    }

    /// Whoever first finds a process dead clears up after it.
    pub fn is_alive(&self, process: &Process) -> bool {
        if process.pid.get() != 0 && process.pulse.try_take() {
            self.clear(process);
            process.pulse.release();
        }
        process.pid.get() != 0
    }

    pub fn live_processes(&self) -> impl Iterator<Item = &Process> {
        self.processes
            .iter()
            .filter(|process| self.is_alive(process))
    }

    fn clear(&self, process: &Process) {
        for qp in process.live_qps() {
            self.release_path(qp);
            qp.number.set(0);
        }
        for mr in process.live_mrs() {
            mr.lkey.set(0);
        }
        let words = [
            &process.touching_qp,
            &process.touching_mr,
            &process.atomic_holder,
            &process.live_cqs,
            &process.qp_end,
            &process.mr_end,
            &process.pid,
        ];
        for word in words {
            word.set(0);
        }
    }
}

//! What a fabric has carried and what lives on it.

use crate::Fabric;
use crate::shared::{MrSlot, Totals, U64};

/// Counts since the fabric was created, over all processes.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Counters {
    pub paths: Vec<PathCounters>,
    /// RDMA reads that each device has issued and that were served.
    pub reads: Vec<u64>,
    /// Bytes that have crossed each device's port, either way.
    pub port_bytes: Vec<u64>,
    /// Send and receive requests.
    pub work_requests: u64,
    /// The receives among them.
    pub receive_requests: u64,
    /// Calls that posted a chain of requests, of either kind.
    pub doorbells: u64,
    /// Completions that were polled.
    pub completions: u64,
    /// Memory regions made, ended or not.
    pub registrations: u64,
    /// Times that a retry timer ran out.
    pub retransmissions: u64,
    /// Times that a request found no receive posted.
    pub receiver_not_ready: u64,
    /// Misuses of the verbs. Each was described on the stderr of the process at fault.
    pub violations: u64,
    pub live_qps: usize,
    pub live_cqs: usize,
    pub live_mrs: usize,
}

/// Both directions of a path together.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct PathCounters {
    /// Payload that has landed.
    pub bytes: u64,
    /// Send requests that have landed whole.
    pub messages: u64,
    pub live_pairs: usize,
}

/// A live queue pair. Attributes that have not been set read as zero.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct QueuePair {
    pub pid: u32,
    pub device: usize,
    pub number: u32,
    /// An `IBV_QPS_*` value.
    pub state: u32,
    /// The number of the queue pair that it is connected to.
    pub peer: Option<u32>,
    /// `None` if it is not connected, or connected to itself.
    pub path: Option<usize>,
    /// `IBV_ACCESS_*` flags that it grants to its peer.
    pub access: u32,
    /// In bytes.
    pub mtu: u32,
    pub traffic_class: u8,
    pub service_level: u8,
    pub pkey_index: u16,
    /// `None` without a global route header.
    pub gid_index: Option<u8>,
    pub flow_label: u32,
    pub timeout: u8,
    pub retry_count: u8,
    /// The options that `ibv_set_ece` accepted, if it was called.
    pub ece: Option<u32>,
    /// Payload of its requests that has landed.
    pub bytes_sent: u64,
    pub messages_sent: u64,
}

/// A live memory registration.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct MemoryRegion {
    pub pid: u32,
    pub device: usize,
    /// The address by which requests name its first byte.
    pub address: u64,
    pub is_dma_buf: bool,
    /// Reached through the device's Data Direct function.
    pub is_direct: bool,
    pub length: u64,
    /// `IBV_ACCESS_*` flags.
    pub access: u32,
    pub rkey: u32,
}

impl Fabric {
    pub fn counters(&self) -> Counters {
        let shared = &self.shared;
        let total = |field: fn(&Totals) -> &U64| -> u64 {
            shared
                .processes
                .iter()
                .map(|process| field(&process.totals).get())
                .sum()
        };
        let receive_requests = total(|totals| &totals.receive_requests);
        // First, as it clears up after the dead and so lowers `live_pairs`.
        let live: Vec<_> = shared.live_processes().collect();
        let paths = shared.paths().iter().map(|path| PathCounters {
            bytes: path.directions.iter().map(|way| way.bytes.get()).sum(),
            messages: path.directions.iter().map(|way| way.messages.get()).sum(),
            live_pairs: path.pairs.get() as usize,
        });
        Counters {
            paths: paths.collect(),
            reads: shared
                .devices()
                .iter()
                .map(|device| device.reads.get())
                .collect(),
            port_bytes: (shared.devices().iter())
                .map(|device| {
                    device
                        .link
                        .directions
                        .iter()
                        .map(|way| way.bytes.get())
                        .sum()
                })
                .collect(),
            work_requests: total(|totals| &totals.send_requests) + receive_requests,
            receive_requests,
            doorbells: total(|totals| &totals.doorbells),
            completions: total(|totals| &totals.completions),
            registrations: total(|totals| &totals.registrations),
            retransmissions: total(|totals| &totals.retransmissions),
            receiver_not_ready: total(|totals| &totals.receiver_not_ready),
            violations: shared.violations.get(),
            live_qps: live.iter().map(|process| process.live_qps().count()).sum(),
            live_cqs: live
                .iter()
                .map(|process| process.live_cqs.get() as usize)
                .sum(),
            live_mrs: live.iter().map(|process| process.live_mrs().count()).sum(),
        }
    }

    /// In order of number. For the first 1,024 of a process, that is the order of creation.
    pub fn queue_pairs(&self) -> Vec<QueuePair> {
        let mut all = Vec::new();
        for process in self.shared.live_processes() {
            all.extend(process.live_qps().map(|qp| QueuePair {
                pid: process.pid.get(),
                device: qp.device.get() as usize,
                number: qp.number.get(),
                state: qp.state.get(),
                peer: Some(qp.peer.get()).filter(|&peer| peer != 0),
                path: (qp.path.get() as usize).checked_sub(1),
                access: qp.access.get(),
                mtu: qp.mtu.get(),
                traffic_class: qp.traffic_class.get() as u8,
                service_level: qp.service_level.get() as u8,
                pkey_index: qp.pkey_index.get() as u16,
                gid_index: (qp.is_global.get() != 0).then(|| qp.gid_index.get() as u8),
                flow_label: qp.flow_label.get(),
                timeout: qp.timeout.get() as u8,
                retry_count: qp.retry_count.get() as u8,
                ece: qp.ece.get().checked_sub(1).map(|options| options as u32),
                bytes_sent: qp.bytes_sent.get(),
                messages_sent: qp.messages_sent.get(),
            }));
        }
        all
    }

    pub fn memory_regions(&self) -> Vec<MemoryRegion> {
        let mut all = Vec::new();
        for process in self.shared.live_processes() {
            all.extend(process.live_mrs().map(|mr| MemoryRegion {
                pid: process.pid.get(),
                device: mr.device.get() as usize,
                address: mr.iova.get(),
                is_dma_buf: mr.is_dma_buf.get() != 0,
                is_direct: mr.is_direct.get() != 0,
                length: mr.length.get(),
                access: mr.access.get(),
                rkey: mr.lkey.get() | MrSlot::REMOTE,
            }));
        }
        all
    }
}

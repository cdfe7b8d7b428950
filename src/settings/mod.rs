//! Every setting, declared once: names, type and range, default, and help.

mod filter;
mod implied;
mod kinds;
pub mod launcher;
mod reader;
#[cfg(test)]
mod tests;

use std::path::PathBuf;

pub use filter::{Item, NameFilter};
use ipnet::IpNet;
use kinds::*;
pub use reader::InEffect;
use reader::Reader;

use crate::limits::MAX_LANES;

/// What carries the lanes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Transport {
    /// RDMA queue pairs.
    Verbs,
    /// TCP streams.
    Tcp,
}

impl std::fmt::Display for Transport {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(match self {
            Self::Verbs => "verbs",
            Self::Tcp => "TCP",
        })
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Policy {
    Adaptive,
    Cast,
    Even,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Family {
    V4,
    V6,
}

const FAMILIES: Choice<Family> = Choice(&[("AF_INET", Family::V4), ("AF_INET6", Family::V6)]);

/// Settings of NCCL's own transports that have nothing to act on here, each with the reason.
pub const UNUSED: [(&str, &str); 4] = [
    (
        "NCCL_IB_OOO_RQ",
        "braid's receives have no buffers, so their order does not matter",
    ),
    (
        "NCCL_IB_RESILIENCY_PORT_FAILOVER",
        "failover is on unless NCCL_BRAID_FAILOVER=0",
    ),
    (
        "NCCL_IB_RESILIENCY_PORT_RECOVERY",
        "failed lanes are always replaced",
    ),
    (
        "NCCL_SOCKET_INLINE",
        "every piece leaves with its header, whatever its size",
    ),
];

/// One row of the manual.
#[cfg(any(test, feature = "fuzzing"))]
pub struct Declaration {
    pub names: &'static [&'static str],
    pub range: String,
    pub default: &'static str,
    #[cfg(test)]
    help: &'static str,
}

/// Each row: `field: Type = names, kind, default => "default in words", "help";`. The first of
/// the names that is set wins.
macro_rules! settings {
    ($($field:ident: $type:ty = $($name:literal)|+, $kind:expr, $default:expr => $shown:literal, $help:literal;)*) => {
        #[derive(Clone, Debug)]
        pub struct Settings {
            $(#[doc = $help] pub $field: $type,)*
            /// Of the NCCL or RCCL that the devices are for, as `ncclGetVersion` gives it.
            pub nccl_release: Option<u32>,
            in_effect: Vec<InEffect>,
        }

        impl Settings {
            fn read_each(reader: &mut Reader) -> Self {
                Self {
                    $($field: reader.read(&[$($name),+], $kind, $shown).unwrap_or($default),)*
                    nccl_release: None,
                    in_effect: std::mem::take(&mut reader.in_effect),
                }
            }

            #[cfg(any(test, feature = "fuzzing"))]
            pub fn declarations() -> Vec<Declaration> {
                vec![$(Declaration {
                    names: &[$($name),+],
                    range: $kind.range(),
                    default: $shown,
                    #[cfg(test)]
                    help: $help,
                }),*]
            }
        }
    };
}

settings! {
    transport: Option<Transport> = "NCCL_BRAID_TRANSPORT",
        Choice(&[("auto", None), ("verbs", Some(Transport::Verbs)), ("tcp", Some(Transport::Tcp))]),
        None => "auto", "`auto` takes verbs if a port is usable, else TCP.";
    chosen_policy: Option<Policy> = "NCCL_BRAID_POLICY",
        Optional(Choice(&[("adaptive", Policy::Adaptive), ("cast", Policy::Cast), ("even", Policy::Even)])),
        None => "`cast` if any `IB_QP_SCHED_*` setting is present, else `adaptive`",
        "The rule that assigns pieces to lanes. The sender's applies.";
    chosen_lanes: Option<usize> = "NCCL_BRAID_LANES", Optional(Integer(1, MAX_LANES)),
        None => "NCCL's queue pair or socket count if set, else 1 per member, and 4 (16 on AWS's TCP) while it is busy",
        "A fixed number of lanes for each connection, in place of [lanes on demand](design.md#lanes-on-demand). The sender's applies.";
    failover: bool = "NCCL_BRAID_FAILOVER", Flag, true => "1",
        "Fence and replace lanes that fail. With 0, a failed lane fails its connection. The sender's applies.";
    standby: bool = "NCCL_BRAID_STANDBY", Flag, true => "1",
        "Let [other NICs stand in](design.md#standby-nics) for one that fails, and set up over a second interface. It needs failover. Each end decides for its own.";
    protocols: Option<String> = "NCCL_PROTO", Optional(parsed::<String>("NCCL's list")), None => "all",
        "If it excludes LL128 for every collective, a standby on any PCI switch may write to a GPU.";
    rehash: bool = "NCCL_BRAID_REHASH", Flag, true => "1",
        "Let `adaptive` replace lanes that stay slow, on RoCE v2 and TCP. It needs failover.";
    outage_seconds: u64 = "NCCL_BRAID_OUTAGE_TIMEOUT", Integer(1, 1_000_000), 300 => "300",
        "Seconds with every lane down before a connection fails. On verbs, never less than `NCCL_IB_TIMEOUT` and `NCCL_IB_RETRY_CNT` imply.";
    telemetry: bool = "NCCL_BRAID_TELEMETRY", Flag, true => "1",
        "Publish each lane's counters for [`braid top` and `braid metrics`](tools.md#braid-top), keep a record of them, and take `braid why`'s questions from this machine.";
    telemetry_directory: Option<PathBuf> = "NCCL_BRAID_TELEMETRY_DIR", Optional(parsed::<PathBuf>("a directory")),
        None => "`/var/tmp/braid-UID`, for that user alone",
        "Where those counters and an event log outlive the process. Every user can read a directory that is named.";
    job: Option<String> = "NCCL_BRAID_JOB", Optional(parsed::<String>("a name")), None => "the launcher's",
        "The job's label in telemetry.";
    launch_root: Option<String> = "NCCL_BRAID_ROOT", Optional(parsed::<String>("host or host:port")),
        None => "loopback if all ranks are local, else `MASTER_ADDR` or srun's first node",
        "Where rank 0 awaits the other ranks of a group, `braid bench` or `braid doctor`. The plugin does not use it.";

    cast_enable: bool = "RCCL_IB_QP_SCHED_ENABLE" | "NCCL_IB_QP_SCHED_ENABLE", NumericFlag,
        true => "1", "With 0, `cast` splits every message equally and ignores its other settings.";
    cast_round_robin: bool = "RCCL_IB_QP_SCHED_WRR_ENABLE" | "NCCL_IB_QP_SCHED_WRR_ENABLE",
        NumericFlag, true => "1", "Route unsplit messages by tokens. With 0 they rotate.";
    cast_update_micros: u64 = "RCCL_IB_QP_SCHED_UPDATE_INTERVAL" | "NCCL_IB_QP_SCHED_UPDATE_INTERVAL",
        Integer(1, 60_000_000), 50 => "50", "Microseconds between updates of weights and tokens.";
    cast_reset_millis: u64 = "RCCL_IB_QP_SCHED_RESET_INTERVAL" | "NCCL_IB_QP_SCHED_RESET_INTERVAL",
        Integer(0, i64::MAX as u64), 60_000 => "60000",
        "Milliseconds between restarts of the RTT means; 0 is never.";
    cast_weight: f64 = "RCCL_IB_QP_SCHED_WEIGHT" | "NCCL_IB_QP_SCHED_WEIGHT", Fraction, 0.0 => "0",
        "The newest sample's share of an RTT estimate; 0 is the plain mean.";
    cast_split_min: u32 = "RCCL_IB_QP_SCHED_SPLIT_DATA_MIN" | "NCCL_IB_QP_SCHED_SPLIT_DATA_MIN",
        Integer(1, i32::MAX as u32), 65_536 => "65536",
        "Bytes per lane from which `cast` splits, if `NCCL_IB_SPLIT_DATA_ON_QPS` is on.";
    cast_log_path: Option<PathBuf> = "RCCL_IB_QP_SCHED_LOG_PATH" | "NCCL_IB_QP_SCHED_LOG_PATH",
        Optional(parsed::<PathBuf>("a directory")), None => "no log", "Where to write `cast_log_<host>_<pid>`.";
    cast_log_micros: u64 = "RCCL_IB_QP_SCHED_LOG_INTERVAL" | "NCCL_IB_QP_SCHED_LOG_INTERVAL",
        Integer(1, 60_000_000), 1_000_000 => "1000000",
        "Microseconds between a connection's records in that log.";
    split_data: bool = "NCCL_IB_SPLIT_DATA_ON_QPS", NumericFlag, false => "0",
        "Let `cast` and `even` split messages over lanes, on either transport.";
    queue_pairs: Option<usize> = "NCCL_IB_QPS_PER_CONNECTION", Optional(Integer(1, MAX_LANES)),
        None => "unset", "Lanes per member, if `NCCL_BRAID_LANES` is unset.";

    verbs_disabled: bool = "NCCL_IB_DISABLE", NumericFlag, false => "0", "Do not use verbs.";
    hca: NameFilter = "NCCL_IB_HCA", Names, NameFilter::default() => "all active ports",
        "RDMA ports to use. `^` excludes, `=` asks for whole names, else a name is a prefix.";
    gid_index: Option<u8> = "NCCL_IB_GID_INDEX", Optional(Integer(0, u8::MAX)),
        None => "chosen per port", "The RoCE GID.";
    gid_family: Family = "NCCL_IB_ADDR_FAMILY", FAMILIES, Family::V4 => "AF_INET",
        "The preferred address family of a RoCE GID.";
    roce_version: u8 = "NCCL_IB_ROCE_VERSION_NUM", Integer(1, 2), 2 => "2",
        "The preferred RoCE version.";
    gid_range: Option<IpNet> = "NCCL_IB_ADDR_RANGE", Optional(parsed::<IpNet>("address/bits")), None => "any",
        "The subnet of a RoCE GID.";
    routable_gid_index: u8 = "NCCL_IB_ROUTABLE_FLID_GID_INDEX", Integer(0, u8::MAX), 1 => "1",
        "The InfiniBand GID to use if it has a FLID, for crossing routers.";
    ack_timeout: u8 = "NCCL_IB_TIMEOUT", Integer(0, 31), 20 => "20",
        "A queue pair retransmits after 4.096 µs × 2^n; 0 is never.";
    retry_count: u8 = "NCCL_IB_RETRY_CNT", Integer(0, 7), 7 => "7",
        "Retransmissions before a queue pair fails.";
    partition_index: u16 = "NCCL_IB_PKEY", Integer(0, u16::MAX), 0 => "0", "The P_Key index.";
    service_level: Option<u8> = "NCCL_IB_SL", Optional(Integer(0, 15)), None => "0",
        "The service level. The sender's serves both ends.";
    traffic_class: Option<u8> = "NCCL_IB_TC", Optional(Integer(0, u8::MAX)), None => "0",
        "The traffic class. The sender's serves both ends.";
    credit_traffic_class: Option<u8> = "NCCL_IB_FIFO_TC", Optional(Integer(0, u8::MAX)),
        None => "the sender's", "The traffic class of the receiver's queue pairs, which carry credits.";
    adaptive_routing: Option<bool> = "NCCL_IB_ADAPTIVE_ROUTING", Optional(NumericFlag),
        None => "1 on InfiniBand, 0 on RoCE",
        "Send a large write apart from its immediate, so that switches may spread it.";
    adaptive_routing_threshold: u32 = "NCCL_IB_AR_THRESHOLD", Integer(0, u32::MAX), 8192 => "8192",
        "Bytes above which a write counts as large.";
    relaxed_ordering: u8 = "NCCL_IB_PCI_RELAXED_ORDERING", Integer(0, 2), 2 => "2",
        "1 registers payload memory with relaxed ordering where the library offers it. So does 2, except for receive buffers on AMD GPUs.";
    inline: bool = "NCCL_IB_USE_INLINE", NumericFlag, true => "1",
        "Put credits and tiny messages in the work request, where the device allows.";
    negotiate_options: bool = "NCCL_IB_ECE_ENABLE", NumericFlag, true => "1",
        "Negotiate enhanced connection establishment.";
    fuse: bool = "NCCL_IB_MERGE_NICS", NumericFlag, true => "1", "Allow devices to be fused.";
    merge_functions: bool = "NCCL_IB_MERGE_VFS", NumericFlag, true => "1",
        "Report a card's virtual functions under one PCI path.";
    pci_order: Option<bool> = "NCCL_IB_DEVICE_PCI_ORDER", Optional(NumericFlag),
        None => "1, but 0 under NCCL before 2.29.7", "Number devices by PCI bus id.";
    data_direct: Option<u8> = "NCCL_IB_DATA_DIRECT", Optional(Integer(0, 2)), None => "1 under NCCL 2.27 and later, else 0",
        "With 1, a NIC that has Data Direct is offered as `NAME_dma` and reaches GPU memory that way. 2 offers it both ways.";
    fatal_events_fail: bool = "NCCL_IB_RETURN_ASYNC_EVENTS", NumericFlag, true => "1",
        "Fail a connection as soon as all its members and standbys have had a fatal error. With 0 that is an outage like any other.";
    join_retries: u32 = "NCCL_IB_MQP_RETRY_CNT", Integer(0, 1_000_000), 34 => "34",
        "Retries when connecting a queue pair times out during set-up. Later, the outage timeout applies.";
    join_pause_millis: u64 = "NCCL_IB_MQP_RETRY_SLEEP_MSEC", Integer(0, 1_000_000), 100 => "100",
        "Milliseconds before the first such retry; the wait grows linearly.";
    join_retries_all: bool = "NCCL_IB_MQP_RETRY_ALL", NumericFlag, false => "0", "Retry on any error.";
    route_by_subnet: bool = "NCCL_IB_SUBNET_AWARE_ROUTING", NumericFlag, false => "0",
        "On RoCE, use a device on the peer's subnet if the one that the host names is not.";
    subnet_bits: u8 = "NCCL_IB_SUBNET_PREFIX_LEN", Integer(1, 32), 24 => "24",
        "The length of an IPv4 subnet, for that and for pairing the members of fused devices.";
    skip_flush: bool = "NCCL_GDR_FLUSH_DISABLE", NumericFlag, false => "0",
        "Do not read GPU memory back after a receive.";
    forces_peer_memory: bool = "RCCL_FORCE_ENABLE_GDRDMA", NumericFlag, false => "0",
        "With AMD GPUs, offer GPUDirect although the kernel shows no peer memory.";
    mlx5_is_unlocked: bool = "MLX5_SINGLE_THREADED", NumericFlag, false => "0",
        "libmlx5's own. With 1 its queues have no locks, so braid refuses its devices.";
    wants_sharp: bool = "NCCL_COLLNET_ENABLE", NumericFlag, false => "0",
        "Only draws a warning: there is [no SHARP under braid](install.md#what-changes-on-switching).";

    interfaces: NameFilter = "NCCL_SOCKET_IFNAME", Names, NameFilter::default() => "automatic",
        "Interfaces for TCP; verbs sets up over the first, or the second if that fails. Same form as `NCCL_IB_HCA`.";
    root_address: Option<String> = "NCCL_COMM_ID", Optional(parsed::<String>("host:port")), None => "unset",
        "Without `NCCL_SOCKET_IFNAME` or an `ib*` interface, interfaces on this address's subnet are used.";
    socket_family: Option<Family> = "NCCL_SOCKET_FAMILY", Optional(FAMILIES), None => "either",
        "The address family of sockets.";
    socket_threads: Option<usize> = "NCCL_SOCKET_NTHREADS", Optional(Integer(0, 16)),
        None => "unset", "Worker threads for each TCP half; if unset, a few start when they would help. Times `NCCL_NSOCKS_PERTHREAD`: lanes per member, if `NCCL_BRAID_LANES` is unset.";
    sockets_per_thread: Option<usize> = "NCCL_NSOCKS_PERTHREAD", Optional(Integer(0, 64)),
        None => "unset", "See `NCCL_SOCKET_NTHREADS`.";
    smallest_piece: Option<u32> = "NCCL_SOCKET_MIN_TASKSIZE", Optional(Integer(1, 1 << 30)),
        None => "automatic", "The smallest piece that `adaptive` cuts on TCP; never under 8 KiB.";
    dial_retries: Option<u32> = "NCCL_SOCKET_RETRY_CNT", Optional(Integer(0, 1_000_000)),
        None => "34, but 3 s if the peer's machine refuses", "The first connection to a peer is tried for as long as so many of NCCL's retries would take.";
    dial_pause_millis: u64 = "NCCL_SOCKET_RETRY_SLEEP_MSEC", Integer(0, 1_000_000), 100 => "100",
        "Milliseconds before the first such retry; the wait grows linearly.";
    receive_buffer: Option<usize> = "NCCL_SOCKET_RCVBUF", Optional(Integer(1, i32::MAX as usize)),
        None => "the kernel's", "`SO_RCVBUF` of TCP lanes.";
    send_buffer: Option<usize> = "NCCL_SOCKET_SNDBUF", Optional(Integer(1, i32::MAX as usize)),
        None => "the kernel's", "`SO_SNDBUF` of TCP lanes.";
}

impl Settings {
    /// Returns the settings with a warning for each that is not used as it was given.
    pub fn read(lookup: &dyn Fn(&str) -> Option<String>) -> (Self, Vec<String>) {
        let settings = Self::read_each(&mut Reader::new(lookup));
        for (name, why) in UNUSED {
            if lookup(name).is_some_and(|text| !text.trim().is_empty()) {
                log::info!("{name} is not used: {why}");
            }
        }
        let all = settings.in_effect.iter();
        let warnings = all.filter_map(|each| each.warning.clone()).collect();
        (settings, warnings)
    }

    /// Every setting, in the order of the manual.
    pub fn in_effect(&self) -> &[InEffect] {
        &self.in_effect
    }

    pub fn from_environment() -> (Self, Vec<String>) {
        Self::read(&|name| Some(std::env::var_os(name)?.to_string_lossy().into_owned()))
    }

    #[cfg(any(test, feature = "fuzzing"))]
    pub fn with(pairs: &[(&str, &str)]) -> (Self, Vec<String>) {
        Self::read(&|name| {
            pairs
                .iter()
                .find(|pair| pair.0 == name)
                .map(|pair| pair.1.to_owned())
        })
    }
}

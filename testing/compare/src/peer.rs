//! What braid is held against.

use std::fmt;

use braid_nccl_internals::SOCKET_TABLE;

/// Environment variables.
pub type Settings = &'static [(&'static str, &'static str)];

/// Ways to write the bare loop. Which is quickest depends on the machine.
pub const BLOCKING: (&str, &str) = ("calls", "blocking");
pub const POLLING: (&str, &str) = ("calls", "polling");
pub const ONE_STREAM: (&str, &str) = ("streams", "1");
pub const FOUR_STREAMS: (&str, &str) = ("streams", "4");

/// UCX's puts in flight. With no limit, as by default, it is much slower.
pub const OUTSTANDING: &str = "outstanding";

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Program {
    /// One of NCCL's built-in transports, by the symbol of its table.
    Nccl {
        version: &'static str,
        symbol: &'static str,
    },
    Braid,
    /// One that is no plugin, and that its row's measure runs itself.
    Other,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Peer {
    pub name: &'static str,
    pub program: Program,
    /// For this side only.
    pub settings: Settings,
    /// Other settings to try. Each is tried briefly, and the best is used.
    pub alternatives: &'static [Settings],
}

impl fmt::Display for Peer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name)?;
        match self.program {
            Program::Nccl { version, .. } => write!(f, " {version}"),
            Program::Braid | Program::Other => Ok(()),
        }
    }
}

const fn peer(name: &'static str, program: Program, settings: Settings) -> Peer {
    Peer {
        name,
        program,
        settings,
        alternatives: &[],
    }
}

const fn built_in(name: &'static str, version: &'static str, symbol: &'static str) -> Peer {
    peer(name, Program::Nccl { version, symbol }, &[])
}

const fn sockets(threads: &'static str, each: &'static str) -> [(&'static str, &'static str); 2] {
    [
        ("NCCL_SOCKET_NTHREADS", threads),
        ("NCCL_NSOCKS_PERTHREAD", each),
    ]
}

const fn queue_pairs(
    count: &'static str,
    split: &'static str,
) -> [(&'static str, &'static str); 2] {
    [
        ("NCCL_IB_QPS_PER_CONNECTION", count),
        ("NCCL_IB_SPLIT_DATA_ON_QPS", split),
    ]
}

pub const NET_IB: Peer = built_in("net_ib", "2.32.3", "ncclNetIb");
pub const NET_IB_2_21: Peer = built_in("net_ib", "2.21.5", "ncclNetIb");
pub const NET_IB_4: Peer = Peer {
    settings: &[
        ("NCCL_IB_QPS_PER_CONNECTION", "4"),
        // For RoCE: the soft fabric has no sysfs entries from which to choose.
        ("NCCL_IB_GID_INDEX", "3"),
    ],
    ..NET_IB
};

pub const NET_IB_ROCE: Peer = Peer {
    settings: &[("NCCL_IB_GID_INDEX", "3")],
    ..NET_IB
};

/// For a message that braid cuts over four lanes.
pub const NET_IB_SPLIT: Peer = Peer {
    settings: &queue_pairs("4", "1"),
    ..NET_IB
};

pub const NET_IB_TUNED: Peer = Peer {
    settings: &queue_pairs("4", "0"),
    alternatives: &[&queue_pairs("4", "1"), &queue_pairs("1", "0")],
    ..NET_IB
};

/// For rows that set its queue pairs themselves.
pub const NET_IB_ANY: Peer = Peer {
    alternatives: &[&[("NCCL_IB_SPLIT_DATA_ON_QPS", "1")]],
    settings: &[("NCCL_IB_SPLIT_DATA_ON_QPS", "0")],
    ..NET_IB
};

pub const SOCKET: Peer = built_in("socket", "2.32.3", SOCKET_TABLE);
/// For rows that set its sockets themselves.
pub const SOCKET_ANY: Peer = Peer {
    settings: &[("NCCL_SOCKET_NTHREADS", "1")],
    ..SOCKET
};
pub const SOCKET_4: Peer = Peer {
    settings: &sockets("1", "4"),
    ..SOCKET
};
/// The first two are what NCCL chooses by itself on AWS and on Google Cloud.
pub const SOCKET_TUNED: Peer = Peer {
    settings: &sockets("2", "8"),
    alternatives: &[
        &sockets("4", "1"),
        &sockets("1", "16"),
        &sockets("4", "4"),
        &sockets("2", "16"),
    ],
    ..SOCKET
};

pub const CAST: Peer = peer(
    "braid cast",
    Program::Braid,
    &[("NCCL_BRAID_POLICY", "cast")],
);
pub const FOUR_LANES: Peer = peer("4 lanes", Program::Braid, &[("NCCL_BRAID_LANES", "4")]);
pub const ONE_CONNECTION: Peer = peer("1 connection", Program::Braid, &[]);
pub const NO_STANDBY: Peer = peer("no standby", Program::Braid, &[("NCCL_BRAID_STANDBY", "0")]);
pub const NO_TELEMETRY: Peer = peer(
    "no telemetry",
    Program::Braid,
    &[("NCCL_BRAID_TELEMETRY", "0")],
);

pub const BARE_LOOP: Peer = Peer {
    alternatives: &[
        &[POLLING, ONE_STREAM],
        &[BLOCKING, FOUR_STREAMS],
        &[POLLING, FOUR_STREAMS],
    ],
    ..peer("bare loop", Program::Other, &[BLOCKING, ONE_STREAM])
};

pub const TWO_SIDED: Peer = peer("two-sided", Program::Other, &[]);
pub const OPEN_MPI: Peer = peer("Open MPI", Program::Other, &[]);
pub const UCX: Peer = Peer {
    alternatives: &[
        &[(OUTSTANDING, "1")],
        &large_segments("8"),
        &large_segments("1"),
    ],
    ..peer("ucx_perftest", Program::Other, &[(OUTSTANDING, "8")])
};

const fn large_segments(outstanding: &'static str) -> [(&'static str, &'static str); 3] {
    [
        ("UCX_TCP_TX_SEG_SIZE", "256k"),
        ("UCX_TCP_RX_SEG_SIZE", "256k"),
        (OUTSTANDING, outstanding),
    ]
}

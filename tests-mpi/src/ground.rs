//! What carries a case's traffic.

use braid_soft_fabric::{Config, LinkLayer, PathConfig};

use crate::Env;
use crate::options::{flag, host_file, option};

/// Describe the site's network, so they pass from the caller to the ranks on real devices.
const SITE_SETTINGS: [&str; 8] = [
    "NCCL_IB_HCA",
    "NCCL_IB_GID_INDEX",
    "NCCL_IB_ADDR_FAMILY",
    "NCCL_IB_ROCE_VERSION_NUM",
    "NCCL_IB_PKEY",
    "NCCL_IB_SL",
    "NCCL_IB_TC",
    "NCCL_IB_FIFO_TC",
];

/// A soft fabric starts with four paths that take no time; see [`crate::Rank::fabric`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Ground {
    Tcp,
    TcpV6,
    /// The machine's own libibverbs under `BRAID_TEST_RDMA` or a host file, and otherwise
    /// [`Ground::SoftInfiniBand`].
    Verbs,
    SoftInfiniBand,
    SoftRoce,
}

impl Ground {
    pub fn is_tcp(self) -> bool {
        matches!(self, Self::Tcp | Self::TcpV6)
    }

    pub(crate) fn fabric(self) -> Option<Config> {
        let link_layer = match self {
            Self::Tcp | Self::TcpV6 => return None,
            Self::Verbs if flag("BRAID_TEST_RDMA") || host_file().is_some() => return None,
            Self::Verbs | Self::SoftInfiniBand => LinkLayer::InfiniBand,
            Self::SoftRoce => LinkLayer::Roce,
        };
        Some(Config {
            paths: vec![PathConfig::default(); 4],
            link_layer,
            ..Config::default()
        })
    }

    pub(crate) fn env(self) -> Env {
        let transport = if self.is_tcp() { "tcp" } else { "verbs" };
        let mut env = Env::default().set("NCCL_BRAID_TRANSPORT", transport);
        let interface = match host_file() {
            Some(_) => option("NCCL_SOCKET_IFNAME"),
            None => Some("lo".into()),
        };
        if let Some(interface) = interface {
            env = env.set("NCCL_SOCKET_IFNAME", interface);
        }
        if self == Self::TcpV6 {
            env = env.set("NCCL_SOCKET_FAMILY", "AF_INET6");
        }
        if self.fabric().is_none() {
            for name in SITE_SETTINGS {
                env.0.extend(option(name).map(|value| (name.into(), value)));
            }
        }
        env
    }
}

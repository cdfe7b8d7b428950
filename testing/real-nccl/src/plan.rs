//! What a job runs on.

use std::env::consts::ARCH;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::Result;
use braid_soft_fabric::{Config, Fabric};

use crate::Build;

/// The release that figures are taken with.
pub const NEWEST: &str = "2.32.3";

#[derive(Clone)]
pub struct Plan {
    pub build: Build,
    pub gpu: Gpu,
    pub net: Net,
    pub ground: Ground,
    pub ranks: usize,
    /// Each rank's machine, in order, if they are to be [namespaces](crate::hosts) that ranks can share.
    /// These divide a soft fabric's devices among them, and TCP goes through their switch.
    pub hosts: Vec<usize>,
    /// The PCI function of each RDMA device or interface in turn, as in `e1:00.1`. Those that
    /// differ only in the last digit are ports of one card. With none, no NIC has a PCI parent.
    pub functions: &'static [&'static str],
    /// Whether each rank has such devices of its own, so that one end's can fail alone.
    pub has_own_nics: bool,
    /// Whether only the first NIC is on the GPU's PCI switch, and each other on one of its own.
    pub has_switch_each: bool,
    /// How NICs reach the stand-in's memory, if they do.
    pub gpu_direct: Option<GpuDirect>,
    /// Whether each RDMA device has a Data Direct function.
    pub data_direct: bool,
    /// Changes a soft fabric, and the directory that stands for `/sys`, before any rank starts.
    pub furnish: fn(&Fabric, &Path) -> Result<()>,
    /// Each rank's `ulimit -n`.
    pub descriptors: Option<u64>,
    /// For NCCL and braid. None is inherited.
    pub settings: Vec<(String, String)>,
    /// How long an operation may take.
    pub patience: Duration,
    /// Whether NCCL does not tell its release, as when it is linked statically.
    pub hides_release: bool,
    /// Whether [`crate::Job::take_calls`] is to work, which slows every call.
    pub records: bool,
}

#[derive(Clone)]
pub enum Gpu {
    /// Under this release of NCCL.
    StandIn(String),
    /// All ranks share the machine's first GPU, under these libraries.
    Real { nccl: PathBuf, cudart: PathBuf },
}

impl Gpu {
    /// Why the stand-in cannot run on this architecture, if it cannot.
    pub fn stand_in_obstacle(architecture: &str) -> Option<String> {
        (architecture != "x86_64").then(|| "the stand-in GPU needs x86-64".into())
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum GpuDirect {
    DmaBuf,
    PeerMemory,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Net {
    Braid,
    /// NCCL's own: net_ib on verbs, and otherwise its socket transport.
    Own,
}

#[derive(Clone, Debug)]
pub enum Ground {
    /// Verbs, on a soft fabric.
    Verbs(Config),
    /// TCP.
    Loopback,
    /// TCP between two network namespaces, on paths with these rates in MB/s. Ranks alternate.
    Routed(Vec<f64>),
    /// TCP, with each rank in a network namespace that has two virtual interfaces.
    TwoNetworks,
}

impl Ground {
    /// With paths such as `30,30,30,6`.
    pub fn verbs(paths: &str) -> Result<Self> {
        Ok(Self::Verbs(paths.parse()?))
    }
}

/// Reads the value of `--set`.
pub fn parse_setting(text: &str) -> Result<(String, String), &'static str> {
    text.split_once('=')
        .map(|(name, value)| (name.trim().to_owned(), value.to_owned()))
        .filter(|(name, _)| !name.is_empty())
        .ok_or("expected NAME=VALUE")
}

impl Plan {
    /// Two ranks on the stand-in GPU, over this checkout's braid.
    pub fn new(release: &str, ground: Ground) -> Self {
        Self {
            build: Build::at(&Path::new(env!("CARGO_MANIFEST_DIR")).join("../../build")),
            gpu: Gpu::StandIn(release.into()),
            net: Net::Braid,
            ground,
            ranks: 2,
            hosts: Vec::new(),
            functions: &[],
            has_own_nics: false,
            has_switch_each: false,
            gpu_direct: None,
            data_direct: false,
            furnish: |_, _| Ok(()),
            descriptors: None,
            settings: Vec::new(),
            patience: Duration::from_secs(30),
            hides_release: false,
            records: false,
        }
    }

    #[must_use]
    pub fn over(self, net: Net) -> Self {
        Self { net, ..self }
    }

    #[must_use]
    pub fn ranks(self, ranks: usize) -> Self {
        Self { ranks, ..self }
    }

    #[must_use]
    pub fn cards(self, functions: &'static [&'static str]) -> Self {
        Self { functions, ..self }
    }

    #[must_use]
    pub fn set(mut self, name: &str, value: impl ToString) -> Self {
        self.settings.push((name.into(), value.to_string()));
        self
    }

    /// Has NCCL use this many channels, each of which is a connection to each neighbour.
    #[must_use]
    pub fn channels(self, count: usize) -> Self {
        self.set("NCCL_MIN_NCHANNELS", count)
            .set("NCCL_MAX_NCHANNELS", count)
            .set("NCCL_NCHANNELS_PER_NET_PEER", count)
    }

    /// Sends and receives have no LL128, and use LL only when they are small.
    #[must_use]
    pub fn protocol(self, name: &str) -> Self {
        self.set("NCCL_PROTO", name)
            .set("NCCL_ALLOC_P2P_NET_LL_BUFFERS", u8::from(name == "LL"))
    }

    /// Has NCCL send from and receive into the GPU's memory, with a flush.
    #[must_use]
    pub fn gpu_direct(mut self, how: GpuDirect) -> Self {
        self.gpu_direct = Some(how);
        self.set("NCCL_NET_GDR_LEVEL", "SYS")
            .set("NCCL_NET_GDR_READ", 1)
            .set("NCCL_NET_FORCE_FLUSH", 1)
    }

    /// For [`crate::Job::open_many`], under the usual limit on descriptors.
    #[must_use]
    pub fn crowded(mut self) -> Self {
        self.descriptors = Some(1024);
        if let Ground::Verbs(config) = &mut self.ground {
            config.firmware_time = Duration::from_micros(500);
        }
        self.ranks(4)
    }

    /// Why this machine cannot run it, if it cannot.
    pub fn obstacle(&self) -> Option<String> {
        if let (Gpu::StandIn(_), Some(obstacle)) = (&self.gpu, Gpu::stand_in_obstacle(ARCH)) {
            return Some(obstacle);
        }
        let is_routed = matches!(self.ground, Ground::Routed(_) | Ground::TwoNetworks);
        let needs_root = is_routed || self.has_own_sysfs() || !self.hosts.is_empty();
        needs_root.then(braid_faults::Network::obstacle).flatten()
    }

    pub(crate) fn host_count(&self) -> usize {
        self.hosts.last().map_or(0, |last| last + 1)
    }

    /// Which of its machine's GPUs a rank has.
    pub(crate) fn slot(&self, rank: usize) -> usize {
        self.hosts
            .iter()
            .take(rank)
            .filter(|&&host| host == self.hosts[rank])
            .count()
    }

    pub(crate) fn has_own_sysfs(&self) -> bool {
        !self.functions.is_empty() || self.gpu_direct == Some(GpuDirect::PeerMemory)
    }

    /// The name by which NCCL must know the network.
    pub fn carrier(&self) -> &'static str {
        match (self.net, &self.ground) {
            (Net::Braid, _) => "braid",
            (Net::Own, Ground::Verbs(_)) => "IB",
            (Net::Own, _) => "Socket",
        }
    }
}

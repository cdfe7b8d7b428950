//! The network under a soak, and the ways in which it can break.

use std::path::Path;
use std::process::Command;
use std::time::Duration;

use anyhow::Result;
use braid_soft_fabric::{Config, Fabric, Fault, LinkLayer, Placement, Rate};
use rand::RngExt;

use super::Transport;
use super::plan::SeededRng;
use crate::{End, Network, Treatment};

const PATHS: usize = 4;
const DEVICES: usize = 2;

/// In MB/s. Bursts meet and queue, so that a fault finds pieces in flight.
const PATH_RATE: f64 = 60.0;

pub enum Ground {
    SoftFabric(Fabric),
    Namespaces(Network),
    /// Only killed lanes and peers disturb it.
    Loopback,
}

/// Something that is wrong until it is repaired.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum NetworkFault {
    DeadPath(usize),
    /// Lost acknowledgements on verbs; resets on TCP.
    HalfDeadPath(usize),
    /// A write stops midway and its path dies; on TCP, all of one machine's streams are aborted.
    Cut(usize),
    SlowPath(usize),
    LinkDown(usize),
    Outage,
}

impl NetworkFault {
    pub fn pick(rng: &mut SeededRng) -> Self {
        let path = rng.random_range(0..PATHS);
        match rng.random_range(0..16) {
            0..5 => Self::DeadPath(path),
            5..10 => Self::HalfDeadPath(path),
            10..12 => Self::Cut(path),
            12..14 => Self::SlowPath(path),
            14 => Self::LinkDown(path % 2),
            _ => Self::Outage,
        }
    }
}

impl Ground {
    pub fn new(transport: Transport, seed: u64) -> Result<Self> {
        Ok(match transport {
            Transport::Verbs => {
                let mut config: Config = vec![PATH_RATE.to_string(); PATHS].join(",").parse()?;
                config.link_layer = LinkLayer::Roce;
                config.placement = Placement::Hash { seed };
                config.devices = DEVICES;
                Self::SoftFabric(Fabric::create(&config)?)
            }
            Transport::Tcp if Network::obstacle().is_some() => Self::Loopback,
            Transport::Tcp => Self::Namespaces(Network::new(&[PATH_RATE; PATHS])?),
        })
    }

    pub fn name(&self) -> &'static str {
        match self {
            Self::SoftFabric(_) => "the soft fabric",
            Self::Namespaces(_) => "TCP between network namespaces",
            Self::Loopback => "loopback, without path faults, since namespaces need root",
        }
    }

    pub fn admit(&self, machine: End, build: &Path, command: &mut Command) -> Result<()> {
        command.env("NCCL_SOCKET_IFNAME", "=lo");
        match self {
            Self::SoftFabric(fabric) => drop(command.envs(fabric.env(build.join("soft-fabric")))),
            Self::Namespaces(network) => network.enter(machine, command)?,
            Self::Loopback => {}
        }
        Ok(())
    }

    /// Brings a fault about, or repairs it.
    pub fn set(&self, fault: NetworkFault, is_on: bool) -> Result<()> {
        match self {
            Self::SoftFabric(fabric) => set_on_fabric(fabric, fault, is_on),
            Self::Namespaces(network) => set_on_network(network, fault, is_on)?,
            Self::Loopback => {}
        }
        Ok(())
    }

    /// Calls that a real device would have refused, or punished.
    pub fn violations(&self) -> u64 {
        match self {
            Self::SoftFabric(fabric) => fabric.counters().violations,
            _ => 0,
        }
    }
}

fn set_on_fabric(fabric: &Fabric, fault: NetworkFault, is_on: bool) {
    let set = |path, fault| fabric.set_fault(path, if is_on { fault } else { Fault::None });
    match fault {
        NetworkFault::Cut(path) if is_on => fabric.cut_next_write(path, 1000),
        NetworkFault::Cut(path) => {
            // No write is this long, so a cut that has not yet struck never does.
            fabric.cut_next_write(path, u32::MAX);
            set(path, Fault::None);
        }
        NetworkFault::DeadPath(path) => set(path, Fault::Silent),
        NetworkFault::HalfDeadPath(path) => set(path, Fault::LoseAcks),
        NetworkFault::SlowPath(path) => {
            let (rate, delay) = if is_on { (3.0, 2) } else { (PATH_RATE, 0) };
            fabric.set_rate(path, Rate::megabytes_per_second(rate));
            fabric.set_delay(path, Duration::from_millis(delay));
        }
        NetworkFault::LinkDown(device) => fabric.set_port_up(device, !is_on),
        NetworkFault::Outage => (0..PATHS).for_each(|path| set(path, Fault::Silent)),
    }
}

fn set_on_network(network: &Network, fault: NetworkFault, is_on: bool) -> Result<()> {
    let or_forward = |treatment| if is_on { treatment } else { Treatment::Forward };
    let machine = |number: usize| [End::Sender, End::Receiver][number % 2];
    match fault {
        NetworkFault::Cut(number) if is_on => network.abort_streams(machine(number)),
        NetworkFault::Cut(_) => Ok(()),
        NetworkFault::DeadPath(path) => network.treat(path, or_forward(Treatment::Drop)),
        NetworkFault::HalfDeadPath(path) => network.treat(path, or_forward(Treatment::Reset)),
        NetworkFault::SlowPath(path) => network.set_rate(path, if is_on { 3.0 } else { PATH_RATE }),
        NetworkFault::LinkDown(number) => network.set_link_up(machine(number), !is_on),
        NetworkFault::Outage => network.treat_all(or_forward(Treatment::Drop)),
    }
}

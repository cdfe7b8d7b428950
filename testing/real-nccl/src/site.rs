//! A job's ground and files, and the command that puts a process on them.

use std::fs::{self, File};
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use braid_faults::{Cluster, End, Network};
use braid_soft_fabric::Fabric;
use tempfile::TempDir;

use crate::hosts::Hosts;
use crate::machine::{self, Nic};
use crate::protocol::{RankSetup, Setup};
use crate::{Gpu, GpuDirect, Ground, Log, Net, Plan};

/// Features that need more of a GPU than the stand-in has.
const STAND_IN_SETTINGS: [(&str, &str); 2] =
    [("NCCL_CUMEM_ENABLE", "0"), ("NCCL_CUMEM_HOST_ENABLE", "0")];

/// Loading a kernel or allocating waits for the whole GPU, where the other rank's kernel may
/// already be waiting for this one's. So all of that is done at the start.
const SHARED_GPU_SETTINGS: [(&str, &str); 2] = [
    ("CUDA_MODULE_LOADING", "EAGER"),
    ("NCCL_RUNTIME_CONNECT", "0"),
];

pub enum Wires {
    Fabric(Fabric),
    Loopback,
    Routed(Network),
    TwoNetworks(Cluster),
}

pub struct Site {
    pub plan: Plan,
    pub wires: Wires,
    pub hosts: Option<Hosts>,
    files: TempDir,
}

impl Site {
    pub fn new(plan: &Plan) -> Result<Self> {
        ensure!((2..=32).contains(&plan.ranks), "a job has 2 to 32 ranks");
        let wires = match &plan.ground {
            Ground::Verbs(config) => Wires::Fabric(Fabric::create_nameless(config)?),
            Ground::Loopback => Wires::Loopback,
            Ground::Routed(rates) => Wires::Routed(Network::duplex(rates)?),
            Ground::TwoNetworks => Wires::TwoNetworks(Cluster::new(plan.ranks)?),
        };
        // The soft fabric copies between processes by their ids.
        let hosts = || Hosts::new(plan.host_count(), !matches!(wires, Wires::Fabric(_)));
        let site = Self {
            hosts: (!plan.hosts.is_empty()).then(hosts).transpose()?,
            plan: plan.clone(),
            wires,
            files: tempfile::tempdir()?,
        };
        let (each, machines) = (
            plan.functions.len(),
            if plan.has_own_nics { plan.ranks } else { 1 },
        );
        let nics: Vec<_> = (0..each * machines).map(|n| site.nic(n)).collect();
        let has_peer_memory = plan.gpu_direct == Some(GpuDirect::PeerMemory);
        machine::build_sysfs(site.files.path(), &nics, has_peer_memory)?;
        for rank in 0..plan.ranks {
            let gpus = plan
                .hosts
                .iter()
                .filter(|&&host| host == plan.hosts[rank])
                .count();
            let topology = machine::topology(gpus.max(1), &nics[..each], plan.data_direct);
            fs::write(site.file(format!("topology-{rank}.xml")), topology)?;
        }
        if let Wires::Fabric(fabric) = &site.wires {
            fabric.set_peer_memory(has_peer_memory);
            for (device, nic) in nics.iter().enumerate() {
                let card = nic.function.trim_end_matches(|c| c != '.');
                let first = nics.iter().position(|nic| nic.function.starts_with(card));
                fabric.set_card(device, device / each * each + first.unwrap_or(0));
                if plan.data_direct {
                    fabric.set_data_direct(device);
                }
            }
            (plan.furnish)(fabric, site.files.path())?;
        }
        Ok(site)
    }

    fn nic(&self, number: usize) -> Nic {
        let nth = number % self.plan.functions.len();
        Nic {
            switch: match self.plan.has_switch_each && nth > 0 {
                true => format!("c{nth}:00.0"),
                false => machine::GPU_SWITCH.into(),
            },
            class_path: match self.wires {
                Wires::Fabric(_) => format!("infiniband/soft{number}"),
                _ => format!("net/{}", Cluster::INTERFACES[number]),
            },
            function: self.plan.functions[nth],
        }
    }

    fn file(&self, name: impl AsRef<Path>) -> PathBuf {
        self.files.path().join(name)
    }

    pub fn log(&self, process: usize) -> Log {
        let ranks = match self.plan.gpu {
            Gpu::StandIn(_) => process..process + 1,
            Gpu::Real { .. } => 0..self.plan.ranks,
        };
        let logs = ranks.map(|rank| format!("{rank}.log"));
        let files = logs.chain([format!("{process}.out")]);
        let bytes = files.flat_map(|name| fs::read(self.file(name)).unwrap_or_default());
        Log(String::from_utf8_lossy(&Vec::from_iter(bytes)).into_owned())
    }

    /// What each process is to be told first.
    pub fn setups(&self) -> Result<Vec<Setup>> {
        let Plan { build, ranks, .. } = &self.plan;
        let setup = |cudart, ranks| Setup {
            cudart,
            ranks,
            hides_release: self.plan.hides_release,
            recorded: self.plan.records.then(|| build.plugin.clone()),
        };
        let rank = |number, nccl| RankSetup {
            machine: format!("machine-{}", self.plan.hosts.get(number).unwrap_or(&number)),
            nccl,
            log: self.file(format!("{number}.log")),
        };
        match &self.plan.gpu {
            Gpu::StandIn(release) => {
                let cudart = build.cudart()?;
                let nccl = build.nccl(release)?;
                let alone = |number| setup(cudart.clone(), vec![rank(number, nccl.clone())]);
                Ok((0..*ranks).map(alone).collect())
            }
            Gpu::Real { nccl, cudart } => {
                // The loader would give every name of one file the same variables.
                let copy = |number| {
                    let copy = self.file(format!("libnccl-{number}.so"));
                    fs::copy(nccl, &copy).with_context(|| nccl.display().to_string())?;
                    Ok(rank(number, copy))
                };
                let copies = (0..*ranks).map(copy).collect::<Result<_>>()?;
                Ok(vec![setup(cudart.clone(), copies)])
            }
        }
    }

    pub fn command(&self, process: usize) -> Result<Command> {
        let Plan { build, .. } = &self.plan;
        self.command_for(build.nccl_job()?, "rank", process)
    }

    /// On that process's machine, with none of the job's settings.
    pub fn command_beside(&self, process: usize, program: &Path) -> Command {
        let mut command = match &self.hosts {
            Some(hosts) => hosts.command(self.plan.hosts[process], program),
            None => Command::new(program),
        };
        braid_faults::forget_host_settings(&mut command);
        command
    }

    /// Any program, as that process would be run.
    pub fn command_for(&self, program: PathBuf, verb: &str, process: usize) -> Result<Command> {
        let Plan { build, .. } = &self.plan;
        let mut command = match self.plan.net {
            Net::Own => self.command_beside(process, &program),
            // As the manual tells users to.
            Net::Braid => {
                let mut braid = self.command_beside(process, &build.braid_command()?);
                braid.args(["env", "--strict", "--by-name", "--library"]);
                braid.arg(build.braid_library()?);
                braid.arg("--").arg(program);
                braid
            }
        };
        let out = File::create(self.file(format!("{process}.out")))?;
        command.arg(verb).stdout(out.try_clone()?).stderr(out);
        command.envs([
            ("NCCL_DEBUG", "INFO"),
            ("NCCL_DEBUG_SUBSYS", "INIT,GRAPH"),
            ("NCCL_SOCKET_IFNAME", "lo"),
            // Its port is fixed, and so shared by all jobs on a machine.
            ("NCCL_RAS_ENABLE", "0"),
        ]);
        match self.hosts {
            // The stand-in's GPUs reach each other only through shared memory.
            Some(_) => command.envs([
                ("NCCL_SOCKET_IFNAME", Cluster::INTERFACES[0]),
                ("NCCL_P2P_DISABLE", "1"),
            ]),
            None => command.env("NCCL_BRAID_TELEMETRY_DIR", self.file("telemetry")),
        };
        if self.plan.net == Net::Own {
            command.envs([
                ("NCCL_NET_PLUGIN", "none"),
                ("NCCL_NET", self.plan.carrier()),
            ]);
        }
        let mut libraries = Vec::from_iter(self.connect(process, &mut command)?);
        match self.plan.gpu {
            Gpu::StandIn(_) => {
                libraries.push(std::path::absolute(build.real_nccl.join("gpu"))?);
                command.env(
                    "NCCL_TOPO_FILE",
                    self.file(format!("topology-{process}.xml")),
                );
                command.env("STAND_IN_GPU_SLOT", self.plan.slot(process).to_string());
                command.env("RANK", process.to_string());
                command.envs(STAND_IN_SETTINGS)
            }
            Gpu::Real { .. } => command.envs(SHARED_GPU_SETTINGS),
        };
        let inherited = std::env::var_os("LD_LIBRARY_PATH");
        libraries.extend(inherited.iter().flat_map(std::env::split_paths));
        command.env("LD_LIBRARY_PATH", std::env::join_paths(libraries)?);
        command.envs(self.plan.settings.iter().cloned());
        if self.plan.gpu_direct == Some(GpuDirect::DmaBuf) {
            command.env("STAND_IN_GPU_DMA_BUF", "1");
        }
        if let Some(limit) = self.plan.descriptors {
            machine::limit_descriptors(limit, &mut command);
        }
        if self.plan.has_own_sysfs() {
            machine::enter_sysfs(self.files.path(), &mut command);
        }
        Ok(command)
    }

    /// On a soft fabric, unless every process has them all.
    fn own_devices(&self, process: usize) -> Option<Range<usize>> {
        let (machine, each) = match (&self.plan.ground, self.plan.hosts.get(process)) {
            (Ground::Verbs(config), Some(&host)) => (host, config.devices / self.plan.host_count()),
            _ => (
                process,
                self.plan
                    .has_own_nics
                    .then_some(self.plan.functions.len())?,
            ),
        };
        Some(machine * each..(machine + 1) * each)
    }

    /// Puts a process on the wires. Returns a directory of libraries that it needs for them.
    fn connect(&self, process: usize, command: &mut Command) -> Result<Option<PathBuf>> {
        match &self.wires {
            Wires::Fabric(fabric) => {
                let verbs = self.plan.build.libibverbs()?;
                command.env(braid_soft_fabric::FABRIC_VARIABLE, fabric.file());
                command.env("NCCL_BRAID_TRANSPORT", "verbs");
                if let Some(own) = self.own_devices(process) {
                    let own = own.map(|it| format!("soft{it}"));
                    command.env("NCCL_IB_HCA", format!("={}", Vec::from_iter(own).join(",")));
                }
                // NCCL would otherwise prefer a real libibverbs.so.
                command.env("NCCL_IBVERBS_LIB", &verbs);
                return Ok(verbs.parent().map(Into::into));
            }
            Wires::Loopback => {}
            Wires::Routed(network) => {
                network.enter([End::Sender, End::Receiver][process % 2], command)?;
            }
            Wires::TwoNetworks(cluster) => {
                cluster.enter(process, command)?;
                command.env("NCCL_SOCKET_IFNAME", Cluster::INTERFACES.join(","));
            }
        }
        command.env("NCCL_IB_DISABLE", "1");
        Ok(None)
    }
}

//! Whether a NIC can register GPU memory by its address, judged as NCCL and RCCL do.

use std::fs::File;
use std::io::{BufRead, BufReader};
use std::path::Path;

use crate::settings::Settings;

/// NVIDIA's, then AMD's.
const PEER_MEMORY_MODULES: [&str; 6] = [
    "sys/module/nvidia_peermem/version",
    "sys/kernel/mm/memory_peers/nv_mem/version",
    "sys/kernel/mm/memory_peers/nv_mem_nc/version",
    "sys/kernel/mm/memory_peers/amdkfd/version",
    "sys/kernel/memory_peers/amdkfd/version",
    "sys/memory_peers/amdkfd/version",
];

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Gpus {
    pub nvidia: bool,
    pub amd: bool,
    pub peer_memory: bool,
}

impl Gpus {
    pub fn find(root: &Path, settings: &Settings) -> Self {
        let exists = |path: &str| root.join(path).exists();
        let amd = exists("dev/kfd");
        Self {
            nvidia: exists("dev/nvidiactl"),
            amd,
            peer_memory: PEER_MEMORY_MODULES.into_iter().any(exists)
                || amd && (settings.forces_peer_memory || takes_peer_clients(root)),
        }
    }
}

/// Some kernels have peer memory built in and show nothing of it in sysfs. amdgpu then uses it by itself.
fn takes_peer_clients(root: &Path) -> bool {
    let is_the_function = |line: String| {
        let mut words = line.split_whitespace().skip(1);
        matches!(words.next(), Some("t" | "T"))
            && words.next() == Some("ib_register_peer_memory_client")
    };
    File::open(root.join("proc/kallsyms")).is_ok_and(|symbols| {
        let mut lines = BufReader::new(symbols).lines().map_while(Result::ok);
        lines.any(is_the_function)
    })
}

//! What a job has under NCCL's own transport and not under braid. The log and the doctor both say it.

use super::{Gpus, Properties};
use crate::settings::Settings;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "full", derive(serde::Serialize, serde::Deserialize))]
pub enum Feature {
    GpuDirect,
    Sharp,
    Gin,
    /// For traffic that NCCL keeps from any plugin. That takes nothing from the job.
    Failover,
}

#[derive(Clone, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "full", derive(serde::Serialize, serde::Deserialize))]
pub struct Loss {
    pub feature: Feature,
    pub summary: String,
    pub remedy: String,
}

/// For a process that uses these RDMA ports.
pub fn losses(ports: &[&Properties], gpus: Gpus, settings: &Settings) -> Vec<Loss> {
    let mut all = Vec::new();
    let mut add = |feature, summary: &str, remedy: &str| {
        let (summary, remedy) = (summary.into(), remedy.into());
        all.push(Loss {
            feature,
            summary,
            remedy,
        });
    };
    // RCCL turns GPUDirect on only for a NIC that takes GPU memory by its address.
    let is_staged =
        |port: &&&Properties| !port.peer_memory && (gpus.amd || gpus.nvidia && !port.dma_buf);
    let staged = Vec::from_iter(
        ports
            .iter()
            .filter(is_staged)
            .map(|port| port.name.as_str()),
    );
    if !staged.is_empty() {
        let names = staged.join(", ");
        add(
            Feature::GpuDirect,
            &format!("{names} cannot reach GPU memory, so every byte is copied through the host"),
            match gpus.amd {
                true => {
                    "Use AMD's amdgpu driver with a kernel or an OFED that has peer memory; dma-buf alone is not enough for RCCL."
                }
                false => {
                    "Run `modprobe nvidia-peermem`, or use Linux 5.12 and rdma-core 34 or later with a NIC driver that has dma-buf."
                }
            },
        );
    }
    if settings.wants_sharp && !ports.is_empty() {
        add(
            Feature::Sharp,
            "NCCL_COLLNET_ENABLE=1 has no effect: NCCL takes SHARP only from its net plugin, and braid has none",
            "Remove the setting, or run jobs that need SHARP on the vendor's plugin.",
        );
    }
    match settings.nccl_release.filter(|_| !ports.is_empty()) {
        Some(22_807..22_907) => add(
            Feature::Gin,
            "this NCCL takes GIN only from its net plugin, so under braid it has no GIN, one-sided operations or symmetric memory between machines",
            "If the job needs them, use NCCL 2.29.7 or later.",
        ),
        Some(22_907..) => add(
            Feature::Failover,
            "NCCL runs GIN and one-sided operations on queue pairs of its own, without braid's failover and telemetry",
            "Collectives, sends and receives have both.",
        ),
        _ => {}
    }
    all
}

#[cfg(test)]
mod tests {
    use super::*;

    fn lost(port: Properties, gpus: Gpus, release: Option<u32>) -> Vec<Feature> {
        let mut settings = Settings::with(&[]).0;
        settings.nccl_release = release;
        Vec::from_iter(
            losses(&[&port], gpus, &settings)
                .iter()
                .map(|it| it.feature),
        )
    }

    #[test]
    fn gpudirect_needs_peer_memory_on_amd_and_either_way_on_nvidia() {
        for (nvidia, amd, peer_memory, dma_buf, is_lost) in [
            (false, false, false, false, false),
            (true, false, false, false, true),
            (true, false, false, true, false),
            (true, false, true, false, false),
            (false, true, false, true, true),
            (false, true, true, false, false),
        ] {
            let port = Properties {
                peer_memory,
                dma_buf,
                ..Properties::default()
            };
            let gpus = Gpus {
                nvidia,
                amd,
                peer_memory,
            };
            assert_eq!(
                lost(port, gpus, None) == [Feature::GpuDirect],
                is_lost,
                "{gpus:?}"
            );
        }
    }

    #[test]
    fn what_becomes_of_gin_depends_on_the_release() {
        let at = |release| lost(Properties::default(), Gpus::default(), Some(release));
        assert_eq!(at(22_803), []);
        assert_eq!([at(22_807), at(22_903)], [[Feature::Gin]; 2]);
        assert_eq!(at(22_907), [Feature::Failover]);
    }
}

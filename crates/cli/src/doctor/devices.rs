//! Findings about each rank's devices, from their surveys.

use std::collections::BTreeSet;

use braid::probe::{Feature, LinkState, Loss, Medium, Nic};

use super::finding::Severity::{Fault, Note, Warning};
use super::finding::{Finding, Kind, NicName};
use super::local::Rank;
use crate::text::list;
use crate::units::format_size;

/// Below this, a job's buffers may not fit although the trial registration did.
const AMPLE_LOCKED_MEMORY: u64 = 4 << 30;
const RAISE_THE_LIMIT: &str = "Raise it with `ulimit -l unlimited`, `--ulimit memlock=-1` for a \
    container, or LimitMEMLOCK=infinity for the scheduler's daemon.";

pub fn check(ranks: &[Rank]) -> Vec<Finding> {
    let nics = ranks.iter().flat_map(|rank| &rank.survey.nics);
    let cluster = Cluster {
        in_use: nics.map(|nic| nic.name.as_str()).collect(),
        is_one_machine: ranks
            .iter()
            .all(|rank| rank.survey.machine == ranks[0].survey.machine),
    };
    let mut findings = Vec::new();
    for (number, rank) in ranks.iter().enumerate() {
        let idle = wanted_but_idle(rank).filter_map(|nic| cluster.about_idle(number, rank, nic));
        let general = [about_transport, about_link_layers, about_locked_memory];
        let general = general.into_iter().filter_map(|check| check(rank));
        let failures = rank.survey.failures.iter().filter(|_| !has_chosen_tcp(rank)).map(|why| {
            let remedy = "Install libibverbs with the NIC's provider, and give a container /dev/infiniband.";
            Finding::new(Fault, Kind::UnusablePort, why, remedy)
        });
        let all = idle
            .chain(general)
            .chain(failures)
            .chain(rank.survey.losses.iter().map(about_loss));
        findings.extend(all.map(|finding| finding.of_ranks([number])));
    }
    findings
}

fn has_chosen_tcp(rank: &Rank) -> bool {
    let is = |name: &str, value: &str| {
        let mut settings = rank.survey.settings.iter();
        settings.any(|setting| setting.names[0] == name && setting.value == value)
    };
    is("NCCL_BRAID_TRANSPORT", "tcp") || is("NCCL_IB_DISABLE", "1")
}

fn wanted_but_idle(rank: &Rank) -> impl Iterator<Item = &Nic> {
    let wants_rdma = !has_chosen_tcp(rank);
    let idle = rank.survey.idle.iter();
    idle.filter(move |nic| !nic.is_excluded && (wants_rdma || nic.medium == Medium::Tcp))
}

struct Cluster<'a> {
    /// The names of the NICs that some rank uses.
    in_use: BTreeSet<&'a str>,
    is_one_machine: bool,
}

impl Cluster<'_> {
    fn about_idle(&self, number: usize, rank: &Rank, nic: &Nic) -> Option<Finding> {
        let obstacle = nic.obstacle.as_ref()?;
        let (host, name) = (&rank.survey.host, &nic.name);
        let filter = match nic.medium {
            Medium::Tcp => "NCCL_SOCKET_IFNAME",
            _ => "NCCL_IB_HCA",
        };
        let if_unused = format!("If it is not meant to be used, leave it out with {filter}.");
        // Many cards have a port that nobody has cabled or configured.
        let is_spare = !nic.is_named
            && !self.in_use.contains(name.as_str())
            && (!self.is_one_machine || matches!(nic.link, LinkState::NeverUp | LinkState::Up));
        if is_spare {
            let kind = if nic.link == LinkState::Up {
                Kind::UnusablePort
            } else {
                Kind::PortDown
            };
            return Some(Finding::new(
                Note,
                kind,
                format!("{obstacle}, and seems to be spare"),
                if_unused,
            ));
        }
        let (kind, summary, remedy) = match nic.link {
            LinkState::Up => (
                Kind::UnusablePort,
                format!("{host}/{obstacle}"),
                "Give it an IP address, and let braid choose the GID.",
            ),
            LinkState::Unmanaged => (
                Kind::PortDown,
                format!("{host}/{name} has a link, but no subnet manager has made it active"),
                "Check that one runs on this fabric (`sminfo`).",
            ),
            LinkState::Down | LinkState::NeverUp => (
                Kind::PortDown,
                format!("{host}/{name} is down"),
                "Check its cable, its transceiver and the switch port.",
            ),
        };
        let finding = Finding::new(Fault, kind, summary, format!("{remedy} {if_unused}"));
        Some(finding.blaming(NicName {
            rank: number,
            host: host.clone(),
            name: name.clone(),
        }))
    }
}

fn about_transport(rank: &Rank) -> Option<Finding> {
    let survey = &rank.survey;
    let ports: Vec<_> = survey
        .idle
        .iter()
        .filter(|nic| nic.medium != Medium::Tcp)
        .collect();
    let obstacles = list(ports.iter().filter_map(|nic| nic.obstacle.as_ref()));
    let usable = list(
        ports
            .iter()
            .filter(|nic| nic.obstacle.is_none())
            .map(|nic| &nic.name),
    );
    if survey.setup_interface.is_none() {
        // An interface that is down has a finding of its own.
        survey.idle.iter().all(|nic| nic.medium != Medium::Tcp).then(|| Finding::new(
            Fault,
            Kind::NoDevice,
            "no running IP interface fits NCCL_SOCKET_IFNAME and NCCL_SOCKET_FAMILY, so braid has no device",
            "Compare them with `ip -brief address`. Verbs needs an interface too, to set up over.",
        ))
    } else if survey.nics.is_empty() {
        let why = match obstacles.as_str() {
            _ if has_chosen_tcp(rank) => "NCCL_IB_DISABLE is set",
            "" => "there is no RDMA device or no libibverbs",
            obstacles => obstacles,
        };
        let summary = format!("NCCL_BRAID_TRANSPORT is verbs, but {why}");
        Some(Finding::new(
            Fault,
            Kind::NoDevice,
            summary,
            "Mend that, or remove the setting to allow TCP.",
        ))
    } else if survey.uses_verbs || ports.is_empty() {
        None
    } else if has_chosen_tcp(rank) {
        // NCCL_IB_DISABLE is often left over from some earlier trouble.
        let (severity, setting) = match rank.text_of("NCCL_BRAID_TRANSPORT") {
            Some(_) => (Note, "NCCL_BRAID_TRANSPORT"),
            None => (Warning, "NCCL_IB_DISABLE"),
        };
        let summary = format!("{setting} makes braid use TCP, although {usable} could carry RDMA");
        let remedy = format!(
            "Remove {setting} to use RDMA. NCCL_BRAID_TRANSPORT=tcp says that TCP is meant."
        );
        (!usable.is_empty()).then(|| Finding::new(severity, Kind::UsingTcp, summary, remedy))
    } else {
        let summary = format!("braid would use TCP, although there is RDMA hardware: {obstacles}");
        let remedy = "Make a port usable, or set NCCL_BRAID_TRANSPORT=tcp if TCP is meant.";
        Some(Finding::new(Warning, Kind::UsingTcp, summary, remedy))
    }
}

fn about_link_layers(rank: &Rank) -> Option<Finding> {
    let [infiniband, roce] = [Medium::InfiniBand, Medium::Roce].map(|medium| {
        let nics = rank.survey.nics.iter().filter(|nic| nic.medium == medium);
        nics.map(|nic| nic.name.as_str()).collect::<Vec<_>>()
    });
    let (first, second) = (list(&infiniband), list(&roce));
    let more = if roce.len() > infiniband.len() {
        &roce
    } else {
        &infiniband
    };
    (!infiniband.is_empty() && !roce.is_empty()).then(|| {
        Finding::new(
            Warning,
            Kind::MixedLinkLayers,
            format!("InfiniBand ({first}) and RoCE ({second}) are both in use, and cannot talk to each other"),
            format!("Choose one kind, as in NCCL_IB_HCA=={}.", more.join(",")),
        )
    })
}

fn about_locked_memory(rank: &Rank) -> Option<Finding> {
    let limit = rank.survey.locked_memory_limit;
    let shown = limit.map_or("unlimited".into(), |bytes| format_size(bytes as usize));
    let (severity, summary) = match &rank.survey.registration_failure {
        Some(why) => (Fault, format!("{why}; the locked-memory limit is {shown}")),
        None if rank.survey.uses_verbs && limit? < AMPLE_LOCKED_MEMORY => (
            Note,
            format!(
                "the locked-memory limit is {shown}, which a job may exceed unless it is privileged"
            ),
        ),
        None => return None,
    };
    Some(Finding::new(
        severity,
        Kind::LockedMemory,
        summary,
        RAISE_THE_LIMIT,
    ))
}

fn about_loss(loss: &Loss) -> Finding {
    let (severity, kind) = match loss.feature {
        Feature::GpuDirect => (Warning, Kind::GpuDirect),
        Feature::Sharp => (Warning, Kind::LostFeature),
        // Most jobs use neither.
        Feature::Gin | Feature::Failover => (Note, Kind::LostFeature),
    };
    Finding::new(severity, kind, &loss.summary, &loss.remedy)
}

#[cfg(test)]
pub mod tests {
    use super::super::finding::Severity;
    use super::*;

    /// A machine with one rank and two healthy RoCE ports.
    pub fn healthy(machine: usize) -> Rank {
        let mut rank = Rank::default();
        let survey = &mut rank.survey;
        (survey.host, survey.machine) = (format!("node{machine}"), machine.to_string());
        (survey.uses_verbs, survey.setup_interface) = (true, Some("eth0".into()));
        survey.nics.extend((0..2).map(|rail| Nic {
            name: format!("mlx5_{rail}"),
            medium: Medium::Roce,
            megabits: 400_000,
            mtu: Some(4096),
            address: Some([198, 18, rail, machine as u8].into()),
            dma_buf: true,
            ..Nic::default()
        }));
        rank
    }

    fn with_last_port(link: LinkState, mut rank: Rank) -> Rank {
        let nic = rank.survey.nics.pop().unwrap();
        let obstacle = Some(format!("{} is down", nic.name));
        rank.survey.idle.push(Nic {
            link,
            obstacle,
            ..nic
        });
        rank
    }

    fn kinds(ranks: &[Rank]) -> Vec<(Severity, Kind)> {
        check(ranks)
            .iter()
            .map(|finding| (finding.severity, finding.kind))
            .collect()
    }

    #[test]
    fn a_port_that_is_down_is_a_fault_unless_it_is_spare() {
        let [fault, spare] = [Fault, Note].map(|severity| (severity, Kind::PortDown));
        let down = |link, machine| with_last_port(link, healthy(machine));
        assert_eq!(kinds(&[healthy(0), healthy(1)]), []);
        assert_eq!(kinds(&[down(LinkState::Down, 0)]), [fault]);
        assert_eq!(kinds(&[down(LinkState::Unmanaged, 0)]), [fault]);
        assert_eq!(kinds(&[down(LinkState::NeverUp, 0)]), [spare]);
        assert_eq!(kinds(&[down(LinkState::NeverUp, 0), healthy(1)]), [fault]);
        assert_eq!(
            kinds(&[down(LinkState::Down, 0), down(LinkState::Down, 1)]),
            [spare; 2]
        );
        let mut rank = down(LinkState::NeverUp, 0);
        rank.survey.idle[0].is_named = true;
        assert_eq!(kinds(std::slice::from_ref(&rank)), [fault]);
        rank.survey.idle[0].is_excluded = true;
        assert_eq!(kinds(&[rank]), []);
    }
}

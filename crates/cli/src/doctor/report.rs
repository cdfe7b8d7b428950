//! Everything that the doctor has to say, in the shape of its JSON.

use std::net::IpAddr;
use std::process::ExitCode;

use braid::probe::{Counters, LaneLimits, LinkState, Nic, Standby};
use serde::{Deserialize, Serialize};

use super::fabric::Probe;
use super::finding::{self, Finding, NicName, Severity, name_medium};
use super::local::{HOST_SETTINGS, Host, Library, Rank, View};
use super::{devices, differences};

/// Fields and kinds of finding may be added without raising it.
const FORMAT: u32 = 1;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Status {
    Healthy = 0,
    Findings = 1,
    CouldNotRun = 2,
}

impl From<Status> for ExitCode {
    fn from(status: Status) -> Self {
        Self::from(status as u8)
    }
}

#[derive(Serialize)]
pub struct Report {
    format: u32,
    pub status: Status,
    pub findings: Vec<Finding>,
    pub ranks: Vec<RankReport>,
    pub probe: Option<ProbeReport>,
}

#[derive(Serialize)]
pub struct RankReport {
    pub rank: usize,
    pub host: String,
    pub library: Host,
    pub plugin: Option<Library>,
    pub transport: &'static str,
    pub policy: String,
    pub lanes: usize,
    pub lanes_on_demand: bool,
    pub limits: LaneLimits,
    pub setup_interface: Option<String>,
    pub locked_memory_limit: Option<u64>,
    pub gpu: Option<String>,
    pub devices: Vec<Device>,
    pub nccl_view: Option<View>,
    pub settings: Vec<Setting>,
}

#[derive(Serialize)]
pub struct Device {
    pub name: String,
    pub link_layer: &'static str,
    pub up: bool,
    pub used: bool,
    pub why_unused: Option<String>,
    pub megabits: u32,
    pub mtu: Option<u32>,
    pub address: Option<IpAddr>,
    pub lid: Option<u16>,
    pub gid_index: Option<u8>,
    pub gid_reason: Option<String>,
    pub gid_table: Vec<String>,
    pub interface: Option<String>,
    pub peer_memory: bool,
    pub dma_buf: bool,
    pub standbys: Vec<Standby>,
    pub why_no_standby: Option<String>,
}

#[derive(Serialize)]
pub struct Setting {
    pub name: String,
    pub value: String,
    /// `None` for a default.
    pub source: Option<String>,
}

#[derive(Serialize)]
pub struct ProbeReport {
    pub machines: usize,
    pub pairs: usize,
    pub pairs_probed: usize,
    pub flows_per_pair: usize,
    pub rounds: usize,
    pub seconds: f64,
    pub nics: Vec<ProbedNic>,
}

#[derive(Serialize)]
pub struct ProbedNic {
    #[serde(flatten)]
    pub nic: NicName,
    pub sent_bytes_per_second: Option<u64>,
    pub received_bytes_per_second: Option<u64>,
    pub counters: Counters,
}

impl Report {
    pub fn new(ranks: &[Rank], probe: Option<Probe>, fail_on: Severity) -> Self {
        let mut findings = [devices::check(ranks), differences::check(ranks)].concat();
        for (number, rank) in ranks.iter().enumerate() {
            findings.extend(
                rank.findings
                    .iter()
                    .map(|own| own.clone().of_ranks([number])),
            );
        }
        findings.extend(probe.iter().flat_map(|probe| probe.findings.clone()));
        let fails = findings.iter().any(|finding| finding.severity <= fail_on);
        Self {
            format: FORMAT,
            status: if fails {
                Status::Findings
            } else {
                Status::Healthy
            },
            findings: finding::gather(findings),
            ranks: ranks.iter().enumerate().map(of_rank).collect(),
            probe: probe.map(of_probe),
        }
    }
}

fn of_rank((number, rank): (usize, &Rank)) -> RankReport {
    let survey = &rank.survey;
    let used = survey.nics.iter().map(|nic| of_nic(nic, true));
    let setting = |name: &str, value: &str| Setting {
        name: name.into(),
        value: value.into(),
        source: rank.given.get(name).map(|given| given.source.clone()),
    };
    let hosts = HOST_SETTINGS.map(|name| setting(name, rank.text_of(name).unwrap_or("unset")));
    let own = survey.settings.iter();
    let own = own.map(|own| setting(own.given_as.as_ref().unwrap_or(&own.names[0]), &own.value));
    RankReport {
        rank: number,
        host: survey.host.clone(),
        library: rank.host,
        plugin: rank.library.clone(),
        transport: if survey.uses_verbs { "verbs" } else { "tcp" },
        policy: survey.policy.clone(),
        lanes: survey.lanes,
        lanes_on_demand: survey.lanes_on_demand,
        limits: survey.limits,
        setup_interface: survey.setup_interface.clone(),
        locked_memory_limit: survey.locked_memory_limit,
        gpu: rank.gpu.clone(),
        devices: used
            .chain(survey.idle.iter().map(|nic| of_nic(nic, false)))
            .collect(),
        nccl_view: rank.view.clone(),
        settings: hosts.into_iter().chain(own).collect(),
    }
}

fn of_nic(nic: &Nic, used: bool) -> Device {
    let unused = || {
        nic.obstacle
            .clone()
            .unwrap_or_else(|| "the settings choose TCP".into())
    };
    Device {
        name: nic.name.clone(),
        link_layer: name_medium(nic.medium),
        up: nic.link == LinkState::Up,
        used,
        why_unused: (!used).then(unused),
        megabits: nic.megabits,
        mtu: nic.mtu,
        address: nic.address,
        lid: nic.lid,
        gid_index: nic.gid.as_ref().map(|gid| gid.index),
        gid_reason: nic.gid.as_ref().map(|gid| gid.reason.clone()),
        gid_table: nic.gid.iter().flat_map(|gid| gid.table.clone()).collect(),
        interface: nic.interface.clone(),
        peer_memory: nic.peer_memory,
        dma_buf: nic.dma_buf,
        standbys: nic.standbys.clone(),
        why_no_standby: nic.why_no_standby.clone(),
    }
}

fn of_probe(probe: Probe) -> ProbeReport {
    let nics = probe.sites.iter().zip(probe.rates).zip(probe.counters);
    let nics = nics.map(|((site, [sent, received]), counters)| ProbedNic {
        nic: site.name.clone(),
        sent_bytes_per_second: sent.map(|rate| rate as u64),
        received_bytes_per_second: received.map(|rate| rate as u64),
        counters,
    });
    ProbeReport {
        machines: probe.sites.chunk_by(|a, b| a.machine == b.machine).count(),
        pairs: probe.pairs,
        pairs_probed: probe.pairs_probed,
        flows_per_pair: probe.flows,
        rounds: probe.rounds,
        seconds: probe.time.as_millis() as f64 / 1e3,
        nics: nics.collect(),
    }
}

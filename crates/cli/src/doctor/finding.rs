//! Something that an operator should know, and what to do about it.

use std::fmt::Display;
use std::net::IpAddr;

use braid::probe::Medium;
use serde::{Deserialize, Serialize};

use crate::units::format_number;

#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, clap::ValueEnum,
)]
#[serde(rename_all = "kebab-case")]
pub enum Severity {
    /// Hardware or the network is broken, or a job would fail
    Fault,
    /// A job would run, but not as intended
    Warning,
    /// Worth knowing, and often deliberate
    Note,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Kind {
    PortDown,
    DeadPort,
    SlowPort,
    UnroutedRail,
    SplitFabric,
    DeadPath,
    SlowPath,
    ProbeIncomplete,
    NoDevice,
    UnusablePort,
    UsingTcp,
    MixedLinkLayers,
    UnequalDevices,
    LockedMemory,
    GpuDirect,
    LostFeature,
    PluginNotLoaded,
    PluginBypassed,
    SettingsDiffer,
    BadSetting,
    MisspeltSetting,
    UnusedSetting,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Finding {
    pub severity: Severity,
    pub kind: Kind,
    pub summary: String,
    pub remedy: String,
    /// Those that it is about.
    pub ranks: Vec<usize>,
    /// Those that are to blame; none for a path.
    pub nics: Vec<NicName>,
    /// Some of the flows that show it.
    pub flows: Vec<Witness>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct NicName {
    pub rank: usize,
    pub host: String,
    pub name: String,
}

impl Display for NicName {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{}/{} (rank {})", self.host, self.name, self.rank)
    }
}

/// A flow as a switch sees it, and what became of it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Witness {
    pub from: FlowEnd,
    pub to: FlowEnd,
    pub protocol: String,
    pub flow_label: Option<u32>,
    /// `None` if it did not pass.
    pub bytes_per_second: Option<u64>,
    pub retransmits: Option<u32>,
    pub failure: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct FlowEnd {
    #[serde(flatten)]
    pub nic: NicName,
    pub address: Option<IpAddr>,
    pub port: Option<u16>,
    pub lid: Option<u16>,
}

impl Finding {
    pub fn new(
        severity: Severity,
        kind: Kind,
        summary: impl Display,
        remedy: impl Display,
    ) -> Self {
        Self {
            severity,
            kind,
            summary: summary.to_string(),
            remedy: remedy.to_string(),
            ranks: Vec::new(),
            nics: Vec::new(),
            flows: Vec::new(),
        }
    }

    pub fn of_ranks(mut self, ranks: impl IntoIterator<Item = usize>) -> Self {
        self.ranks.extend(ranks);
        self.ranks.sort_unstable();
        self.ranks.dedup();
        self
    }

    pub fn blaming(mut self, nic: NicName) -> Self {
        let rank = nic.rank;
        self.nics.push(nic);
        self.of_ranks([rank])
    }
}

/// Says once what several ranks found, and puts the worst first.
pub fn gather(mut findings: Vec<Finding>) -> Vec<Finding> {
    findings
        .sort_by(|a, b| (a.severity, a.kind, &a.summary).cmp(&(b.severity, b.kind, &b.summary)));
    findings.dedup_by(|next, kept| {
        let same = (next.severity, &next.summary, &next.remedy)
            == (kept.severity, &kept.summary, &kept.remedy);
        if same {
            kept.ranks.append(&mut next.ranks);
        }
        same
    });
    let mut findings: Vec<_> = findings
        .into_iter()
        .map(|finding| finding.of_ranks([]))
        .collect();
    findings.sort_by_key(|finding| {
        (
            finding.severity,
            finding.kind,
            finding.ranks.first().copied(),
        )
    });
    findings
}

pub fn name_medium(medium: Medium) -> &'static str {
    match medium {
        Medium::Tcp => "TCP",
        Medium::InfiniBand => "InfiniBand",
        Medium::Roce => "RoCE",
    }
}

/// In the unit in which links are sold.
pub fn format_rate(bytes_per_second: f64) -> String {
    match bytes_per_second * 8e-6 {
        megabits @ ..1000.0 => format!("{} Mb/s", format_number(megabits)),
        megabits => format!("{} Gb/s", format_number(megabits / 1e3)),
    }
}

pub fn format_megabits(megabits: u32) -> String {
    format!("{} Gb/s", f64::from(megabits) / 1e3)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_several_ranks_found_is_said_once_and_the_worst_first() {
        let finding = |severity, summary, rank| {
            Finding::new(severity, Kind::BadSetting, summary, "mend it").of_ranks([rank])
        };
        let mut found = [7, 0, 2, 1]
            .map(|rank| finding(Severity::Note, "a", rank))
            .to_vec();
        found.insert(2, finding(Severity::Fault, "b", 3));
        let said = gather(found)
            .into_iter()
            .map(|found| (found.summary, found.ranks));
        let expected = [("b".into(), vec![3]), ("a".into(), vec![0, 1, 2, 7])];
        assert_eq!(said.collect::<Vec<_>>(), expected);
    }
}

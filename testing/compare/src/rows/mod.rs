//! What a row is, and choosing among them.

mod table;

use braid_faults::{End, Network};
use braid_real_nccl::Gpu;

use crate::counted::{Traffic, Workload};
use crate::disturbed::Trial;
use crate::jobs;
use crate::operations::Collective;
use crate::peer::Peer;
pub use table::ROWS;

/// Environment variables.
pub type Settings = &'static [(&'static str, &'static str)];

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Ground {
    /// Verbs, on paths with these rates in MB/s.
    SoftFabric(&'static str),
    /// The same with a delay of 2 µs each way.
    Delayed(&'static str),
    /// The same as RoCE, with lanes hashed onto paths by the round's number.
    Hashed(&'static str),
    /// The same with two devices, fused. Lanes alternate between them.
    Fused(&'static str),
    /// The same with one device, and the set-up socket between network namespaces.
    Apart(&'static str),
    /// TCP.
    Loopback,
    /// The same in a network namespace of its own.
    Isolated,
    /// TCP between network namespaces, on paths with these rates.
    Namespaces(&'static str),
}

impl Ground {
    pub fn is_tcp(self) -> bool {
        matches!(self, Self::Loopback | Self::Isolated | Self::Namespaces(_))
    }

    pub fn has_namespaces(self) -> bool {
        matches!(self, Self::Apart(_) | Self::Isolated | Self::Namespaces(_))
    }

    pub fn members(self) -> usize {
        1 + usize::from(matches!(self, Self::Fused(_)))
    }

    pub fn paths(self) -> &'static str {
        match self {
            Self::SoftFabric(paths)
            | Self::Delayed(paths)
            | Self::Hashed(paths)
            | Self::Fused(paths)
            | Self::Apart(paths)
            | Self::Namespaces(paths) => paths,
            Self::Loopback => "unlimited",
            // The path out of the namespace, which nothing takes.
            Self::Isolated => "1",
        }
    }

    pub fn rates(self) -> Vec<f64> {
        let rate = |text: &str| text.parse().unwrap_or(f64::INFINITY);
        self.paths().split(',').map(rate).collect()
    }
}

/// Which of a workload's instruction counts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Figure {
    /// For one message, both ends together, or for one registration.
    Plugin,
    /// The same with the host's loop.
    WithHost,
    /// For one test that finds nothing.
    Unsuccessful(End),
}

/// A number is a message size in bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Measure {
    /// With 8 messages in flight.
    Bandwidth(usize),
    /// The same, while every byte is verified.
    CheckedBandwidth(usize),
    /// The same, unverified, on a connection that has carried some small messages.
    BandwidthAfterSmall(usize),
    /// The median half round trip.
    Latency(usize),
    Instructions(Figure, Workload),
    /// Calls that post work requests for one message, both ends together.
    Doorbells(Traffic),
    /// With 8 messages in flight on a single connection.
    Stream(Trial, usize),
    /// The geometric mean of these rows.
    MeanOf(&'static [&'static str]),
    /// Bandwidth, with 8 in flight.
    Puts(usize),
    /// The same, of the sum of the paths.
    PutShare(usize),
    Collective(Collective),
    /// Under real NCCL.
    Job(jobs::Trial),
}

impl Measure {
    pub fn needs_command(self) -> bool {
        matches!(
            self,
            Self::Puts(_) | Self::PutShare(_) | Self::Collective(_) | Self::Job(_)
        )
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Target {
    /// A bound on braid's figure divided by the peer's.
    AtLeast(f64),
    AtMost(f64),
    /// A bound on braid's own figure.
    Reaches(f64),
    Within(f64),
}

impl Target {
    pub fn is_ratio(self) -> bool {
        matches!(self, Self::AtLeast(_) | Self::AtMost(_))
    }

    pub fn is_met(self, figure: f64, ratio: f64) -> bool {
        match self {
            Self::AtLeast(bound) => ratio >= bound,
            Self::AtMost(bound) => ratio <= bound,
            Self::Reaches(bound) => figure >= bound,
            Self::Within(bound) => figure <= bound,
        }
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Row {
    pub name: &'static str,
    pub ground: Ground,
    pub measure: Measure,
    pub peer: Peer,
    /// Given to both sides; NCCL ignores braid's own.
    pub settings: Settings,
    pub target: Option<Target>,
}

impl Row {
    /// Why this machine cannot measure it, if it cannot.
    pub fn obstacle(&self, architecture: &str) -> Option<String> {
        let is_job = matches!(self.measure, Measure::Job(_));
        let of_gpu = Gpu::stand_in_obstacle(architecture).filter(|_| is_job);
        of_gpu.or_else(|| {
            self.ground
                .has_namespaces()
                .then(Network::obstacle)
                .flatten()
        })
    }

    /// Whether it is left out unless asked for.
    pub fn is_long(&self) -> bool {
        match self.measure {
            Measure::Stream(Trial::Outage(seconds), _) => seconds > 5,
            Measure::Stream(trial, _) => matches!(trial, Trial::MeanShare | Trial::Fences),
            _ => false,
        }
    }
}

pub fn named(name: &str) -> &'static Row {
    let row = ROWS.iter().find(|row| row.name == name);
    row.expect("rows name only rows")
}

/// The rows whose names contain any of the filters; all of them if there is no filter. A full name
/// selects only its row. Without `long`, a long row has to be named in full.
pub fn select(filters: &[String], long: bool) -> anyhow::Result<Vec<&'static Row>> {
    let filters: Vec<_> = filters
        .iter()
        .flat_map(|list| list.split(','))
        .map(|filter| filter.trim().to_lowercase())
        .filter(|filter| !filter.is_empty())
        .collect();
    for filter in &filters {
        anyhow::ensure!(
            ROWS.iter().any(|row| row.name.contains(filter)),
            "no row's name contains '{filter}'; --list shows them"
        );
    }
    let selects = |filter: &str, row: &Row| match ROWS.iter().any(|row| row.name == filter) {
        true => row.name == filter,
        false => row.name.contains(filter),
    };
    let wanted = |row: &&Row| filters.iter().any(|filter| selects(filter, row));
    let rows: Vec<_> = ROWS
        .iter()
        .filter(|row| filters.is_empty() || wanted(row))
        .filter(|row| long || !row.is_long() || filters.iter().any(|filter| filter == row.name))
        .collect();
    anyhow::ensure!(!rows.is_empty(), "only long rows match; add --long");
    Ok(rows)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn names(filters: &[&str]) -> Vec<&'static str> {
        let filters: Vec<_> = filters.iter().map(|filter| filter.to_string()).collect();
        select(&filters, false)
            .unwrap()
            .iter()
            .map(|row| row.name)
            .collect()
    }

    #[test]
    fn a_full_name_selects_one_row() {
        for row in ROWS {
            assert_eq!(names(&[row.name]), [row.name]);
        }
    }

    #[test]
    fn rows_under_real_nccl_are_skipped_where_the_stand_in_gpu_cannot_run() {
        for row in ROWS.iter().filter(|row| !row.ground.has_namespaces()) {
            assert_eq!(row.obstacle("x86_64"), None);
            let is_skipped = row.obstacle("aarch64").is_some();
            assert_eq!(is_skipped, row.name.starts_with("nccl-"), "{}", row.name);
        }
    }

    #[test]
    fn a_mean_follows_its_parts() {
        for (index, row) in ROWS.iter().enumerate() {
            if let Measure::MeanOf(parts) = row.measure {
                let is_earlier = |part: &&str| ROWS[..index].iter().any(|row| row.name == *part);
                assert!(parts.iter().all(is_earlier), "{}", row.name);
            }
        }
    }

    #[test]
    fn filters_add_up_and_one_that_matches_nothing_is_refused() {
        assert_eq!(select(&[], true).unwrap().len(), ROWS.len());
        assert_eq!(names(&["outage"]), ["outage-5s"]);
        assert!(select(&["share-hash".into()], false).is_err());
        assert_eq!(
            names(&[" TCP-4K,", "doorbells"]),
            ["doorbells-64", "tcp-4k"]
        );
        let error = select(&["tcp".into(), "udp".into()], false).unwrap_err();
        assert!(error.to_string().contains("'udp'"));
    }
}

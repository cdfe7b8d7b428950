//! What a row is.

use braid_faults::{End, Network};
use braid_real_nccl::Gpu;

use crate::counted::{Traffic, Workload};
use crate::crowd::Crowd;
use crate::disturbed::Trial;
use crate::ground::Ground;
use crate::jobs;
use crate::nic_loss::NicLoss;
use crate::operations::{Collective, OneSided};
use crate::peer::{Peer, Settings};
use crate::scale::Scale;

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
    /// The same, from a host that posts one request and tests one in turn.
    BandwidthInTurn(usize),
    /// The processor time that the plugin's own threads take for it.
    HelperTime(usize),
    Crowd(Crowd),
    Scale(Scale),
    /// As `Bandwidth`, while every byte is verified.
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
    OneSided(OneSided, usize),
    /// That of puts, of the sum of the paths.
    PutShare(usize),
    /// Among this many ranks.
    Collective(Collective, usize),
    /// Under real NCCL.
    Job(jobs::Trial),
}

impl Measure {
    pub fn needs_command(self) -> bool {
        matches!(
            self,
            Self::OneSided(..) | Self::PutShare(_) | Self::Collective(..) | Self::Job(_)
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
            Measure::Job(jobs::Trial::Nic(loss, _)) => matches!(loss, NicLoss::Flapping(_)),
            Measure::Scale(scale) => matches!(scale, Scale::Loss(..)),
            _ => false,
        }
    }
}

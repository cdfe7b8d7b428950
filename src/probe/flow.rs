//! What a trial finds out about each flow.

use std::time::Duration;

use serde::{Deserialize, Serialize};

/// What became of one queue pair or TCP stream.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Flow {
    /// The RoCE flow label or TCP source port, which with the addresses decides the path. 0 if
    /// the same path cannot be asked for again.
    pub label: u32,
    /// Source and destination, where the medium has them.
    pub ports: Option<[u16; 2]>,
    pub fate: Fate,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Fate {
    Passed(Speed),
    /// Nothing came back, for this reason.
    Silent(String),
    /// A small packet passed, and full-sized ones did not.
    OnlySmall,
    /// One of the machines could not try, which says nothing of the network.
    Untried(String),
    /// The kernel would send it through another of this machine's NICs.
    Elsewhere,
}

/// A path carries at least `rate` and at most about `ceiling`, both in bytes a second. They are
/// far apart when a processor, and not the network, was the limit.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Speed {
    pub rate: f32,
    pub ceiling: f32,
    /// Segments; only TCP counts them for each flow.
    pub retransmits: Option<u32>,
}

impl Speed {
    /// `waited` is the part of `elapsed` in which only the network held the flow back.
    pub(super) fn new(bytes: u64, unit: u64, elapsed: Duration, waited: Duration) -> Self {
        let per_second = |bytes, time: Duration| bytes as f32 / time.as_secs_f32().max(1e-6);
        let rate = per_second(bytes, elapsed);
        Self {
            rate,
            // Up to one more unit may have been all but acknowledged.
            ceiling: per_second(bytes + unit, waited).max(rate),
            retransmits: None,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Pace {
    /// How long a trial's flows have, together, to pass their first packets.
    pub patience: Duration,
    /// How long each then sends, one after another.
    pub window: Duration,
}

/// A step of a trial that cannot be taken gives the fate of all its flows.
pub type Step<T> = std::result::Result<T, Fate>;

pub fn untried(why: impl std::fmt::Display) -> Fate {
    Fate::Untried(why.to_string())
}

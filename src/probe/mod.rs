//! What `braid doctor` needs of the crate's insides: a survey of this machine, and single flows
//! between two NICs with no policy or failover to hide what happens to them.
//!
//! It serves that command only, and may change in any release.
//!
//! A trial takes three steps: [`Machine::offer`] at the sender, [`Machine::answer`] at the
//! receiver, and [`Sender::measure`] while the [`Receiver`] is kept.

#![doc(hidden)]

mod counters;
mod netdev;
mod sink;
mod survey;
mod tcp;
mod verbs;

use std::sync::Arc;
use std::time::Duration;

pub use counters::Counters;
use serde::{Deserialize, Serialize};
pub use survey::{Gid, Link, Medium, Nic, Setting, Survey};

use crate::error::Result;
use crate::settings::Settings;

/// What became of one queue pair or TCP stream.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Flow {
    /// The RoCE flow label or TCP source port, which with the addresses decides the path.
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
    fn new(bytes: u64, unit: u64, elapsed: Duration, waited: Duration) -> Self {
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

/// What one end of a trial tells the other.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Greeting(Words);

#[derive(Clone, Debug, Serialize, Deserialize)]
enum Words {
    Verbs(verbs::Greeting),
    TcpOffer,
    TcpAnswer(std::net::SocketAddr),
}

/// A step of a trial that cannot be taken gives the fate of all its flows.
pub type Step<T> = std::result::Result<T, Fate>;

fn untried(why: impl std::fmt::Display) -> Fate {
    Fate::Untried(why.to_string())
}

enum Station {
    Verbs(verbs::Station),
    Tcp(tcp::Station),
}

/// This process's NICs, numbered as in [`Survey::nics`].
pub struct Machine {
    stations: Vec<Station>,
}

impl Machine {
    /// `lookup` gives a setting's text. No socket is opened until a trial needs it.
    pub fn open(lookup: &dyn Fn(&str) -> Option<String>) -> Result<(Self, Survey)> {
        let (mut settings, _) = Settings::read(lookup);
        // With NCCL's 4 s, one lost packet would look like a dead path. This is 67 ms.
        (settings.ack_timeout, settings.retry_count) = (14, 7);
        let (survey, stations) = survey::take(&Arc::new(settings))?;
        Ok((Self { stations }, survey))
    }

    fn station(&self, nic: usize) -> Step<&Station> {
        let station = self.stations.get(nic);
        station.ok_or_else(|| untried(format_args!("there is no NIC {nic}")))
    }

    /// Begins one flow for each of `labels`; `None` asks for a fresh label.
    pub fn offer(&self, nic: usize, labels: &[Option<u32>]) -> Step<(Sender<'_>, Greeting)> {
        let (flows, words) = match self.station(nic)? {
            Station::Verbs(station) => {
                let (ends, offer) = station.offer(labels)?;
                (Flows::Verbs(ends), Words::Verbs(offer))
            }
            Station::Tcp(station) => (Flows::Tcp(station, labels.to_vec()), Words::TcpOffer),
        };
        Ok((Sender(flows), Greeting(words)))
    }

    pub fn answer(&self, nic: usize, offer: &Greeting) -> Step<(Receiver, Greeting)> {
        let (ends, words) = match (self.station(nic)?, &offer.0) {
            (Station::Verbs(station), Words::Verbs(offer)) => {
                let (ends, answer) = station.answer(offer)?;
                (Some(ends), Words::Verbs(answer))
            }
            (Station::Tcp(station), Words::TcpOffer) => (None, Words::TcpAnswer(station.listen()?)),
            _ => return Err(untried(MIXED)),
        };
        Ok((Receiver { _ends: ends }, Greeting(words)))
    }

    /// Pauses, congestion, retransmissions and errors since the driver was loaded.
    pub fn counters(&self, nic: usize) -> Counters {
        match self.stations.get(nic) {
            Some(Station::Verbs(station)) => counters::of_port(&station.port),
            Some(Station::Tcp(station)) => counters::of_interface(&station.interface.name),
            None => Counters::new(),
        }
    }
}

const MIXED: &str = "the two ends use different transports";

pub struct Sender<'a>(Flows<'a>);

enum Flows<'a> {
    Verbs(verbs::Ends),
    Tcp(&'a tcp::Station, Vec<Option<u32>>),
}

impl Sender<'_> {
    pub fn measure(self, answer: &Greeting, pace: Pace) -> Step<Vec<Flow>> {
        match (self.0, &answer.0) {
            (Flows::Verbs(ends), Words::Verbs(answer)) => ends.measure(answer, pace),
            (Flows::Tcp(station, labels), &Words::TcpAnswer(peer)) => {
                station.measure(&labels, peer, pace)
            }
            _ => Err(untried(MIXED)),
        }
    }
}

/// Takes a trial's flows until it is dropped.
pub struct Receiver {
    _ends: Option<verbs::Ends>,
}

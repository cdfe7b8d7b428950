//! The steps of a trial, on either transport.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::counters::{self, Counters};
use super::flow::{Flow, Pace, Step, untried};
use super::survey::{self, Prober, Survey};
use super::{tcp, verbs};
use crate::error::Result;
use crate::settings::Settings;

/// What one end of a trial tells the other.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Greeting(Payload);

#[derive(Clone, Debug, Serialize, Deserialize)]
enum Payload {
    Verbs(verbs::Greeting),
    TcpOffer,
    TcpAnswer(std::net::SocketAddr),
}

/// This process's NICs, numbered as in [`Survey::nics`].
pub struct Machine {
    probers: Vec<Prober>,
}

impl Machine {
    /// `lookup` gives a setting's text. No socket is opened until a trial needs it.
    pub fn open(
        lookup: &dyn Fn(&str) -> Option<String>,
        nccl_release: Option<u32>,
    ) -> Result<(Self, Survey)> {
        let (mut settings, _) = Settings::read(lookup);
        settings.nccl_release = nccl_release;
        // With NCCL's 4 s, one lost packet would look like a dead path. This is 67 ms.
        (settings.ack_timeout, settings.retry_count) = (14, 7);
        let (survey, probers) = survey::take(&Arc::new(settings))?;
        Ok((Self { probers }, survey))
    }

    fn prober(&self, nic: usize) -> Step<&Prober> {
        let prober = self.probers.get(nic);
        prober.ok_or_else(|| untried(format_args!("there is no NIC {nic}")))
    }

    /// Begins one flow for each of `labels`; `None` asks for a fresh label.
    pub fn offer(&self, nic: usize, labels: &[Option<u32>]) -> Step<(Sender<'_>, Greeting)> {
        let (flows, payload) = match self.prober(nic)? {
            Prober::Verbs(prober) => {
                let (ends, offer) = prober.offer(labels)?;
                (Flows::Verbs(ends), Payload::Verbs(offer))
            }
            Prober::Tcp(prober) => (Flows::Tcp(prober, labels.to_vec()), Payload::TcpOffer),
        };
        Ok((Sender(flows), Greeting(payload)))
    }

    pub fn answer(&self, nic: usize, offer: &Greeting) -> Step<(Receiver, Greeting)> {
        let (ends, payload) = match (self.prober(nic)?, &offer.0) {
            (Prober::Verbs(prober), Payload::Verbs(offer)) => {
                let (ends, answer) = prober.answer(offer)?;
                (Some(ends), Payload::Verbs(answer))
            }
            (Prober::Tcp(prober), Payload::TcpOffer) => {
                (None, Payload::TcpAnswer(prober.listen()?))
            }
            _ => return Err(untried(MIXED)),
        };
        Ok((Receiver { _ends: ends }, Greeting(payload)))
    }

    /// Pauses, congestion, retransmissions and errors since the driver was loaded.
    pub fn counters(&self, nic: usize) -> Counters {
        match self.probers.get(nic) {
            Some(Prober::Verbs(prober)) => counters::of_port(&prober.port),
            Some(Prober::Tcp(prober)) => counters::of_interface(&prober.interface.name),
            None => Counters::new(),
        }
    }
}

const MIXED: &str = "the two ends use different transports";

pub struct Sender<'a>(Flows<'a>);

enum Flows<'a> {
    Verbs(verbs::Ends),
    Tcp(&'a tcp::TcpProber, Vec<Option<u32>>),
}

impl Sender<'_> {
    pub fn measure(self, answer: &Greeting, pace: Pace) -> Step<Vec<Flow>> {
        match (self.0, &answer.0) {
            (Flows::Verbs(ends), Payload::Verbs(answer)) => ends.measure(answer, pace),
            (Flows::Tcp(prober, labels), &Payload::TcpAnswer(peer)) => {
                prober.measure(&labels, peer, pace)
            }
            _ => Err(untried(MIXED)),
        }
    }
}

/// Takes a trial's flows until it is dropped.
pub struct Receiver {
    _ends: Option<verbs::Ends>,
}

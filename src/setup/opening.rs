//! A connection from the introductions until its first lanes are up. The host's calls drive it.

use std::sync::{Arc, Mutex};

use super::acceptor::{AcceptQueue, Acceptors};
use super::build::LaneFactory;
use super::control::{Progress, SetupPlane};
use super::socket::Circuit;
use super::wire::Frame;
use crate::error::{Error, Result, error};
use crate::locks::lock;
use crate::proto::LaneOf;
use crate::runtime::{Connection, Facts, Kind, Shared, SharedHalf, Subscription};
use crate::telemetry::Gauge;

/// What a half has once the two ends have introduced themselves.
pub struct Introduced {
    pub circuit: Arc<Circuit>,
    /// A receive half's.
    pub arrivals: Option<AcceptQueue>,
    pub monitor: Arc<Subscription>,
    pub facts: Facts,
    pub gauge: Option<Gauge>,
}

pub struct Opening {
    pub connection: Connection,
    circuit: Arc<Circuit>,
    acceptors: Option<Acceptors>,
    /// Shared with the control plane, which may be gone by the time it is read.
    progress: Arc<Mutex<Progress>>,
}

impl Introduced {
    pub fn open<H: SharedHalf>(
        self,
        half: H,
        factory: impl LaneFactory<Lane = LaneOf<H>>,
        kind: fn(Arc<Shared<H>>) -> Kind,
    ) -> Result<Opening> {
        let Self {
            arrivals, monitor, ..
        } = self;
        let (facts, progress) = (Arc::new(self.facts), Arc::default());
        let circuit = self.circuit;
        let acceptors = arrivals.as_ref().map(|it| it.acceptors.clone());
        let control = SetupPlane::new(
            circuit.clone(),
            factory,
            arrivals,
            &monitor,
            facts.clone(),
            Arc::clone(&progress),
        )?;
        let half = Shared::new(half, self.gauge, Box::new(control), monitor, facts);
        Ok(Opening {
            connection: Connection::new(kind(half)),
            circuit,
            acceptors,
            progress,
        })
    }
}

impl Opening {
    /// Returns whether set-up is over, in which case the monitor has taken over.
    pub fn advance(&self) -> Result<bool> {
        let (half, leads) = (self.connection.half()?, self.connection.is_send_half());
        let refuse = |why: &Error| self.circuit.send([Frame::Refusal(why.to_string())]);
        (self.acceptors.iter()).try_for_each(|it| it.hurry().inspect_err(refuse))?;
        self.circuit.hurry();
        half.serve();
        let progress = lock(&self.progress).clone();
        match progress {
            Progress::Refused(why) => {
                return Err(error!(Remote, "the peer could not set up its end: {why}"));
            }
            // A sender may since have sent and gone. That is no failure of set-up, and what it sent
            // is still to be delivered.
            Progress::Established => {}
            // The word that says so may be stuck on a dead socket, but only a connected sender sends.
            _ if !leads && half.lanes().iter().any(|(lane, _)| lane.pieces > 0) => {}
            _ if half.is_ready()? && leads => {
                *lock(&self.progress) = Progress::Established;
                half.serve();
            }
            _ => return Ok(false),
        }
        half.start();
        Ok(true)
    }

    pub fn has_heard_peer(&self) -> bool {
        *lock(&self.progress) != Progress::Unheard
    }
}

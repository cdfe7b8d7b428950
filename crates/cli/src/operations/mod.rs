//! The measurements of endpoints and groups, as each rank carries them out. All ranks make the
//! same calls in the same order.

mod collectives;
mod initiator;
mod target;

use std::time::Duration;

use anyhow::Result;
use braid::Network;
use braid::endpoint::{Context, Endpoint, Key, PeerContext};
use braid::group::{Group, Job};
use braid::launch::{Launch, Meeting};

use crate::measure::{Amount, Carrier, Flood, Latency, Operation, Style, Work, end_pass};
use initiator::Initiator;
use target::Target;

/// The endpoint's contexts.
const COLLECTIVES: usize = 0;
const TRANSFERS: usize = 1;

/// A hang is noticed from outside.
const FOR_EVER: Duration = Duration::MAX;
const HEARTBEAT: Duration = Duration::from_millis(80);

pub(crate) struct Operations {
    meeting: Meeting,
    job: Job,
    context: Context,
    endpoint: Endpoint,
    carrier: Carrier,
    runs: u64,
}

impl Operations {
    pub fn open(launch: &Launch, device: usize, timeout: Duration) -> Result<Self> {
        let mut meeting = Meeting::join(launch, timeout)?;
        let open = || {
            let network = Network::open()?;
            let carrier = Carrier {
                plugin: "braid".into(),
                device: network.properties(device)?.name,
                transport: Some(network.transport().to_string()),
                lanes: None,
            };
            braid::Result::Ok((Endpoint::open(network, device, 2)?, carrier))
        };
        let (endpoint, carrier) = open().inspect_err(|error| meeting.abort(&error.to_string()))?;
        Ok(Self {
            job: Job::new(&mut meeting, &endpoint, COLLECTIVES, timeout)?,
            context: endpoint.context(TRANSFERS)?,
            meeting,
            endpoint,
            carrier,
            runs: 0,
        })
    }

    pub fn carrier(&self) -> Carrier {
        self.carrier.clone()
    }

    /// Keeps a window of transfers going to `target`, and times them until all have arrived.
    pub fn flood(
        &mut self,
        operation: Operation,
        target: Option<usize>,
        work: &Work,
        style: &Style,
    ) -> Result<Option<Flood>> {
        self.transfer(operation, target, work, style, |initiator, amount| {
            initiator.flood(amount, style.completion)
        })
    }

    /// The whole time of one blocking operation. Every rank takes part in a collective.
    pub fn latency(
        &mut self,
        operation: Operation,
        target: Option<usize>,
        work: &Work,
        style: &Style,
    ) -> Result<Option<Latency>> {
        if operation.is_collective() {
            return self.collective(operation, work).map(Some);
        }
        let work = &Work {
            in_flight: 1,
            ..*work
        };
        self.transfer(operation, target, work, style, |initiator, amount| {
            initiator.latency(amount)
        })
    }

    pub fn close(mut self) -> Result<()> {
        Ok(self.meeting.barrier(FOR_EVER)?)
    }

    /// Has `measure` do the warm-up and then the timed run, on each rank that has a target.
    fn transfer<T>(
        &mut self,
        operation: Operation,
        target: Option<usize>,
        work: &Work,
        style: &Style,
        measure: impl Fn(&mut Initiator, Amount) -> Result<T>,
    ) -> Result<Option<T>> {
        // Each run has its own range of seeds, so that bytes left by an earlier one never pass.
        self.runs += 1;
        let seed = work.check.then_some(self.runs << 40);
        let rank = self.job.rank();
        let targets = self.share(target.map_or(u64::MAX, |target| target as u64))?;
        let source = targets.iter().position(|&target| target == rank as u64);
        let memory = source.map(|_| Target::new(&self.endpoint, operation, work, seed));
        let memory = memory.transpose()?;
        let key = memory.as_ref().map(|memory| memory.key().to_bytes());
        let keys = (self.meeting).all_gather(&key.unwrap_or_default(), FOR_EVER)?;

        let mut initiator = None;
        if let Some(target) = target {
            let far = (self.transfers_of(target)?, Key::from_bytes(&keys[target])?);
            let made = Initiator::new(&mut self.context, far, operation, work, style, seed)?;
            let initiator = initiator.insert(made);
            if let Some(amount) = work.warm_up() {
                measure(initiator, amount)?;
            }
        }
        await_all(&mut self.job)?;
        let measured = initiator.as_mut().map(|it| measure(it, work.amount));
        let measured = measured.transpose()?;
        let count = initiator.map_or(Ok(0), Initiator::finish)?;
        await_all(&mut self.job)?;

        let counts = self.share(count)?;
        if let Some((memory, source)) = memory.zip(source) {
            memory.verify(counts[source])?;
        }
        Ok(measured)
    }

    fn transfers_of(&self, rank: usize) -> Result<PeerContext> {
        Ok(self.job.peer(rank)?.context(TRANSFERS))
    }

    /// Each rank's number.
    fn share(&mut self, number: u64) -> Result<Vec<u64>> {
        let all = self.meeting.all_gather(&number.to_le_bytes(), FOR_EVER)?;
        let read = |bytes: &Vec<u8>| Ok(u64::from_le_bytes(bytes[..].try_into()?));
        all.iter().map(read).collect()
    }
}

/// A rank that only waits has not hung: the one that it waits for is watched too.
fn await_all(job: &mut Job) -> Result<()> {
    while !job.barrier(Group::ALL, Some(HEARTBEAT))?.is_done() {
        end_pass(true);
    }
    Ok(())
}

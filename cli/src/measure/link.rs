//! Flood and ping-pong over a pair of connections.

use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use anyhow::Result;
use braid_host::{Comm, Error, RecvComm, SendComm};
use hdrhistogram::Histogram;
use serde::{Deserialize, Serialize};

use super::flow::{Inflow, Outflow, Slots};
use super::{Amount, Flood, GpuMemory, Latency, Work};

/// One receive is always posted ahead, so that its credit is not part of the round trip.
const PING_PONG_WINDOW: usize = 2;

static PROGRESS: AtomicU64 = AtomicU64::new(0);

/// A number that keeps changing while this process posts or finishes requests.
pub fn progress() -> u64 {
    PROGRESS.load(Ordering::Relaxed)
}

/// Ends a pass of a polling loop. Like NCCL's proxy, it gives up the core after an idle one.
pub(crate) fn end_pass(moved: bool) {
    if moved {
        PROGRESS.store(progress() + 1, Ordering::Relaxed);
    } else {
        std::thread::yield_now();
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Role {
    /// Sends the flood, and starts each round trip.
    Leader,
    Follower,
}

/// A connection to the other rank and one from it. Both ranks make the same calls on theirs.
///
/// No call has a deadline: a plugin can hang inside a call too, so [`progress`] is watched from
/// outside.
pub struct Link {
    role: Role,
    sender: SendComm,
    receiver: RecvComm,
    /// `None` for host memory.
    memory: Option<GpuMemory>,
    runs: u64,
}

impl Link {
    pub fn new(role: Role, sender: SendComm, receiver: RecvComm) -> Self {
        Self {
            role,
            sender,
            receiver,
            memory: None,
            runs: 0,
        }
    }

    /// Applies to the measurements from now on.
    pub fn use_memory(&mut self, memory: Option<GpuMemory>) {
        self.memory = memory;
    }

    fn slots(&self, comm: &Comm, size: usize, window: usize) -> Result<Slots> {
        Slots::new(comm, self.memory.as_ref(), size, window)
    }

    pub fn close(self) -> Result<()> {
        self.sender.close()?;
        Ok(self.receiver.close()?)
    }

    /// Streams messages from the leader to the follower.
    pub fn flood(&mut self, work: &Work) -> Result<Flood> {
        let (warm_up_seed, seed) = (self.next_seed(work), self.next_seed(work));
        let comm: &Comm = match self.role {
            Role::Leader => &self.sender,
            Role::Follower => &self.receiver,
        };
        let slots = self.slots(comm, work.size, work.in_flight)?;
        let outflow = |seed| Outflow::new(&self.sender, &slots, seed);
        let inflow = |seed| Inflow::new(&self.receiver, &slots, seed);
        let run = |outflow, inflow, amount| match self.role {
            Role::Leader => send_flood(outflow, amount, work.size),
            Role::Follower => receive_flood(inflow),
        };

        run(
            outflow(warm_up_seed).with_long_marks(),
            inflow(warm_up_seed).with_long_marks(),
            work.warm_up,
        )?;
        let before = lane_bytes(comm)?;
        self.await_follower()?;

        let (messages, elapsed) = run(outflow(seed), inflow(seed), work.amount)?;
        let after = lane_bytes(comm)?;
        slots.release()?;
        Ok(Flood {
            size: work.size,
            messages,
            elapsed,
            lane_bytes: std::iter::zip(after, before)
                .map(|(after, before)| after.saturating_sub(before))
                .collect(),
        })
    }

    /// Bounces one message at a time. Only the leader learns the latency.
    pub fn ping_pong(&mut self, work: &Work) -> Result<Option<Latency>> {
        let out_slots = self.slots(&self.sender, work.size, PING_PONG_WINDOW)?;
        let in_slots = self.slots(&self.receiver, work.size, PING_PONG_WINDOW)?;
        let mut latency = None;
        for amount in [work.warm_up, work.amount] {
            let seed = self.next_seed(work);
            let mut outflow = Outflow::new(&self.sender, &out_slots, seed);
            let mut inflow = Inflow::new(&self.receiver, &in_slots, seed);
            match self.role {
                Role::Leader => latency = Some(ping(&mut outflow, &mut inflow, amount)?),
                Role::Follower => pong(&mut outflow, &mut inflow)?,
            }
            finish(outflow, inflow)?;
        }
        out_slots.release()?;
        in_slots.release()?;
        Ok(latency)
    }

    /// A short run from the follower, so that the connection being measured carries nothing else.
    fn await_follower(&self) -> Result<()> {
        match self.role {
            Role::Leader => receive_flood(Inflow::new(
                &self.receiver,
                &Slots::new(&self.receiver, None, 1, 1)?,
                None,
            )),
            Role::Follower => send_flood(
                Outflow::new(&self.sender, &Slots::new(&self.sender, None, 1, 1)?, None),
                Amount::Messages(1),
                1,
            ),
        }
        .map(drop)
    }

    /// Each run has its own range of seeds, so that bytes left by an earlier one never pass.
    fn next_seed(&mut self, work: &Work) -> Option<u64> {
        self.runs += 1;
        work.check.then_some(self.runs << 40)
    }
}

fn lane_bytes(comm: &Comm) -> Result<Vec<u64>> {
    match comm.lane_stats() {
        Err(Error::Missing(_)) => Ok(Vec::new()),
        stats => Ok(stats?.iter().map(|lane| lane.bytes).collect()),
    }
}

fn send_flood(mut outflow: Outflow, amount: Amount, size: usize) -> Result<(u64, Duration)> {
    // Reading the clock would be a noticeable part of a small message's cost.
    let clock_mask = if size <= 4096 { 15 } else { 0 };
    let start = Instant::now();
    while !outflow.is_finished() {
        let posted = outflow.post()?;
        let sent = outflow.messages();
        let enough = posted
            && match amount {
                Amount::Messages(count) => sent >= count,
                Amount::Time(time) => sent & clock_mask == 0 && start.elapsed() >= time,
            };
        if enough {
            outflow.end();
        }
        end_pass(posted || outflow.test()?);
    }
    Ok((outflow.messages(), start.elapsed()))
}

fn receive_flood(mut inflow: Inflow) -> Result<(u64, Duration)> {
    let start = Instant::now();
    while !inflow.is_finished() {
        end_pass(inflow.post()? || inflow.test()?);
    }
    Ok((inflow.messages(), start.elapsed()))
}

fn ping(outflow: &mut Outflow, inflow: &mut Inflow, amount: Amount) -> Result<Latency> {
    let mut round_trips = Histogram::<u64>::new(3)?;
    let start = Instant::now();
    loop {
        while inflow.post()? {}
        let round = outflow.messages() + 1;
        let sent_at = Instant::now();
        while inflow.messages() < round {
            anyhow::ensure!(!inflow.has_ended(), "reply {round} arrived empty");
            let posted = outflow.messages() < round && outflow.post()?;
            end_pass(posted || inflow.post()? || (inflow.test()? | outflow.test()?));
        }
        let now = Instant::now();
        round_trips.record((now - sent_at).as_nanos().try_into()?)?;
        let enough = match amount {
            Amount::Messages(count) => round >= count,
            Amount::Time(time) => now - start >= time,
        };
        if enough {
            let half = |quantile| Duration::from_nanos(round_trips.value_at_quantile(quantile) / 2);
            return Ok(Latency {
                median: half(0.5),
                p99: half(0.99),
            });
        }
    }
}

fn pong(outflow: &mut Outflow, inflow: &mut Inflow) -> Result<()> {
    while !inflow.has_ended() {
        let replied = outflow.messages() < inflow.messages() && outflow.post()?;
        end_pass(replied || inflow.post()? || (inflow.test()? | outflow.test()?));
    }
    Ok(())
}

/// Ends a run in both directions.
fn finish(mut outflow: Outflow, mut inflow: Inflow) -> Result<()> {
    outflow.end();
    while !(outflow.is_finished() && inflow.is_finished()) {
        end_pass((inflow.post()? | outflow.post()?) || (inflow.test()? | outflow.test()?));
    }
    Ok(())
}

//! Flood and ping-pong over a pair of connections.

use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use anyhow::Result;
use braid_host::abi::inspect::LaneStats;
use braid_host::{Comm, Error, RecvComm, SendComm};
use serde::{Deserialize, Serialize};

use super::flow::{Inflow, Outflow, Slots};
use super::timings::clock_mask;
use super::watch::{Watch, gains};
use super::{Amount, Flood, GpuMemory, Latency, Seen, Style, Timings, Watching, Work};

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

/// What one rank saw of a flood.
#[derive(Debug, Default, Serialize, Deserialize)]
pub(crate) struct Streams {
    pub sent: Option<Flood>,
    pub received: Option<Flood>,
    pub seen: Option<Seen>,
}

/// A connection to the other rank and one from it. Both ranks make the same calls on theirs.
///
/// No call has a deadline: a plugin can hang inside a call too, so [`progress`] is watched from
/// outside.
pub struct ConnectionPair {
    role: Role,
    /// The two halves are those of one connection.
    to_self: bool,
    sender: SendComm,
    receiver: RecvComm,
    /// `None` for host memory.
    memory: Option<GpuMemory>,
    runs: u64,
}

impl ConnectionPair {
    pub fn new(role: Role, sender: SendComm, receiver: RecvComm) -> Self {
        Self {
            role,
            to_self: false,
            sender,
            receiver,
            memory: None,
            runs: 0,
        }
    }

    pub(crate) fn to_self(sender: SendComm, receiver: RecvComm) -> Self {
        Self {
            to_self: true,
            ..Self::new(Role::Leader, sender, receiver)
        }
    }

    /// Applies to the measurements from now on.
    pub fn use_memory(&mut self, memory: Option<GpuMemory>) {
        self.memory = memory;
    }

    fn out_slots(&self, size: usize, window: usize, style: &Style) -> Result<Slots> {
        Slots::new(&self.sender, self.memory.as_ref(), size, window, style)
    }

    fn in_slots(&self, size: usize, window: usize) -> Result<Slots> {
        let usual = &Style::default();
        Slots::new(&self.receiver, self.memory.as_ref(), size, window, usual)
    }

    pub fn close(self) -> Result<()> {
        self.sender.close()?;
        Ok(self.receiver.close()?)
    }

    /// Streams messages from the leader to the follower.
    pub fn flood(&mut self, work: &Work) -> Result<Flood> {
        let streams = self.stream(work, &Style::default(), Watching::No)?;
        let flood = streams.received.or(streams.sent);
        Ok(flood.expect("a rank sends or receives"))
    }

    /// A flood in any style. Only the leader watches.
    pub(crate) fn stream(
        &mut self,
        work: &Work,
        style: &Style,
        watching: Watching,
    ) -> Result<Streams> {
        let (warm_up_seed, seed) = (self.next_seed(work), self.next_seed(work));
        let (leads, both_ways) = (self.role == Role::Leader, style.duplex || self.to_self);
        let out_slots = (leads || both_ways)
            .then(|| self.out_slots(work.size, work.in_flight, style))
            .transpose()?;
        let in_slots = (!leads || both_ways)
            .then(|| self.in_slots(work.size, work.in_flight))
            .transpose()?;
        let outflow = |seed| {
            let outflow = Outflow::new(&self.sender, out_slots.as_ref()?, seed);
            Some(outflow.completing(style.completion))
        };
        let inflow = |seed| Some(Inflow::new(&self.receiver, in_slots.as_ref()?, seed));

        if let Some(amount) = work.warm_up() {
            let outflow = outflow(warm_up_seed).map(Outflow::with_long_marks);
            let inflow = inflow(warm_up_seed).map(Inflow::with_long_marks);
            drive(outflow, inflow, amount, work.size, style, None)?;
        }
        let halves: [&Comm; 2] = [&self.sender, &self.receiver];
        let before = [lanes(halves[0])?, lanes(halves[1])?];
        self.await_follower()?;

        let mut watch = Watch::start(
            &self.sender,
            if leads { watching } else { Watching::No },
            work,
        )?;
        let runs = drive(
            outflow(seed),
            inflow(seed),
            work.amount,
            work.size,
            style,
            watch.as_mut(),
        )?;
        let seen = watch.map(Watch::finish).transpose()?;
        let flood = |half: usize| -> Result<_> {
            let Some((messages, elapsed)) = runs[half] else {
                return Ok(None);
            };
            Ok(Some(Flood {
                size: work.size,
                messages,
                elapsed,
                lane_bytes: gains(&before[half], &lanes(halves[half])?, |lane| lane.bytes),
            }))
        };
        let (sent, received) = (flood(0)?, flood(1)?);
        let mut slots = out_slots.into_iter().chain(in_slots);
        slots.try_for_each(Slots::release)?;
        Ok(Streams {
            sent,
            received,
            seen,
        })
    }

    /// Bounces one message at a time. Only the leader learns the latency.
    pub fn ping_pong(&mut self, work: &Work) -> Result<Option<Latency>> {
        self.bounce(work, &Style::default())
    }

    /// A ping-pong with the style's buffers.
    pub(crate) fn bounce(&mut self, work: &Work, style: &Style) -> Result<Option<Latency>> {
        let out_slots = self.out_slots(work.size, PING_PONG_WINDOW, style)?;
        let in_slots = self.in_slots(work.size, PING_PONG_WINDOW)?;
        let mut round_trip = None;
        for amount in work.warm_up().into_iter().chain([work.amount]) {
            let seed = self.next_seed(work);
            let mut outflow = Outflow::new(&self.sender, &out_slots, seed);
            let mut inflow = Inflow::new(&self.receiver, &in_slots, seed);
            match self.role {
                Role::Leader => round_trip = Some(ping(&mut outflow, &mut inflow, amount)?),
                Role::Follower => pong(&mut outflow, &mut inflow)?,
            }
            finish(outflow, inflow)?;
        }
        out_slots.release()?;
        in_slots.release()?;
        // A rank's message to itself is its own reply.
        let legs = if self.to_self { 1 } else { 2 };
        Ok(round_trip.map(|Latency { median, p99 }| Latency {
            median: median / legs,
            p99: p99 / legs,
        }))
    }

    /// A short run from the follower, so that the connection being measured carries nothing else.
    fn await_follower(&self) -> Result<()> {
        let style = &Style::default();
        let slot = |comm: &Comm| Slots::new(comm, None, 1, 1, style);
        let one = |outflow: Option<Outflow>, inflow: Option<Inflow>| {
            drive(outflow, inflow, Amount::Messages(1), 1, style, None).map(drop)
        };
        match self.role {
            _ if self.to_self => Ok(()),
            Role::Leader => {
                let slot = slot(&self.receiver)?;
                one(None, Some(Inflow::new(&self.receiver, &slot, None)))
            }
            Role::Follower => {
                let slot = slot(&self.sender)?;
                one(Some(Outflow::new(&self.sender, &slot, None)), None)
            }
        }
    }

    /// Each run has its own range of seeds, so that bytes left by an earlier one never pass.
    fn next_seed(&mut self, work: &Work) -> Option<u64> {
        self.runs += 1;
        work.check.then_some(self.runs << 40)
    }
}

fn lanes(comm: &Comm) -> Result<Vec<LaneStats>> {
    match comm.lane_stats() {
        Err(Error::Missing(_)) => Ok(Vec::new()),
        stats => Ok(stats?),
    }
}

/// Runs a flood in either direction or both. Returns the messages and time of each.
fn drive(
    mut outflow: Option<Outflow>,
    mut inflow: Option<Inflow>,
    amount: Amount,
    size: usize,
    style: &Style,
    mut watch: Option<&mut Watch>,
) -> Result<[Option<(u64, Duration)>; 2]> {
    let clock_mask = clock_mask(size);
    let mut runs = [None; 2];
    let start = Instant::now();
    while outflow.is_some() || inflow.is_some() {
        let mut moved = false;
        if let Some(flow) = &mut outflow {
            if flow.post()? {
                let sent = flow.messages();
                let enough = match amount {
                    Amount::Messages(count) => sent >= count,
                    Amount::Time(time) => sent & clock_mask == 0 && start.elapsed() >= time,
                };
                if enough && !flow.has_ended() && !watch.as_deref().is_some_and(Watch::wants_more) {
                    flow.end();
                    if let Some(watch) = &mut watch {
                        watch.on_last_post();
                    }
                }
                moved = true;
            }
            if (!moved || style.in_turn) && flow.test()? {
                if let Some(watch) = &mut watch {
                    watch.on_finished_send()?;
                }
                if flow.is_finished() {
                    (runs[0], outflow) = (Some((flow.messages(), start.elapsed())), None);
                }
                moved = true;
            }
        }
        if let Some(flow) = &mut inflow {
            let posted = flow.post()?;
            moved |= posted | ((!posted || style.in_turn) && flow.test()?);
            if flow.is_finished() {
                (runs[1], inflow) = (Some((flow.messages(), start.elapsed())), None);
            }
        }
        end_pass(moved);
    }
    Ok(runs)
}

/// Returns the time of a whole round trip.
fn ping(outflow: &mut Outflow, inflow: &mut Inflow, amount: Amount) -> Result<Latency> {
    let mut round_trips = Timings::new()?;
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
        round_trips.record(now - sent_at)?;
        let enough = match amount {
            Amount::Messages(count) => round >= count,
            Amount::Time(time) => now - start >= time,
        };
        if enough {
            return Ok(round_trips.latency());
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

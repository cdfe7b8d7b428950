//! The rank that starts puts, gets or atomics, and times them.

use std::collections::VecDeque;
use std::time::Instant;

use anyhow::{Context as _, Result, bail, ensure};
use braid::endpoint::{self, Atomic, Context, Counter, Counts, Key, PeerContext, Place, Region};
use braid::{Memory, Status};
use braid_host::Pattern;

use super::target::{Slots, offset};
use crate::measure::{
    Amount, Completion, Flood, Latency, Operation, Registering, Style, Timings, Work, end_pass,
};

pub(super) struct Initiator<'a> {
    context: &'a mut Context,
    peer: PeerContext,
    key: Key,
    operation: Operation,
    registering: Registering,
    window: u64,
    local: Slots,
    /// Operations so far, of the warm-up too.
    started: u64,
    check: Option<Check>,
}

struct Check {
    seed: u64,
    /// Where a put is read back.
    echo: Slots,
    /// Atomics must fetch each count from 0 on exactly once, in any order. This is the sum of the
    /// hashes of the counts that are due, less that of the fetched ones.
    unfetched: u64,
}

impl<'a> Initiator<'a> {
    pub fn new(
        context: &'a mut Context,
        (peer, key): (PeerContext, Key),
        operation: Operation,
        work: &Work,
        style: &Style,
        seed: Option<u64>,
    ) -> Result<Self> {
        let local = Slots::new(work.size, style.buffers.unwrap_or(work.in_flight))?;
        // Connects and registers before the clock starts.
        let (place, slot) = (key.at(0), [local.region.slice(0..work.size)]);
        let first = match operation {
            Operation::Put => context.put(peer, place, &slot, None)?,
            _ => context.get(peer, place, &slot)?,
        };
        context.finish(first)?;
        let check = |seed| {
            anyhow::Ok(Check {
                seed,
                echo: Slots::new(work.size, 1)?,
                unfetched: 0,
            })
        };
        Ok(Self {
            context,
            peer,
            key,
            operation,
            registering: style.registering,
            window: work.in_flight as u64,
            local,
            started: 0,
            check: seed.map(check).transpose()?,
        })
    }

    pub fn flood(&mut self, amount: Amount, completion: Completion) -> Result<Flood> {
        let (first, lanes_before, start) = (self.started, self.lane_bytes(), Instant::now());
        match completion {
            Completion::Blocking | Completion::Handle => self.by_handles(amount, start)?,
            Completion::Bulk => self.by_counter(amount, start)?,
        }
        let elapsed = start.elapsed();
        Ok(Flood {
            size: self.local.size,
            messages: self.started - first,
            elapsed,
            lane_bytes: busiest(lanes_before, self.lane_bytes()),
        })
    }

    pub fn latency(&mut self, amount: Amount) -> Result<Latency> {
        let (first, mut timings, start) = (self.started, Timings::new()?, Instant::now());
        while !amount.is_reached(self.started - first, start) {
            self.prepare()?;
            let begun = Instant::now();
            let operation = self.start()?;
            self.context.finish(operation)?;
            timings.record(begun.elapsed())?;
            self.verify(self.started - 1)?;
        }
        Ok(timings.latency())
    }

    /// Returns the number of operations.
    pub fn finish(self) -> Result<u64> {
        let is_balanced = self.check.is_none_or(|check| check.unfetched == 0);
        let count = self.started;
        ensure!(
            is_balanced,
            "{count} additions of 1 did not fetch each count once"
        );
        Ok(count)
    }

    fn by_handles(&mut self, amount: Amount, start: Instant) -> Result<()> {
        let (first, mut pending) = (self.started, VecDeque::new());
        loop {
            while (pending.len() as u64) < self.window
                && !amount.is_reached(self.started - first, start)
            {
                self.prepare()?;
                pending.push_back((self.started, self.start()?));
            }
            let Some((message, operation)) = pending.pop_front() else {
                return Ok(());
            };
            self.context.finish(operation)?;
            self.verify(message)?;
        }
    }

    fn by_counter(&mut self, amount: Amount, start: Instant) -> Result<()> {
        let first = self.started;
        while !amount.is_reached(self.started - first, start) {
            let count = match amount {
                Amount::Messages(wanted) => self.window.min(first + wanted - self.started),
                Amount::Time(_) => self.window,
            };
            (self.context).set_counts(Counter::Transmit, Counts::default());
            for _ in 0..count {
                self.prepare()?;
                let operation = self.start()?;
                self.context.detach(operation)?;
            }
            let counts = self.context.wait_counts(Counter::Transmit, count, None);
            if counts.is_none_or(|counts| counts.errors > 0) {
                let failure = self
                    .context
                    .wait_any(None)
                    .context("a failure left no trace")?;
                failure.into_result()?;
            }
            (self.started - count..self.started).try_for_each(|message| self.verify(message))?;
        }
        Ok(())
    }

    fn place(&self, message: u64) -> Place {
        match self.operation {
            Operation::Atomic => self.key.at(0),
            _ => self.key.at(offset(self.local.size, message % self.window)),
        }
    }

    /// Gives a put its bytes, and spoils the buffer of the others.
    fn prepare(&self) -> Result<()> {
        let Some(Check { seed, .. }) = self.check else {
            return Ok(());
        };
        let pattern = match self.operation {
            Operation::Put => seed + self.started,
            _ => !(seed + self.started),
        };
        self.local.fill(self.started, Pattern(pattern))
    }

    fn start(&mut self) -> Result<endpoint::Operation> {
        let (at, size) = (self.local.offset(self.started), self.local.size);
        let fresh;
        let local = match self.registering {
            Registering::Before => self.local.region.slice(at..at + size),
            Registering::PerUse => {
                let owner = self.local.region.clone();
                let address = owner.as_ptr() as u64 + at as u64;
                // SAFETY: the range lies within `owner`, and is touched only through regions.
                fresh = unsafe { Region::from_raw(address, size, Memory::Host, owner) }?;
                fresh.all()
            }
        };
        let (peer, place) = (self.peer, self.place(self.started));
        self.started += 1;
        Ok(match self.operation {
            Operation::Put => self.context.put(peer, place, &[local], None)?,
            Operation::Get => self.context.get(peer, place, &[local])?,
            Operation::Atomic => {
                (self.context).fetch_atomic(peer, place, Atomic::Sum, &[1u64], local)?
            }
            other => bail!("{other:?} is not one-sided"),
        })
    }

    fn verify(&mut self, message: u64) -> Result<()> {
        end_pass(true);
        let place = self.place(message);
        let Some(check) = &mut self.check else {
            return Ok(());
        };
        match self.operation {
            Operation::Put => {
                let echo = check.echo.region.slice(0..self.local.size);
                let reading = self.context.get(self.peer, place, &[echo])?;
                self.context.finish(reading)?;
                (check.echo.check(0, Pattern(check.seed + message)))
                    .with_context(|| format!("put {message} was read back damaged"))
            }
            Operation::Get => {
                let pattern = Pattern(check.seed + message % self.window);
                (self.local.check(message, pattern))
                    .with_context(|| format!("get {message} arrived damaged"))
            }
            _ => {
                let fetched = self.local.region.load(self.local.offset(message))?;
                let difference = hash(message).wrapping_sub(hash(fetched));
                check.unfetched = check.unfetched.wrapping_add(difference);
                Ok(())
            }
        }
    }

    /// Of each connection with the target.
    fn lane_bytes(&mut self) -> Vec<Vec<u64>> {
        let bytes = |status: Status| status.lanes.iter().map(|(lane, _)| lane.bytes).collect();
        self.context
            .status(self.peer)
            .into_iter()
            .map(bytes)
            .collect()
    }
}

/// The lanes of the connection that carried the payload, which is the one that grew most.
fn busiest(before: Vec<Vec<u64>>, mut after: Vec<Vec<u64>>) -> Vec<u64> {
    for (after, before) in after.iter_mut().zip(before) {
        (after.iter_mut().zip(before)).for_each(|(after, before)| *after -= before.min(*after));
    }
    let busiest = after
        .into_iter()
        .max_by_key(|lanes| lanes.iter().sum::<u64>());
    busiest.unwrap_or_default()
}

fn hash(count: u64) -> u64 {
    use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
    BuildHasherDefault::<DefaultHasher>::new().hash_one(count)
}

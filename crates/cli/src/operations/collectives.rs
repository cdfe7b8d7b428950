//! Times barriers and allreduces, one after the other.

use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};
use braid::endpoint::{Access, Atomic, Exposed, Key, Region};
use braid::group::{Group, Reduction};

use super::{FOR_EVER, Operations, await_all};
use crate::measure::{Amount, Latency, Operation, Timings, Work, end_pass};

/// The ranks agree on whether to go on after each batch, which grows until it takes this long.
const BATCH_TIME: Duration = Duration::from_millis(5);

/// A counter on rank 0, to which each rank adds before it enters a barrier.
struct Register {
    key: Key,
    fetched: Region,
    _exposed: Exposed,
}

impl Operations {
    pub(super) fn collective(&mut self, operation: Operation, work: &Work) -> Result<Latency> {
        let checks_barrier = work.check && operation == Operation::Barrier;
        let register = checks_barrier.then(|| self.open_register()).transpose()?;
        let mut values = vec![0.0; work.size / size_of::<f64>()];
        let mut round = 0;
        let mut once = |this: &mut Self| {
            round += 1;
            match operation {
                Operation::Barrier => this.barrier(round, register.as_ref()),
                _ => this.allreduce(round, &mut values, work.check),
            }
        };
        if let Some(amount) = work.warm_up() {
            self.repeat(amount, &mut once)?;
        }
        self.repeat(work.amount, &mut once)
    }

    fn repeat(
        &mut self,
        amount: Amount,
        once: &mut impl FnMut(&mut Self) -> Result<Duration>,
    ) -> Result<Latency> {
        let (mut timings, mut count, mut batch) = (Timings::new()?, 0, 1);
        await_all(&mut self.job)?;
        let start = Instant::now();
        loop {
            if let Amount::Messages(wanted) = amount {
                batch = batch.min(wanted - count);
            }
            let begun = Instant::now();
            for _ in 0..batch {
                timings.record(once(self)?)?;
                end_pass(true);
            }
            count += batch;
            let votes = [
                amount.is_reached(count, start),
                begun.elapsed() >= BATCH_TIME,
            ];
            let mut votes = votes.map(u32::from);
            (self
                .job
                .allreduce(Group::ALL, Reduction::Max, &mut votes, None)?)
            .or_fail()?;
            match votes {
                [0, 0] => batch *= 2,
                [0, _] => {}
                _ => return Ok(timings.latency()),
            }
        }
    }

    fn barrier(&mut self, round: u64, register: Option<&Register>) -> Result<Duration> {
        if let Some(register) = register {
            self.add(register, 1)?;
        }
        let begun = Instant::now();
        self.job.barrier(Group::ALL, None)?.or_fail()?;
        let time = begun.elapsed();
        if let Some(register) = register {
            let (entries, due) = (self.add(register, 0)?, round * self.job.size() as u64);
            ensure!(
                entries >= due,
                "barrier {round} ended before all ranks had entered it"
            );
        }
        Ok(time)
    }

    fn allreduce(&mut self, round: u64, values: &mut [f64], check: bool) -> Result<Duration> {
        // Whole numbers, small enough that every order of adding gives the same sum.
        let unit = |index: usize| ((index as u64 + round) % 1_000_003 + 1) as f64;
        let (rank, size) = (self.job.rank() as f64, self.job.size() as f64);
        if check {
            for (index, value) in values.iter_mut().enumerate() {
                *value = unit(index) * (rank + 1.0);
            }
        }
        let begun = Instant::now();
        (self
            .job
            .allreduce(Group::ALL, Reduction::Sum, values, None)?)
        .or_fail()?;
        let time = begun.elapsed();
        let due = |index| unit(index) * size * (size + 1.0) / 2.0;
        if check && let Some(at) = (0..values.len()).find(|&at| values[at] != due(at)) {
            let (found, due) = (values[at], due(at));
            bail!("allreduce {round} gave {found} instead of {due} in element {at}");
        }
        Ok(time)
    }

    fn open_register(&mut self) -> Result<Register> {
        let exposed = self.endpoint.expose(&Region::new(8)?, Access::ReadWrite)?;
        let keys = (self.meeting).all_gather(&exposed.key().to_bytes(), FOR_EVER)?;
        Ok(Register {
            key: Key::from_bytes(&keys[0])?,
            fetched: Region::new(8)?,
            _exposed: exposed,
        })
    }

    /// Returns the count before.
    fn add(&mut self, register: &Register, amount: u64) -> Result<u64> {
        let (peer, place, old) = (
            self.transfers_of(0)?,
            register.key.at(0),
            register.fetched.all(),
        );
        let adding = (self.context).fetch_atomic(peer, place, Atomic::Sum, &[amount], old)?;
        self.context.finish(adding)?;
        Ok(register.fetched.load(0)?)
    }
}

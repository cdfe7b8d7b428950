//! Two local ranks, for a caller that measures one pair.

use std::process::Command;
use std::time::Duration;

use anyhow::{Context, Result};

use super::{Membership, RankPair, RankProcesses, Task};
use crate::measure::{Carrier, Flood, GpuChoice, Latency, Operation, Style, Watching, Work};

const PAIR: &[RankPair] = &[RankPair { from: 0, to: 1 }];

/// Two connected ranks on this machine. They are killed when this is dropped, and when the thread
/// that started them ends for any reason.
pub struct Pair {
    processes: RankProcesses,
    carrier: Carrier,
}

impl Pair {
    /// Each `command` must end up in [`super::serve`]. Any step fails once a rank has made no
    /// progress for `timeout`.
    pub fn start(command: impl Fn() -> Command, device: i32, timeout: Duration) -> Result<Self> {
        let mut processes = RankProcesses::start(&Membership::local(2, timeout), |_| command())?;
        let mut carrier = processes.open(|_| device)?.remove(0).carrier;
        carrier.lanes = processes.connect(PAIR)?;
        Ok(Self { processes, carrier })
    }

    pub fn carrier(&self) -> &Carrier {
        &self.carrier
    }

    /// Moves each rank's messages out of host memory, and returns what each says of its own.
    pub fn use_memory(&mut self, choices: [Option<GpuChoice>; 2]) -> Result<[String; 2]> {
        let descriptions = self.processes.use_memory(PAIR, &choices)?;
        descriptions.context("the ranks did not choose their memory")
    }

    /// Streams messages from rank 0 to rank 1.
    pub fn flood(&mut self, work: Work) -> Result<Flood> {
        self.stream(task(work))
    }

    /// As [`Self::flood`], but each rank posts one request and tests one in turn.
    pub fn flood_in_turn(&mut self, work: Work) -> Result<Flood> {
        let mut task = task(work);
        task.style.in_turn = true;
        self.stream(task)
    }

    fn stream(&mut self, task: Task) -> Result<Flood> {
        Ok(self.processes.flood(PAIR, task, Watching::No)?.remove(0).0)
    }

    pub fn ping_pong(&mut self, work: Work) -> Result<Latency> {
        Ok(self.processes.ping_pong(PAIR, task(work))?[0])
    }

    /// Closes the connections in good order.
    pub fn close(self) -> Result<()> {
        self.processes.close()
    }
}

fn task(work: Work) -> Task {
    Task {
        operation: Operation::Send,
        work,
        style: Style::default(),
    }
}

// Users may hand a pair to another thread.
const _: fn() = || {
    fn is_send<T: Send>() {}
    is_send::<Pair>();
};

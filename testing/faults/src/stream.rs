//! One half's share of an endless run of messages.

use std::collections::VecDeque;
use std::ops::Range;
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use braid_host::{Buffer, Comm, Pattern, RecvComm, Region, Request, SendComm};

use crate::{End, IN_FLIGHT, Lane, Work, now};

pub enum Half {
    Send(SendComm),
    Receive(RecvComm),
}

impl Half {
    pub fn comm(&self) -> &Comm {
        match self {
            Self::Send(comm) => comm,
            Self::Receive(comm) => comm,
        }
    }

    pub fn end(&self) -> End {
        match self {
            Self::Send(_) => End::Sender,
            Self::Receive(_) => End::Receiver,
        }
    }

    pub fn close(self) -> braid_host::Result<()> {
        match self {
            Self::Send(comm) => comm.close(),
            Self::Receive(comm) => comm.close(),
        }
    }
}

pub struct Stream {
    region: Region,
    half: Half,
    work: Work,
    pub posted: u64,
    pending: VecDeque<(u64, Request)>,
    /// The next message's buffer is ready, but the plugin has not yet taken it.
    prepared: bool,
    last_finish: Duration,
    longest_stall: Duration,
}

impl Stream {
    pub fn new(half: Half, work: Work) -> braid_host::Result<Self> {
        let buffer = Buffer::new(slots(work) as usize * work.size);
        buffer.set(.., End::Receiver.filler());
        Ok(Self {
            region: half.comm().register(&buffer)?,
            half,
            work,
            posted: 0,
            pending: VecDeque::new(),
            prepared: false,
            last_finish: now(),
            longest_stall: Duration::ZERO,
        })
    }

    pub fn comm(&self) -> &Comm {
        self.half.comm()
    }

    /// Along with all before them.
    pub fn finished(&self) -> u64 {
        self.posted - self.pending.len() as u64
    }

    pub fn is_busy(&self, allowed: u64, testing: bool) -> bool {
        let pending = self.pending.len() as u64;
        pending > 0 && testing || pending < IN_FLIGHT && self.posted < allowed
    }

    pub fn take_stall(&mut self) -> Duration {
        std::mem::take(&mut self.longest_stall).max(now() - self.last_finish)
    }

    /// One pass of posting and testing. Returns whether it got anywhere.
    pub fn advance(&mut self, allowed: u64, testing: bool) -> Result<bool> {
        let before = (self.posted, self.finished());
        while self.posted < allowed && self.pending.len() < IN_FLIGHT as usize && self.post()? {}
        if testing {
            // NCCL's proxy tests only the oldest, but a check wants each buffer back at once.
            let tested = if self.work.check { usize::MAX } else { 1 };
            for index in 0..self.pending.len().min(tested) {
                let message = self.pending[index].0;
                self.test(index)
                    .with_context(|| format!("message {message}"))?;
            }
        }
        while self.pending.front().is_some_and(|(_, r)| r.is_done()) {
            self.pending.pop_front();
        }
        if self.finished() > before.1 {
            let last = std::mem::replace(&mut self.last_finish, now());
            self.longest_stall = self.longest_stall.max(self.last_finish - last);
        }
        Ok(before != (self.posted, self.finished()))
    }

    /// After a pass that got nowhere.
    pub fn rest(&self) {
        match self.work.check {
            true => thread::sleep(Duration::from_micros(50)),
            false => thread::yield_now(),
        }
    }

    fn post(&mut self) -> Result<bool> {
        let (message, buffer) = (self.posted, self.region.buffer());
        let range = self.range(message);
        if self.work.check && !std::mem::replace(&mut self.prepared, true) {
            match self.half {
                Half::Send(_) => buffer.fill(range.clone(), Pattern(message)),
                Half::Receive(_) => self.check_unused(message)?,
            }
        }
        let request = match &self.half {
            Half::Send(comm) => comm.isend(self.region.span(range), 0)?,
            Half::Receive(comm) => comm.irecv(self.region.span(range), 0)?,
        };
        let Some(request) = request else {
            return Ok(false);
        };
        self.pending.push_back((message, request));
        (self.posted, self.prepared) = (message + 1, false);
        Ok(true)
    }

    fn test(&mut self, index: usize) -> Result<()> {
        let range = self.range(self.pending[index].0);
        let (message, request) = &mut self.pending[index];
        if request.is_done() || !self.half.comm().test(request)? {
            return Ok(());
        }
        let (size, buffer) = (request.sizes()[0], self.region.buffer());
        ensure!(
            size as usize == range.len(),
            "{size} bytes instead of {}",
            range.len()
        );
        match self.half {
            _ if !self.work.check => {}
            Half::Send(_) => buffer.set(range, End::Sender.filler()),
            Half::Receive(_) => {
                buffer.check(range.clone(), Pattern(*message))?;
                buffer.set(range, End::Receiver.filler());
            }
        }
        Ok(())
    }

    /// Of the slot that `message` is going to use.
    fn check_unused(&self, message: u64) -> Result<()> {
        let start = self.range(message).start;
        let slot = start..start + self.work.size;
        let outcome = self.region.buffer().check_set(slot, End::Receiver.filler());
        outcome.with_context(|| format!("a write after its receive, before message {message}"))
    }

    fn range(&self, message: u64) -> Range<usize> {
        const DIVISORS: [usize; 7] = [1, 3, 1000, 2, usize::MAX, 1, 37];
        let Work { size, varied, .. } = self.work;
        let start = (message % slots(self.work)) as usize * size;
        let divisor = DIVISORS[if varied { message as usize % 7 } else { 0 }];
        start..start + size / divisor
    }

    pub fn lanes(&self) -> Vec<Lane> {
        let lanes = self.half.comm().lane_stats().unwrap_or_default();
        lanes
            .iter()
            .map(|lane| Lane {
                bytes: lane.bytes,
                resent_bytes: lane.resent_bytes,
                fences: lane.fences,
                up: lane.up != 0,
                spare: lane.spare != 0,
            })
            .collect()
    }

    /// Nothing may be pending.
    pub fn close(self) -> Result<()> {
        if self.work.check && matches!(self.half, Half::Receive(_)) {
            (0..slots(self.work)).try_for_each(|ahead| self.check_unused(self.posted + ahead))?;
        }
        self.region.deregister()?;
        Ok(self.half.close()?)
    }
}

/// A checked buffer rests for a whole window, so that a late write shows even if the next message
/// would have covered it.
fn slots(work: Work) -> u64 {
    IN_FLIGHT << u32::from(work.check)
}

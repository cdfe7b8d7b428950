//! One half's traffic: bursts of the script's messages, with every byte checked.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use braid_host::{Comm, Region, Request};
use rand::{RngExt, SeedableRng};

use super::arenas::ArenaPool;
use super::plan::SeededRng;
use super::protocol::{Carried, Spec};
use super::script::{Message, Script};
use crate::End;
use crate::stream::Half;

/// Longer than any outage, and than the workers' `NCCL_BRAID_OUTAGE_TIMEOUT`.
pub const HANG: Duration = Duration::from_secs(120);

/// Rests hold a connection to about this many bytes a second, so that two cores carry the soak.
const PACE: f64 = 4e6;

/// What a message counts for besides its bytes.
const MESSAGE_WEIGHT: usize = 4 << 10;

pub struct Flow {
    region: Region,
    half: Half,
    script: Script,
    rng: SeededRng,
    /// Begun so far, and in all.
    pub rounds: u64,
    pub last_round: u64,
    /// Ready in the arena, but not yet taken by the plugin.
    unposted: Vec<Message>,
    /// In order of posting. A finished request stays until all before it have finished.
    open: VecDeque<(Request, Vec<Message>)>,
    burst_left: usize,
    rests_until: Instant,
    last_progress: Instant,
    carried: Carried,
}

impl Flow {
    pub fn new(half: Half, spec: &Spec, arena_pool: &ArenaPool) -> Result<Self> {
        Ok(Self {
            region: half.comm().register(&arena_pool.take(half.end())?)?,
            script: Script::new(spec),
            rng: SeededRng::seed_from_u64(spec.seed ^ (1 + half.end() as u64)),
            half,
            rounds: 0,
            last_round: spec.rounds,
            unposted: Vec::new(),
            open: VecDeque::new(),
            burst_left: 0,
            rests_until: Instant::now(),
            last_progress: Instant::now(),
            carried: Carried::default(),
        })
    }

    pub fn comm(&self) -> &Comm {
        self.half.comm()
    }

    pub fn end(&self) -> End {
        self.half.end()
    }

    fn is_idle(&self) -> bool {
        self.unposted.is_empty() && self.open.is_empty()
    }

    pub fn is_idle_after(&self, rounds: u64) -> bool {
        self.rounds >= rounds && self.is_idle()
    }

    /// One pass of posting and testing. Returns whether anything moved. An idle flow that rests
    /// makes no call, so the monitor must answer for it.
    pub fn advance(&mut self) -> Result<bool> {
        let mut moved = false;
        while self.prepare() && self.post()? {
            moved = true;
        }
        // The oldest, as NCCL does, and one other.
        if !self.open.is_empty() {
            let other = self.rng.random_range(0..self.open.len());
            moved |= !self.open[other].0.is_done() && self.test(other)?;
        }
        while !self.open.is_empty() && self.test(0)? {
            self.open.pop_front();
            moved = true;
        }
        if moved || self.is_idle() {
            self.last_progress = Instant::now();
        }
        ensure!(
            self.last_progress.elapsed() < HANG,
            "a hang: nothing has moved for {HANG:?} in round {}, with {} requests open, on {:?}",
            self.rounds,
            self.open.len(),
            self.comm().lane_stats()
        );
        Ok(moved)
    }

    /// Returns whether there is something to post.
    fn prepare(&mut self) -> bool {
        if self.unposted.is_empty() {
            if self.rounds >= self.last_round || Instant::now() < self.rests_until {
                return false;
            }
            self.unposted = self.script.next_round();
            self.rounds += 1;
            self.pace();
        }
        let open: usize = self.open.iter().map(|(_, messages)| messages.len()).sum();
        open + self.unposted.len() <= self.script.window()
    }

    fn pace(&mut self) {
        let weigh = |message: &Message| message.bytes.len() + MESSAGE_WEIGHT;
        let weight: usize = self.unposted.iter().map(weigh).sum();
        if let Some(left) = self.burst_left.checked_sub(weight) {
            self.burst_left = left;
            return;
        }
        self.burst_left = 1 << self.rng.random_range(10..23);
        let rest = (weight + self.burst_left) as f64 / PACE * self.rng.random_range(0.0..2.0);
        self.rests_until = Instant::now() + Duration::from_secs_f64(rest);
    }

    fn post(&mut self) -> Result<bool> {
        let (arena, filler) = (self.region.buffer(), self.half.end().filler());
        let (request, from) = match &self.half {
            // Last first, so that tags and not order must find the buffers.
            Half::Send(comm) => {
                let last = self.unposted.len() - 1;
                let message = &self.unposted[last];
                arena.fill(message.bytes.clone(), message.pattern);
                let span = self.region.span(message.bytes.clone());
                (comm.isend(span, message.tag)?, last)
            }
            Half::Receive(comm) => {
                let mut group = Vec::new();
                for message in &self.unposted {
                    let rested = arena.check_set(message.room(), filler);
                    rested.with_context(|| format!("a late write before {message:?}"))?;
                    group.push((self.region.span(message.room()), message.tag));
                }
                (comm.irecv_group(&group)?, 0)
            }
        };
        let Some(request) = request else {
            return Ok(false);
        };
        self.open
            .push_back((request, self.unposted.split_off(from)));
        Ok(true)
    }

    /// A buffer is overwritten the moment its request finishes.
    fn test(&mut self, index: usize) -> Result<bool> {
        let (request, messages) = &mut self.open[index];
        if request.is_done() || !self.half.comm().test(request)? {
            return Ok(request.is_done());
        }
        let (arena, end) = (self.region.buffer(), self.half.end());
        for (message, &size) in messages.iter().zip(request.sizes()) {
            let bytes = message.bytes.clone();
            ensure!(size as usize == bytes.len(), "{size} bytes for {message:?}");
            if end == End::Receiver {
                (arena.check(bytes.clone(), message.pattern))
                    .and_then(|()| arena.check_set(bytes.end..message.room_end, end.filler()))
                    .with_context(|| format!("a wrong byte in {message:?}"))?;
                self.carried.checked_messages += 1;
                self.carried.checked_bytes += bytes.len() as u64;
            }
            arena.set(bytes, end.filler());
        }
        Ok(true)
    }

    /// Abandons whatever is open.
    pub fn close(mut self, arena_pool: &ArenaPool) -> Result<Carried> {
        let (arena, end) = (self.region.buffer().clone(), self.half.end());
        if end == End::Sender {
            let lanes = self.comm().lane_stats().unwrap_or_default();
            self.carried.fences = lanes.iter().map(|lane| u64::from(lane.fences)).sum();
        }
        self.region.deregister()?;
        // From here on the arena is ours again, though the connection is not yet closed.
        let open = self.open.iter().flat_map(|(_, messages)| messages);
        for message in open.chain(&self.unposted) {
            arena.set(message.bytes.clone(), end.filler());
        }
        self.half.close()?;
        arena_pool.put_back(end, arena);
        Ok(self.carried)
    }
}

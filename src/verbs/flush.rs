//! Makes received bytes visible to a GPU. A completion can overtake the writes before it on their
//! way to GPU memory, but a read through the same NIC cannot.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex, mpsc};

use braid_verbs::sys::*;
use braid_verbs::{CompletionQueue, status_text};

use super::end::{End, Service, Wanted};
use super::resources::Resources;
use crate::builders::{Deferred, Destroy, Strand};
use crate::error::{Doing, Error, Result, error};
use crate::limits::{MAX_MEMBERS, MAX_REQUESTS};
use crate::locks::lock;
use crate::memory::Buffer;

/// A queue pair that is joined to itself. It crosses no path, so it is never fenced.
struct Loopback {
    end: End,
    completions: Arc<CompletionQueue>,
    batch: Vec<ibv_wc>,
    depth: u64,
    posted: u64,
    completed: u64,
}

impl Destroy for Loopback {
    fn destroy(self) -> Result<()> {
        self.end.destroy()
    }
}

/// A member's loopback, from when a builder is asked for it.
enum Slot {
    Building {
        _strand: Strand,
        built: Mutex<mpsc::Receiver<Result<Deferred<Loopback>>>>,
        /// A flush is what asked. Otherwise the member may be down and never be needed.
        is_needed: bool,
    },
    Built(Deferred<Loopback>),
}

impl Slot {
    fn build(resources: &Arc<Resources>, member: usize, is_needed: bool) -> Self {
        let (resources, (done, built)) = (resources.clone(), mpsc::channel());
        let make = move || Loopback::new(&resources, member).map(Deferred::new);
        let _strand = Strand::default();
        _strand.run(is_needed, move || drop(done.send(make())));
        let built = Mutex::new(built);
        Self::Building {
            _strand,
            built,
            is_needed,
        }
    }

    /// For a flush. `None` means "not yet".
    fn need(&mut self, resources: &Arc<Resources>, member: usize) -> Result<Option<&mut Loopback>> {
        if let Self::Building {
            built, is_needed, ..
        } = self
        {
            let outcome = lock(built).try_recv();
            match outcome {
                Ok(Ok(loopback)) => *self = Self::Built(loopback),
                Ok(Err(why)) if *is_needed => return Err(why),
                Err(mpsc::TryRecvError::Empty) => {}
                _ => *self = Self::build(resources, member, true),
            }
        }
        Ok(self.get())
    }

    fn get(&mut self) -> Option<&mut Loopback> {
        match self {
            Self::Built(loopback) => Some(loopback),
            Self::Building { .. } => None,
        }
    }
}

impl Loopback {
    fn new(resources: &Arc<Resources>, member: usize) -> Result<Self> {
        let port = &resources.members[member].port;
        let limits = [
            port.limits.max_qp_wr,
            port.limits.max_cqe,
            MAX_REQUESTS as i32,
        ];
        let depth = limits.into_iter().min().unwrap_or(1) as u32;
        let completions = CompletionQueue::new(port.domain.context(), depth)
            .doing(format_args!("create a queue for flushes on {port}"))?;
        let wanted = Wanted {
            sends: depth,
            receives: 1,
            access: IBV_ACCESS_REMOTE_READ,
        };
        let service = Service::of_sender(&port.settings, None);
        let mut end = End::new(resources, member, Some(&completions), wanted, service)?;
        let own = end.address;
        end.join(&own)
            .doing(format_args!("connect a queue pair for flushes on {port}"))?;
        Ok(Self {
            end,
            completions,
            batch: Vec::with_capacity(4),
            depth: depth.into(),
            posted: 0,
            completed: 0,
        })
    }

    fn failure(&self, why: impl std::fmt::Display) -> Error {
        error!(
            System,
            "a flush of GPU memory through {} failed: {why}",
            self.end.member().port
        )
    }

    fn read(&mut self, address: u64, key: u32) -> Result<()> {
        // The first bytes of control memory only take probes, and are never looked at.
        let addr = self.end.resources.control.address();
        let mut into = ibv_sge {
            addr,
            length: 1,
            lkey: self.end.member().control.local_key(),
        };
        let mut request = ibv_send_wr {
            sg_list: &mut into,
            num_sge: 1,
            opcode: IBV_WR_RDMA_READ,
            send_flags: IBV_SEND_SIGNALED,
            remote_addr: address,
            rkey: key,
            ..Default::default()
        };
        // SAFETY: it writes only control memory, which outlives the queue pair.
        unsafe { self.end.queue_pair.post_send(&mut request) }
            .map_err(|cause| self.failure(cause))?;
        self.posted += 1;
        Ok(())
    }

    fn poll(&mut self) -> Result<()> {
        self.batch.clear();
        (self.completions.poll(&mut self.batch)).map_err(|cause| self.failure(cause))?;
        for completion in &self.batch {
            if completion.status != IBV_WC_SUCCESS {
                return Err(self.failure(status_text(completion.status)));
            }
            self.completed += 1;
        }
        Ok(())
    }
}

struct Flush {
    number: u16,
    target: Buffer,
    /// For each member: whether it is still to be read, and how many reads must then have completed.
    unposted: [bool; MAX_MEMBERS],
    needed: [u64; MAX_MEMBERS],
}

pub struct Flusher {
    resources: Arc<Resources>,
    loopbacks: Vec<Slot>,
    flushes: VecDeque<Flush>,
    next_number: u16,
    failure: Option<Error>,
}

impl Flusher {
    pub fn new(resources: Arc<Resources>) -> Self {
        Self {
            loopbacks: (0..resources.members.len())
                .map(|member| Slot::build(&resources, member, false))
                .collect(),
            resources,
            flushes: VecDeque::with_capacity(MAX_REQUESTS),
            next_number: 0,
            failure: None,
        }
    }

    /// Returns the flush's number. `target` is a buffer just received.
    pub fn start(&mut self, target: Buffer) -> Result<u16> {
        if self.flushes.len() == MAX_REQUESTS {
            return Err(error!(
                InvalidUsage,
                "there are already {MAX_REQUESTS} flushes that have not been tested"
            ));
        }
        let mut number = self.next_number;
        // Numbers wrap, and an old flush must not answer for a new one.
        while self.flushes.iter().any(|flush| flush.number == number) {
            number = number.wrapping_add(1);
        }
        self.next_number = number.wrapping_add(1);
        let mut flush = Flush {
            number,
            target,
            unposted: [false; MAX_MEMBERS],
            needed: [0; MAX_MEMBERS],
        };
        for (index, member) in self.resources.members.iter().enumerate() {
            flush.unposted[index] = member.take_had_lane();
        }
        self.flushes.push_back(flush);
        self.advance().map(|()| number)
    }

    /// A finished flush is forgotten.
    pub fn test(&mut self, number: u16) -> Result<bool> {
        let place = self.flushes.iter().position(|flush| flush.number == number);
        let place = place.ok_or_else(|| {
            error!(
                InvalidArgument,
                "the flush is unknown, or has already been reported finished"
            )
        })?;
        self.advance()?;
        let completed = |member: usize| match self.loopbacks.get(member) {
            Some(Slot::Built(loopback)) => loopback.completed,
            _ => 0,
        };
        let is_read = |flush: &Flush| {
            (0..MAX_MEMBERS)
                .all(|member| !flush.unposted[member] && completed(member) >= flush.needed[member])
        };
        // An earlier flush may be the one that covers a lost member's last writes.
        let done = self.flushes.iter().take(place + 1).all(is_read);
        if done {
            self.flushes.remove(place);
        }
        Ok(done)
    }

    fn advance(&mut self) -> Result<()> {
        if self.failure.is_none() {
            self.failure = (0..self.loopbacks.len())
                .try_for_each(|member| self.advance_member(member))
                .err();
        }
        self.failure.clone().map_or(Ok(()), Err)
    }

    fn advance_member(&mut self, member: usize) -> Result<()> {
        let slot = &mut self.loopbacks[member];
        (slot
            .get()
            .filter(|loopback| loopback.completed < loopback.posted))
        .map_or(Ok(()), Loopback::poll)?;
        for flush in self
            .flushes
            .iter_mut()
            .filter(|flush| flush.unposted[member])
        {
            let loopback = slot.need(&self.resources, member)?;
            let has_room = |it: &&mut Loopback| it.posted - it.completed < it.depth;
            let Some(loopback) = loopback.filter(has_room) else {
                break;
            };
            loopback.read(flush.target.span.address(), flush.target.keys[member])?;
            (flush.unposted[member], flush.needed[member]) = (false, loopback.posted);
        }
        Ok(())
    }
}

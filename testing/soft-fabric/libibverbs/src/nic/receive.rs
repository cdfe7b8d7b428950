//! Receive queues, shared or a queue pair's own. Requesters take from them directly.

use braid_soft_fabric::shared::{Process, RECEIVE_WORDS, U64};
use braid_verbs::sys::*;

use super::{MAX_SGE, Nic, Result};

pub struct Receive {
    pub wr_id: u64,
    /// Unused entries have no length.
    pub buffers: [ibv_sge; MAX_SGE],
}

/// A queue's words in the shared file: the header below, then the entries.
#[derive(Clone, Copy)]
pub struct Ring(&'static [U64]);

const TAKEN: usize = 0;
const POSTED: usize = 1;
const CAPACITY: usize = 2;
const SGES: usize = 3;
const PD: usize = 4;
const HEADER: usize = 5;

impl Ring {
    pub fn at(process: &'static Process, start: u32) -> Self {
        Self(&process.receives[start as usize..])
    }

    fn entry_words(sges: usize) -> usize {
        1 + 2 * sges
    }

    fn entry(self, position: u64) -> &'static [U64] {
        let words = Self::entry_words(self.0[SGES].get() as usize);
        &self.0[HEADER + (position % self.0[CAPACITY].get()) as usize * words..][..words]
    }

    pub fn pd(self) -> u32 {
        self.0[PD].get() as u32
    }

    fn push(self, wr_id: u64, buffers: &[ibv_sge]) {
        let position = self.0[POSTED].get();
        let entry = self.entry(position);
        entry[0].set(wr_id);
        for (index, words) in entry[1..].chunks(2).enumerate() {
            let buffer = buffers.get(index).copied().unwrap_or_default();
            words[0].set(buffer.addr);
            words[1].set(u64::from(buffer.lkey) << 32 | u64::from(buffer.length));
        }
        self.0[POSTED].set(position + 1);
    }

    pub fn take(self) -> Option<Receive> {
        loop {
            let position = self.0[TAKEN].get();
            if position == self.0[POSTED].get() {
                return None;
            }
            // Read first: once the entry is taken, its owner may post over it.
            let entry = self.entry(position);
            let mut receive = Receive {
                wr_id: entry[0].get(),
                buffers: Default::default(),
            };
            for (buffer, words) in receive.buffers.iter_mut().zip(entry[1..].chunks(2)) {
                let packed = words[1].get();
                *buffer = ibv_sge {
                    addr: words[0].get(),
                    length: packed as u32,
                    lkey: (packed >> 32) as u32,
                };
            }
            if self.0[TAKEN].replace(position, position + 1) {
                return Some(receive);
            }
        }
    }
}

/// Hands out this process's part of the shared file, reusing blocks by size.
#[derive(Default)]
pub struct Space {
    used: usize,
    free: std::collections::BTreeMap<usize, Vec<u32>>,
}

impl Space {
    fn allocate(&mut self, words: usize) -> Result<u32> {
        if let Some(start) = self.free.get_mut(&words).and_then(Vec::pop) {
            return Ok(start);
        }
        if self.used + words > RECEIVE_WORDS {
            return Err(libc::ENOMEM);
        }
        self.used += words;
        Ok((self.used - words) as u32)
    }
}

pub struct ReceiveQueue {
    pub start: u32,
    pub ring: Ring,
    /// Posted, and not yet polled as a completion.
    pub outstanding: u32,
    /// Queue pairs, if it is shared.
    pub users: u32,
    words: usize,
    capacity: u32,
    max_sge: u32,
}

impl Nic {
    pub(super) fn create_receive_queue(
        &mut self,
        pd: u32,
        capacity: u32,
        max_sge: u32,
    ) -> Result<u32> {
        let words = HEADER + capacity as usize * Ring::entry_words(max_sge as usize);
        let start = self.receive_space.allocate(words)?;
        let ring = Ring::at(self.site.me, start);
        for (word, value) in [
            (TAKEN, 0),
            (POSTED, 0),
            (CAPACITY, capacity),
            (SGES, max_sge),
            (PD, pd),
        ] {
            ring.0[word].set(value.into());
        }
        Ok(self.receive_queues.insert(|_| ReceiveQueue {
            start,
            ring,
            outstanding: 0,
            users: 0,
            words,
            capacity,
            max_sge,
        }))
    }

    pub(super) fn destroy_receive_queue(&mut self, handle: u32) {
        let queue = self.receive_queues.remove(handle);
        self.receive_space
            .free
            .entry(queue.words)
            .or_default()
            .push(queue.start);
    }

    pub fn create_srq(&mut self, pd: u32, attributes: ibv_srq_attr) -> Result<u32> {
        let limits = self.site.shared.limits();
        if limits.max_srq == 0 {
            return Err(libc::EOPNOTSUPP);
        }
        if !(1..=limits.max_srq_wr).contains(&attributes.max_wr)
            || attributes.max_sge as usize > MAX_SGE
        {
            return Err(libc::EINVAL);
        }
        if self.srq_count >= limits.max_srq {
            return Err(libc::ENOMEM);
        }
        let handle = self.create_receive_queue(pd, attributes.max_wr, attributes.max_sge)?;
        self.srq_count += 1;
        self.pds[pd].users += 1;
        Ok(handle)
    }

    pub fn destroy_srq(&mut self, handle: u32) -> Result<()> {
        self.check_unused("ibv_destroy_srq", self.receive_queues[handle].users)?;
        self.srq_count -= 1;
        self.pds[self.receive_queues[handle].ring.pd()].users -= 1;
        self.destroy_receive_queue(handle);
        Ok(())
    }

    pub fn post_to_queue(&mut self, handle: u32, wr_id: u64, buffers: &[ibv_sge]) -> Result<()> {
        let queue = &mut self.receive_queues[handle];
        if buffers.len() > queue.max_sge as usize {
            let message = format_args!(
                "a receive has {} SGEs, but its queue takes {}",
                buffers.len(),
                queue.max_sge
            );
            return self.site.refuse(libc::EINVAL, message);
        }
        if queue.outstanding == queue.capacity {
            return self.site.refuse(
                libc::ENOMEM,
                format_args!("a receive queue of {} entries overran", queue.capacity),
            );
        }
        if buffers.iter().any(|buffer| buffer.length == 0) {
            self.site.violation(
                "a receive has an SGE of length 0, which mlx5 reads as 2 GiB; use num_sge 0",
            );
        }
        queue.outstanding += 1;
        queue.ring.push(wr_id, buffers);
        self.site.me.totals.receive_requests.add(1);
        Ok(())
    }

    pub fn post_receive(&mut self, handle: u32, wr_id: u64, buffers: &[ibv_sge]) -> Result<()> {
        let qp = &self.qps[handle];
        if qp.has_srq || qp.slot.state.get() == IBV_QPS_RESET {
            let why = if qp.has_srq {
                "uses a shared receive queue"
            } else {
                "is in RESET"
            };
            return self.site.refuse(
                libc::EINVAL,
                format_args!("ibv_post_recv: QP {:#x} {why}", qp.slot.number.get()),
            );
        }
        self.post_to_queue(qp.receive_queue, wr_id, buffers)?;
        self.flush_soon_if_failed(handle);
        Ok(())
    }
}

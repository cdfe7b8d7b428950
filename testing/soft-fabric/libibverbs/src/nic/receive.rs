//! Receive queues, shared or a queue pair's own. Requesters take from them directly.

use braid_verbs::sys::*;

use super::objects::ReceiveQueue;
use super::request::MAX_SGE;
use super::ring::Ring;
use super::site::Result;
use super::state::Nic;

impl Nic {
    pub(super) fn create_receive_queue(
        &mut self,
        pd: u32,
        capacity: u32,
        max_sge: u32,
    ) -> Result<u32> {
        let words = Ring::words(capacity, max_sge);
        let start = self.receive_space.allocate(words)?;
        let ring = Ring::at(self.site.me, start);
        ring.initialise(pd, capacity, max_sge);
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
        self.receive_space.release(queue.start, queue.words);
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

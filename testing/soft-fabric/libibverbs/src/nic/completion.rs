//! Completion queues.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use braid_verbs::sys::*;

use super::notice::{ARMED, ARMED_FOR_SOLICITED, COLLECTING, wakes};
use super::objects::{About, Cq, Frees, Qp};
use super::site::{Result, Site};
use super::state::Nic;

/// Fills the fields that a NIC leaves undefined.
pub const UNDEFINED: u32 = 0x5bad_5bad;

/// Whether a poll must take the lock. A completion moves through these three in this order.
#[inline]
pub fn may_have_completions(site: &Site, ready: &AtomicBool) -> bool {
    site.me.news.get() != 0 || COLLECTING.load(SeqCst) || ready.load(SeqCst)
}

/// A completion with only the fields that every completion has.
pub fn bare(wr_id: u64, qp_num: u32, status: u32) -> ibv_wc {
    let failed = status != IBV_WC_SUCCESS;
    ibv_wc {
        wr_id,
        status,
        qp_num,
        opcode: UNDEFINED,
        byte_len: UNDEFINED,
        imm_data: UNDEFINED,
        wc_flags: if failed { UNDEFINED } else { 0 },
        ..ibv_wc::default()
    }
}

impl Nic {
    pub fn create_cq(
        &mut self,
        context: u32,
        entries: i32,
        channel: Option<u32>,
        object: usize,
        ready: Arc<AtomicBool>,
    ) -> Result<u32> {
        if entries < 1 || entries as u32 > self.site.shared.limits().max_cqe {
            return Err(libc::EINVAL);
        }
        self.cqs.check_room(u32::MAX)?;
        if let Some(channel) = channel {
            if self.channels[channel].context != context {
                return self.site.refuse(
                    libc::EINVAL,
                    "ibv_create_cq: the channel belongs to another context",
                );
            }
            self.channels[channel].users += 1;
        }
        self.contexts[context].users += 1;
        let handle = self.cqs.insert(|_| Cq {
            context,
            object,
            users: 0,
            unacknowledged: 0,
            channel,
            capacity: entries as usize,
            entries: VecDeque::new(),
            overrun: false,
            ready,
        });
        self.site.me.armed[handle as usize].set(0);
        self.site.me.live_cqs.add(1);
        Ok(handle)
    }

    pub fn destroy_cq(&mut self, handle: u32) -> Result<()> {
        self.check_unused("ibv_destroy_cq", self.cqs[handle].users)?;
        self.check_acknowledged("ibv_destroy_cq", self.cqs[handle].unacknowledged)?;
        let cq = self.cqs.remove(handle);
        if let Some(channel) = cq.channel {
            self.channels[channel].users -= 1;
            self.channels[channel].events.discard(|&cq| cq == handle);
        }
        let context = &mut self.contexts[cq.context];
        context.users -= 1;
        context
            .events
            .discard(|&(_, about)| about == About::Cq(handle));
        self.site.me.live_cqs.set(self.site.me.live_cqs.get() - 1);
        Ok(())
    }

    /// Asks for one event, at the next completion. Those already queued do not count.
    pub fn arm(&mut self, handle: u32, solicited_only: bool) -> Result<()> {
        if self.cqs[handle].channel.is_none() {
            return self.site.refuse(
                libc::EINVAL,
                "ibv_req_notify_cq: the queue has no completion channel",
            );
        }
        let armed = &self.site.me.armed[handle as usize];
        if armed.get() != ARMED {
            armed.set(if solicited_only {
                ARMED_FOR_SOLICITED
            } else {
                ARMED
            });
        }
        Ok(())
    }

    /// Hands over up to `most` completions and returns how many.
    pub fn poll(
        &mut self,
        handle: u32,
        most: usize,
        mut take: impl FnMut(usize, ibv_wc),
    ) -> Result<usize> {
        if self.cqs[handle].overrun {
            return Err(libc::EOVERFLOW);
        }
        let mut count = 0;
        while count < most
            && let Some((completion, frees)) = self.cqs[handle].entries.pop_front()
        {
            take(count, completion);
            self.free_slots(frees);
            count += 1;
        }
        let cq = &self.cqs[handle];
        cq.ready.store(!cq.entries.is_empty(), SeqCst);
        self.site.me.totals.completions.add(count as u64);
        Ok(count)
    }

    fn free_slots(&mut self, frees: Frees) {
        match frees {
            Frees::Sends { qp, end } => self.qps[qp].sender.freed = end,
            Frees::Receive { queue } => self.receive_queues[queue].outstanding -= 1,
        }
    }

    pub(super) fn complete(
        &mut self,
        handle: u32,
        completion: ibv_wc,
        frees: Frees,
        solicited: bool,
    ) {
        let cq = &mut self.cqs[handle];
        if cq.overrun || cq.entries.len() == cq.capacity {
            return self.overrun(handle);
        }
        cq.entries.push_back((completion, frees));
        cq.ready.store(true, SeqCst);
        let armed = &self.site.me.armed[handle as usize];
        if let Some(channel) = cq.channel
            && wakes(armed.get(), solicited, completion.status)
        {
            armed.set(0);
            self.channels[channel].events.push(handle);
        }
    }

    #[cold]
    fn overrun(&mut self, handle: u32) {
        let cq = &mut self.cqs[handle];
        if std::mem::replace(&mut cq.overrun, true) {
            return;
        }
        self.site.violation(format_args!(
            "a completion queue of {} entries overran",
            cq.capacity
        ));
        self.contexts[cq.context]
            .events
            .push((IBV_EVENT_CQ_ERR, About::Cq(handle)));
        let uses_it = |qp: &Qp| qp.send_cq == handle || qp.receive_cq == handle;
        for qp in self
            .qps
            .handles(|qp| uses_it(qp) && qp.slot.state.get() != IBV_QPS_RESET)
        {
            self.raise(qp, IBV_EVENT_QP_FATAL);
            self.fail(qp);
        }
    }

    /// Drops a queue pair's unpolled completions, as drivers do when it is reset or destroyed.
    pub(super) fn discard_completions(&mut self, handle: u32, qp_num: u32) {
        for (completion, frees) in std::mem::take(&mut self.cqs[handle].entries) {
            if completion.qp_num != qp_num {
                self.cqs[handle].entries.push_back((completion, frees));
            } else if let Frees::Receive { .. } = frees {
                self.free_slots(frees);
            }
        }
    }
}

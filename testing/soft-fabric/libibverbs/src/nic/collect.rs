//! Turns peers' notices into completions.

use braid_soft_fabric::shared::{INBOX_LEN, MAX_OBJECTS, PORT_NEWS, U64};
use braid_verbs::sys::*;
use std::sync::atomic::Ordering::SeqCst;

use super::completion::bare;
use super::notice::{COLLECTING, Notice};
use super::objects::Frees;
use super::state::Nic;

impl Nic {
    #[inline]
    pub fn collect_news(&mut self) {
        if self.site.me.news.get() != 0 {
            self.collect(0);
        }
    }

    /// Also finds the notice of a process that died before it could flag it.
    pub(super) fn collect_from(&mut self, peer: u32) {
        let process = braid_soft_fabric::shared::split_qp_number(peer);
        self.collect(process.map_or(0, |(process, _)| 1 << process));
    }

    fn collect(&mut self, unflagged: u64) {
        let me = self.site.me;
        COLLECTING.store(true, SeqCst);
        let news = me.news.swap(0) | unflagged;
        let mut senders = news & !PORT_NEWS;
        while senders != 0 {
            let inbox = &me.inboxes[senders.trailing_zeros() as usize];
            senders &= senders - 1;
            let end = inbox.written.get();
            for position in inbox.read.get()..end {
                let (qp_num, notice) = Notice::unpack(
                    inbox.notices[position as usize % INBOX_LEN]
                        .each_ref()
                        .map(U64::get),
                );
                self.accept(qp_num, notice);
            }
            inbox.read.set(end);
        }
        if news & PORT_NEWS != 0 {
            self.read_port_log();
        }
        COLLECTING.store(false, SeqCst);
    }

    fn accept(&mut self, qp_num: u32, notice: Notice) {
        let handle = qp_num % MAX_OBJECTS as u32;
        let Some(qp) = self.qps.get_mut(handle) else {
            return;
        };
        if notice.event != 0 {
            if qp.slot.state.get() == IBV_QPS_ERR {
                self.raise(handle, notice.event);
                self.fail(handle);
            }
            return;
        }
        let mut completion = bare(notice.wr_id, qp_num, notice.status);
        if notice.status == IBV_WC_SUCCESS {
            completion.opcode = notice.opcode;
            completion.byte_len = notice.length;
            if let Some(immediate) = notice.immediate {
                completion.imm_data = immediate;
                completion.wc_flags = IBV_WC_WITH_IMM;
            }
        }
        let (cq, queue) = (qp.receive_cq, qp.receive_queue);
        self.complete(cq, completion, Frees::Receive { queue }, notice.solicited);
    }
}

//! How a requester tells a responder's process what it did there.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use braid_soft_fabric::shared::{INBOX_LEN, MAX_OBJECTS, PORT_NEWS, Process, QpSlot, U64};
use braid_verbs::sys::*;

use super::completion::{Frees, bare, wakes};
use super::{Nic, Site};

/// Set while notices are on their way from the inboxes to the completion queues.
pub static COLLECTING: AtomicBool = AtomicBool::new(false);

#[derive(Clone, Copy, Default)]
pub struct Notice {
    /// If not zero, the responder failed with this event and the other fields are unused.
    pub event: u32,
    pub wr_id: u64,
    pub status: u32,
    pub opcode: u32,
    pub length: u32,
    pub immediate: Option<u32>,
    pub solicited: bool,
}

impl Notice {
    fn pack(self, qp_num: u32) -> [u64; 3] {
        let flags = u8::from(self.immediate.is_some()) | u8::from(self.solicited) << 1;
        let small = u32::from_le_bytes([
            self.event as u8,
            self.status as u8,
            self.opcode as u8,
            flags,
        ]);
        let pair = |low: u32, high: u32| u64::from(high) << 32 | u64::from(low);
        [
            self.wr_id,
            pair(qp_num, self.length),
            pair(small, self.immediate.unwrap_or(0)),
        ]
    }

    fn unpack([wr_id, first, second]: [u64; 3]) -> (u32, Self) {
        let [event, status, opcode, flags] = (second as u32).to_le_bytes().map(u32::from);
        let immediate = (flags & 1 != 0).then_some((second >> 32) as u32);
        let length = (first >> 32) as u32;
        (
            first as u32,
            Self {
                event,
                wr_id,
                status,
                opcode,
                length,
                immediate,
                solicited: flags & 2 != 0,
            },
        )
    }
}

impl Site {
    /// Whether a completion and an event would fit. If not, wakes the process to make room.
    pub(super) fn can_notify(&self, process: &Process) -> bool {
        let inbox = &process.inboxes[self.index];
        let has_room = inbox.written.get() - inbox.read.get() + 2 <= INBOX_LEN as u64;
        if !has_room {
            process.ring();
        }
        has_room
    }

    pub(super) fn notify(&self, process: &Process, qp: &QpSlot, notice: Notice) {
        let inbox = &process.inboxes[self.index];
        let position = inbox.written.get();
        let words = &inbox.notices[position as usize % INBOX_LEN];
        for (word, value) in words.iter().zip(notice.pack(qp.number.get())) {
            word.set(value);
        }
        inbox.written.set(position + 1);
        process.tell(1 << self.index);
        let armed = process.armed[qp.receive_cq.get() as usize].get();
        if !self.is_me(process)
            && (notice.event != 0 || wakes(armed, notice.solicited, notice.status))
        {
            process.ring();
        }
    }
}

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

//! How a requester tells a responder's process what it did there.

use std::sync::atomic::AtomicBool;

use braid_soft_fabric::shared::{INBOX_LEN, Process, QpSlot};
use braid_verbs::sys::*;

use super::site::Site;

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

    pub fn unpack([wr_id, first, second]: [u64; 3]) -> (u32, Self) {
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

pub const ARMED: u32 = 1;

pub const ARMED_FOR_SOLICITED: u32 = 2;

pub fn wakes(armed: u32, solicited: bool, status: u32) -> bool {
    armed == ARMED || (armed == ARMED_FOR_SOLICITED && (solicited || status != IBV_WC_SUCCESS))
}

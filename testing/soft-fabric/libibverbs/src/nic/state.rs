//! The NIC's tables, and the agenda that moves its requests.

use std::collections::BTreeSet;

use super::objects::{Channel, Context, Cq, Mr, Pd, Qp, ReceiveQueue};
use super::ring::Space;
use super::site::{NEVER, Site, now};
use super::table::Table;

/// How much is copied before other threads get a turn.
const BYTES_PER_TURN: u64 = 256 << 10;

pub struct Nic {
    pub(super) site: Site,
    /// When the current call began.
    pub now: u64,
    pub(super) contexts: Table<Context>,
    pub(super) channels: Table<Channel>,
    pub(super) pds: Table<Pd>,
    pub(super) mrs: Table<Mr>,
    pub(super) cqs: Table<Cq>,
    pub(super) qps: Table<Qp>,
    pub(super) receive_queues: Table<ReceiveQueue>,
    pub(super) receive_space: Space,
    pub(super) srq_count: u32,
    pub(super) registrations: u32,
    pub(super) locked_bytes: u64,
    pub(super) port_log_read: u64,
    /// Only the queue pairs that have work, by when it is due.
    pub(super) agenda: BTreeSet<(u64, u32)>,
}

impl Nic {
    pub fn new(site: Site) -> Self {
        Self {
            site,
            now: now(),
            contexts: Table::default(),
            channels: Table::default(),
            pds: Table::default(),
            mrs: Table::default(),
            cqs: Table::default(),
            qps: Table::default(),
            receive_queues: Table::default(),
            receive_space: Space::default(),
            srq_count: 0,
            registrations: 0,
            locked_bytes: 0,
            port_log_read: site.shared.port_log_end.get(),
            agenda: BTreeSet::new(),
        }
    }

    pub fn due(&self) -> u64 {
        self.agenda.first().map_or(NEVER, |&(due, _)| due)
    }

    /// Does what is due by `until`, in order of time. True if it broke off with more to do.
    pub fn advance(&mut self, until: u64) -> bool {
        let mut copied = 0;
        loop {
            self.collect_news();
            match self.agenda.first() {
                Some(&(due, qp)) if due <= until => {
                    if copied >= BYTES_PER_TURN {
                        return true;
                    }
                    copied += self.step(qp, due);
                    self.schedule(qp);
                }
                _ => return false,
            }
        }
    }

    pub(super) fn schedule(&mut self, handle: u32) {
        let qp = &mut self.qps[handle];
        let due = qp.sender.due().min(qp.flush_at);
        let before = std::mem::replace(&mut qp.scheduled, due);
        if before != due {
            self.agenda.remove(&(before, handle));
            if due != NEVER {
                self.agenda.insert((due, handle));
            }
        }
    }
}

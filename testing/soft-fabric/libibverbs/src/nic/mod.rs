//! One process's NIC: its verbs objects, and the clock that moves its requests.

mod completion;
mod connect;
mod deliver;
mod dma_buf;
mod events;
mod memory;
mod notice;
mod qp;
mod receive;
mod route;
mod send;
mod table;

use std::collections::BTreeSet;
use std::ffi::c_int;
use std::fmt::Display;
use std::io::Write;
use std::time::Duration;

use braid_soft_fabric::shared::{Process, Shared, U32};

pub use completion::may_have_completions;
pub use connect::{MAX_READS, PKEYS};
pub use dma_buf::DmaBuf;
pub use events::About;
pub use qp::QpRequest;
pub use send::{MAX_MESSAGE, MAX_SGE, Payload, Request};

use table::Table;

pub const NEVER: u64 = u64::MAX;
/// How soon to look again at something that another process is in the way of.
const PAUSE_NS: u64 = 100_000;
/// How much is copied before other threads get a turn.
const BYTES_PER_TURN: u64 = 256 << 10;

/// An errno.
pub type Result<T> = std::result::Result<T, c_int>;

/// Nanoseconds on a clock that all processes share.
pub fn now() -> u64 {
    let mut time = libc::timespec {
        tv_sec: 0,
        tv_nsec: 0,
    };
    // SAFETY: `time` is writable.
    unsafe { libc::clock_gettime(libc::CLOCK_MONOTONIC, &mut time) };
    time.tv_sec as u64 * 1_000_000_000 + time.tv_nsec as u64
}

/// The fabric, and this process's slot in it.
#[derive(Clone, Copy)]
pub struct Site {
    pub shared: &'static Shared,
    pub me: &'static Process,
    index: usize,
}

impl Site {
    pub fn new(shared: &'static Shared, index: usize) -> Self {
        Self {
            shared,
            me: &shared.processes[index],
            index,
        }
    }

    pub fn say(message: impl Display) {
        // One write, so that lines of different processes do not mix.
        let line = format!("soft-fabric[{}]: {message}\n", std::process::id());
        let _ = std::io::stderr().write_all(line.as_bytes());
    }

    #[cold]
    pub fn violation(&self, message: impl Display) {
        const MOST_PRINTED: u64 = 100;
        if self.shared.violations.add(1) < MOST_PRINTED {
            Self::say(format_args!("violation: {message}"));
        }
    }

    /// A violation that also fails the call.
    #[cold]
    pub fn refuse<T>(&self, errno: c_int, message: impl Display) -> Result<T> {
        self.violation(message);
        Err(errno)
    }

    fn is_me(&self, process: &Process) -> bool {
        std::ptr::eq(process, self.me)
    }

    /// Whether another process is in the middle of a delivery to the object with this name.
    fn is_touched(&self, touching: fn(&Process) -> &U32, name: u32) -> bool {
        self.shared.processes.iter().any(|process| {
            touching(process).get() == name && !self.is_me(process) && self.shared.is_alive(process)
        })
    }

    /// Waits for deliveries to a withdrawn object to end. Call it without the NIC's lock.
    pub fn wait_untouched(&self, touching: fn(&Process) -> &U32, name: u32) {
        while self.is_touched(touching, name) {
            std::thread::sleep(Duration::from_micros(20));
        }
    }
}

pub struct Nic {
    site: Site,
    /// When the current call began.
    pub now: u64,
    contexts: Table<events::Context>,
    channels: Table<events::Channel>,
    pds: Table<memory::Pd>,
    mrs: Table<memory::Mr>,
    cqs: Table<completion::Cq>,
    qps: Table<qp::Qp>,
    receive_queues: Table<receive::ReceiveQueue>,
    receive_space: receive::Space,
    srq_count: u32,
    registrations: u32,
    locked_bytes: u64,
    port_log_read: u64,
    /// Only the queue pairs that have work, by when it is due.
    agenda: BTreeSet<(u64, u32)>,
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
            receive_space: receive::Space::default(),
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

    fn schedule(&mut self, handle: u32) {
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

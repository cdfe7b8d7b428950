//! This process's slot in the fabric.

pub use braid_soft_fabric::shared::now;
use braid_soft_fabric::shared::{Process, Shared, U32};
use std::ffi::c_int;
use std::fmt::Display;
use std::io::Write;
use std::time::Duration;

pub const NEVER: u64 = u64::MAX;

/// How soon to look again at something that another process is in the way of.
pub const PAUSE_NS: u64 = 100_000;

/// An errno.
pub type Result<T> = std::result::Result<T, c_int>;

/// The fabric, and this process's slot in it.
#[derive(Clone, Copy)]
pub struct Site {
    pub shared: &'static Shared,
    pub me: &'static Process,
    pub(super) index: usize,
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

    pub(super) fn is_me(&self, process: &Process) -> bool {
        std::ptr::eq(process, self.me)
    }

    /// Whether another process is in the middle of a delivery to the object with this name.
    pub(super) fn is_touched(&self, touching: fn(&Process) -> &U32, name: u32) -> bool {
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

//! Whether the process could use another worker: how busy its threads are with copying, and how
//! many of its cores are idle.

use std::cell::Cell;

use nix::sched::sched_getaffinity;
use nix::unistd::Pid;

use super::{WORKER_PIECE, pool};
use crate::clock::{self, MILLISECOND, Nanos};

/// A thread that copies for half of this long is busy.
const WINDOW: Nanos = 50 * MILLISECOND;

thread_local! {
    /// When this thread's window began, and how long it has copied since.
    static COPYING: Cell<(Nanos, Nanos)> = const { Cell::new((0, 0)) };
}

/// Makes a system call that moves up to `bytes`, and returns how many it did or a negative number.
pub fn meter(bytes: usize, copy: impl FnOnce() -> isize) -> isize {
    if bytes < WORKER_PIECE as usize {
        return copy();
    }
    let (start, moved) = (clock::now(), copy());
    if moved > 0 {
        let ((since, copied), now) = (COPYING.get(), clock::now());
        let copied = copied + (now - start);
        if now < since + WINDOW {
            COPYING.set((since, copied));
        } else {
            COPYING.set((now, 0));
            pool::on_copying(2 * copied >= now - since);
        }
    }
    moved
}

/// The busy and the total clock ticks of the cores that this thread may run on.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Usage {
    cores: u64,
    busy: u64,
    all: u64,
}

impl Usage {
    pub fn now() -> Option<Self> {
        let allowed = sched_getaffinity(Pid::from_raw(0)).ok()?;
        let table = std::fs::read_to_string("/proc/stat").ok()?;
        Some(Self::of(&table, |core| allowed.is_set(core) == Ok(true)))
    }

    fn of(table: &str, is_allowed: impl Fn(usize) -> bool) -> Self {
        let mut usage = Self::default();
        for (name, fields) in table.lines().filter_map(|line| line.split_once(' ')) {
            let core = name.strip_prefix("cpu").and_then(|core| core.parse().ok());
            if core.is_some_and(&is_allowed) {
                usage.cores += 1;
                // Those after the eighth are part of others.
                for (column, ticks) in fields.split(' ').take(8).enumerate() {
                    let (ticks, is_idle) = (ticks.parse().unwrap_or(0), matches!(column, 3 | 4));
                    usage.all = usage.all.saturating_add(ticks);
                    usage.busy = usage.busy.saturating_add(if is_idle { 0 } else { ticks });
                }
            }
        }
        usage
    }

    /// How many of `permitted` cores were idle since then. A container's quota may permit fewer than
    /// it can run on, and whatever runs there is taken to count against it.
    pub fn idle_since(self, earlier: Self, permitted: usize) -> f64 {
        let [busy, all] = [(self.busy, earlier.busy), (self.all, earlier.all)]
            .map(|(now, then)| now.saturating_sub(then) as f64);
        match all > 0.0 {
            true => permitted as f64 - self.cores as f64 * busy / all,
            false => 0.0,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_allowed_cores_within_the_quota_are_idle() {
        let table = "cpu  9 9 9 9 9 9 9 9 0 0\ncpu0 0 0 0 100 0 0 0 0 0 0\ncpu1 60 0 30 0 0 0 10 0 60 0\n\
                     cpu3 25 0 0 50 25 0 0 0 0 0\ncpu4 0 0 0 100 0 0 0 0 0 0\nintr 5 5\n";
        let usage = Usage::of(table, |core| core > 0);
        let idle = |permitted| usage.idle_since(Usage::default(), permitted);
        assert_eq!([3, 2].map(idle), [1.75, 0.75]);
        assert_eq!(usage.idle_since(usage, 3), 0.0);
        assert!(Usage::now().is_some_and(|usage| usage.cores > 0 && usage.busy < usage.all));
    }
}

//! The one thread that answers for connections while the host does not call them. It sleeps
//! between events and timers, and exists only while there is something to watch.

use std::collections::{BTreeSet, HashMap};
use std::os::fd::AsFd;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags, EpollTimeout};

use crate::bell::Bell;
use crate::clock::{self, MILLISECOND, Nanos, SECOND};
use crate::error::{Doing, Result};
use crate::fork::Birth;
use crate::locks::{PerProcess, lock};
use crate::threads;

/// How long an exiting process waits for sends that it reported done to be acknowledged.
const EXIT_WAIT: Nanos = 2 * SECOND;

/// The event data of the thread's own bell. Subscriptions are numbered from 1.
const BELL: u64 = 0;

pub trait Watched: Send + Sync {
    /// `signalled` says that a descriptor or `Subscription::wake`, not only a timer, is the reason.
    /// Returns when to come again even without one.
    fn attend(&self, signalled: bool) -> Option<Nanos>;

    /// The process is exiting. Returns whether the peer could still lose data.
    fn hasten_delivery(&self) -> bool {
        false
    }
}

#[derive(Default)]
struct Roster {
    subscriptions: usize,
    last_id: u64,
    watched: HashMap<u64, (Weak<dyn Watched>, Option<Nanos>)>,
    timers: BTreeSet<(Nanos, u64)>,
    woken: BTreeSet<u64>,
}

impl Roster {
    fn set_timer(&mut self, id: u64, time: Option<Nanos>) {
        let Some((_, timer)) = self.watched.get_mut(&id) else {
            return;
        };
        if let Some(old) = std::mem::replace(timer, time) {
            self.timers.remove(&(old, id));
        }
        self.timers.extend(time.map(|time| (time, id)));
    }
}

struct Monitor {
    epoll: Epoll,
    bell: Bell,
    roster: Mutex<Roster>,
}

static CURRENT: PerProcess<Option<Arc<Monitor>>> = PerProcess::new();

/// A place on the monitor's roster.
pub struct Subscription {
    monitor: Arc<Monitor>,
    id: u64,
    birth: Birth,
}

impl Subscription {
    pub fn new() -> Result<Self> {
        let mut current = CURRENT.lock();
        let monitor = match current.as_ref() {
            Some(monitor) => monitor.clone(),
            None => current.insert(Monitor::start()?).clone(),
        };
        let mut roster = lock(&monitor.roster);
        roster.subscriptions += 1;
        roster.last_id += 1;
        let id = roster.last_id;
        drop(roster);
        Ok(Self {
            monitor,
            id,
            birth: Birth::now(),
        })
    }

    /// Until this is called, events and wakes are dropped.
    pub fn start(&self, watched: Weak<dyn Watched>) {
        lock(&self.monitor.roster)
            .watched
            .entry(self.id)
            .or_insert((watched, None));
        self.wake();
    }

    pub fn wake(&self) {
        if self.birth.is_inherited() {
            return;
        }
        let mut roster = lock(&self.monitor.roster);
        if roster.watched.contains_key(&self.id) && roster.woken.insert(self.id) {
            drop(roster);
            self.monitor.bell.ring();
        }
    }

    pub fn wake_all(&self) {
        let roster = &mut *lock(&self.monitor.roster);
        roster
            .woken
            .extend(roster.watched.keys().filter(|&&id| id != self.id));
        self.monitor.bell.ring();
    }

    /// Edge-triggered, for reading and writing, until the descriptor is closed or forgotten.
    pub fn watch(&self, fd: impl AsFd) -> std::io::Result<()> {
        let flags = EpollFlags::EPOLLIN | EpollFlags::EPOLLOUT | EpollFlags::EPOLLET;
        Ok(self
            .monitor
            .epoll
            .add(fd, EpollEvent::new(flags, self.id))?)
    }

    pub fn forget(&self, fd: impl AsFd) {
        // A child shares the epoll instance, and would end its parent's watch.
        if !self.birth.is_inherited() {
            // It fails only for a descriptor that was not watched.
            let _ = self.monitor.epoll.delete(fd);
        }
    }
}

impl Drop for Subscription {
    fn drop(&mut self) {
        if self.birth.is_inherited() {
            return;
        }
        let mut current = CURRENT.lock();
        let mut roster = lock(&self.monitor.roster);
        roster.set_timer(self.id, None);
        roster.watched.remove(&self.id);
        roster.subscriptions -= 1;
        if roster.subscriptions == 0 {
            current.take_if(|monitor| Arc::ptr_eq(monitor, &self.monitor));
            self.monitor.bell.ring();
        }
    }
}

impl Monitor {
    fn start() -> Result<Arc<Self>> {
        static HAS_EXIT_HANDLER: AtomicBool = AtomicBool::new(false);
        if !HAS_EXIT_HANDLER.swap(true, Ordering::Relaxed) {
            // SAFETY: `deliver_before_exit` never unwinds, and the C library runs it if we are unloaded.
            unsafe { libc::atexit(deliver_before_exit) };
        }

        let start = || {
            let epoll = Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC)?;
            let bell = Bell::new()?;
            epoll.add(&bell, EpollEvent::new(EpollFlags::EPOLLIN, BELL))?;
            let monitor = Arc::new(Self {
                epoll,
                bell,
                roster: Mutex::default(),
            });
            let own = monitor.clone();
            threads::spawn("braid monitor", move || own.run())?;
            std::io::Result::Ok(monitor)
        };
        start().doing("start the monitor thread")
    }

    fn run(&self) {
        let mut events = [EpollEvent::empty(); 64];
        loop {
            let roster = lock(&self.roster);
            if roster.subscriptions == 0 && roster.last_id > 0 {
                return;
            }
            let millis = roster
                .timers
                .first()
                .map(|&(time, _)| time.saturating_sub(clock::now()).div_ceil(MILLISECOND));
            drop(roster);
            let timeout =
                EpollTimeout::from(millis.map(|millis| millis.min(u16::MAX.into()) as u16));
            let count = self.epoll.wait(&mut events, timeout).unwrap_or(0);
            let mut signalled: BTreeSet<u64> =
                events[..count].iter().map(EpollEvent::data).collect();
            if signalled.remove(&BELL) {
                self.bell.silence();
            }

            let mut roster = lock(&self.roster);
            signalled.append(&mut roster.woken);
            let timed = roster
                .timers
                .range(..=(clock::now(), u64::MAX))
                .map(|&(_, id)| id);
            let timed: Vec<u64> = timed.filter(|id| !signalled.contains(id)).collect();
            drop(roster);
            signalled.into_iter().for_each(|id| self.visit(id, true));
            timed.into_iter().for_each(|id| self.visit(id, false));
        }
    }

    fn visit(&self, id: u64, signalled: bool) {
        let watched = lock(&self.roster)
            .watched
            .get(&id)
            .and_then(|(watched, _)| watched.upgrade());
        let attend = move || watched.and_then(|watched| watched.attend(signalled));
        let next = catch_unwind(AssertUnwindSafe(attend)).unwrap_or_else(|_| {
            log::warn!(
                "internal error in the monitor thread; a connection may not recover from faults"
            );
            None
        });
        lock(&self.roster).set_timer(id, next);
    }
}

/// A small TCP send is done once it is copied. Were the process to end with replies unread, its
/// kernel would reset the streams and drop what it had not yet delivered.
extern "C" fn deliver_before_exit() {
    let _ = catch_unwind(|| {
        let deadline = clock::now() + EXIT_WAIT;
        let Some(monitor) = CURRENT.lock().clone() else {
            return;
        };
        let all: Vec<_> = lock(&monitor.roster)
            .watched
            .values()
            .map(|(watched, _)| watched.clone())
            .collect();
        for watched in all.iter().filter_map(Weak::upgrade) {
            while clock::now() < deadline && watched.hasten_delivery() {
                std::thread::sleep(Duration::from_millis(1));
                watched.attend(true);
            }
        }
    });
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_child_forked_while_the_locks_are_held_gets_a_monitor_of_its_own() {
        let inherited = Subscription::new().unwrap();
        let parents = inherited.monitor.clone();
        let mut inherited = Some(inherited);
        let held = (CURRENT.lock(), lock(&parents.roster));
        let has_own = crate::fork::holds_in_child(|| {
            inherited.take().inspect(Subscription::wake);
            deliver_before_exit();
            Subscription::new().is_ok_and(|own| !Arc::ptr_eq(&own.monitor, &parents))
        });
        drop(held);
        assert!(has_own);
    }
}
